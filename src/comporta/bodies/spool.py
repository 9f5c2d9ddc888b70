"""Where a body waits while it is checked."""

import io
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from comporta.bodies.errors import BodyRefused

DEFAULT_SPOOL_TOTAL = 8_000_000_000
DEFAULT_SPOOL_PER_ACCOUNT = 2_000_000_000
MAX_IN_MEMORY = 256 * 1024

# A body must keep up a rate that grows with the space it holds: the one that would bring all that it has
# sent in SLOWEST_UPLOAD_ENDS_AFTER, and at least MIN_BYTES_PER_SECOND. It may fall CUT_OFF_AFTER behind.
MIN_BYTES_PER_SECOND = 500
SLOWEST_UPLOAD_ENDS_AFTER = 4 * 3600
CUT_OFF_AFTER = 60


class Spool:
    """One worker's space for bodies, shared out between accounts. Safe across threads."""

    def __init__(
        self,
        directory: str | None = None,
        total: int = DEFAULT_SPOOL_TOTAL,
        per_account: int = DEFAULT_SPOOL_PER_ACCOUNT,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.now = now
        self.directory = directory
        self.total = total
        self.per_account = min(per_account, total)
        self.used = 0
        self._used_by: Counter[str] = Counter()
        self._lock = threading.Lock()

    def open(self, account: str, declared: int | None) -> "SpooledBody":
        """A declared length takes no space, but one that has no room now is refused before it is sent."""
        if declared:
            with self._lock:
                self._check_room(account, declared, declared)
        return SpooledBody(self, account)

    def _check_room(self, account: str, size: int, body_size: int) -> None:
        if body_size > self.per_account:  # a 503 would promise that waiting helps
            raise BodyRefused("body_too_large", limit=self.per_account)
        if self._used_by[account] + size > self.per_account:
            raise BodyRefused("spool_share_taken")
        if self.used + size > self.total:
            raise BodyRefused("spool_full")

    def _take(self, account: str, size: int, body_size: int) -> None:
        with self._lock:
            self._check_room(account, size, body_size)
            self._used_by[account] += size
            self.used += size

    def _give_back(self, account: str, size: int) -> None:
        with self._lock:
            self.used -= size
            self._used_by[account] -= size
            if not self._used_by[account]:
                del self._used_by[account]


class SpooledBody:
    """A body in memory while it is small, then in a file with no name, which dies with the process."""

    def __init__(self, spool: Spool, account: str) -> None:
        self.file: BinaryIO = io.BytesIO()
        self.in_memory = True
        self.size = 0
        self._spool = spool
        self._account = account
        self._taken = 0
        self._cut_off_at = spool.now() + CUT_OFF_AFTER
        # A cancelled request closes its body while a thread may still be writing to it.
        self._lock = threading.Lock()

    def write(self, chunk: bytes) -> None:
        with self._lock:
            self.file.seek(self.size)  # raises once closed, before any space is taken
            size = self.size + len(chunk)
            self._check_rate(len(chunk))
            self._spool._take(self._account, len(chunk), size)
            self._taken += len(chunk)
            try:
                if self.in_memory and size > MAX_IN_MEMORY:
                    self._move_to_disk()
                self.file.write(chunk)
                self.file.flush()  # a full disk must show here, not in a later read
            except OSError as error:
                raise BodyRefused("spool_unwritable") from error
            self.size = size

    def close(self) -> None:
        with self._lock:
            with suppress(OSError):  # closing retries a flush that failed
                self.file.close()
            self._spool._give_back(self._account, self._taken)
            self._taken = 0

    def _check_rate(self, received: int) -> None:
        now = self._spool.now()
        earned = received / max(MIN_BYTES_PER_SECOND, self.size / SLOWEST_UPLOAD_ENDS_AFTER)
        # Capped, so that a fast start does not pay for a trickle afterwards.
        self._cut_off_at = min(self._cut_off_at + earned, now + CUT_OFF_AFTER)
        if now > self._cut_off_at:
            raise BodyRefused("caller_too_slow")

    def _move_to_disk(self) -> None:
        self.file.seek(0)
        written = self.file.read()
        self.file = tempfile.TemporaryFile(prefix="comporta-", dir=self._spool.directory)  # noqa: SIM115
        self.in_memory = False
        self.file.write(written)
