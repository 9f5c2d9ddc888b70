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
        self._on_disk: set[SpooledBody] = set()
        self._lock = threading.Lock()

    def open(self, account: str, declared: int | None, most_in_memory: int = MAX_IN_MEMORY) -> "SpooledBody":
        """A declared length takes no space, but one that has no room now is refused before it is sent."""
        if declared:
            self._take(account, 0, room=declared, body_size=declared)
        return SpooledBody(self, account, most_in_memory)

    def _take(self, account: str, size: int, room: int, body_size: int) -> None:
        if body_size > self.per_account:  # a 503 would promise that waiting helps
            raise BodyRefused("body_too_large", limit=self.per_account)
        if self._shortage(account, room):
            # A WSGI server may block on a trickle for hours, with no write at which to refuse it.
            for body in self._on_disk.copy():
                body._discard_if_late()
        with self._lock:
            if cause := self._shortage(account, room):
                raise BodyRefused(cause)
            if size:
                self._used_by[account] += size
                self.used += size

    def _shortage(self, account: str, room: int) -> str | None:
        if self._used_by[account] + room > self.per_account:
            return "spool_share_taken"
        return "spool_full" if self.used + room > self.total else None

    def _give_back(self, account: str, size: int) -> None:
        with self._lock:
            self.used -= size
            self._used_by[account] -= size
            if not self._used_by[account]:
                del self._used_by[account]


class SpooledBody:
    """A body in memory while it is small, then in a file with no name, which dies with the process."""

    def __init__(self, spool: Spool, account: str, most_in_memory: int) -> None:
        self.in_memory, self._most_in_memory = True, most_in_memory
        self.size = 0
        self._file: BinaryIO = io.BytesIO()
        self._spool = spool
        self._account = account
        self._taken = 0
        self._cut_off_at = spool.now() + CUT_OFF_AFTER
        self._is_arriving = True
        self._is_cut_off = False
        # A cancelled request closes its body while a thread may still be writing to it.
        self._lock = threading.Lock()

    @property
    def file(self) -> BinaryIO:
        """For reading. A body that is being read has arrived, and keeps its space until it is closed."""
        self._is_arriving = False
        if self._is_cut_off:  # just after its last write
            raise BodyRefused("caller_too_slow")
        return self._file

    def write(self, chunk: bytes) -> None:
        with self._lock:
            self._check_rate(len(chunk))
            self._file.seek(self.size)  # raises once closed, before any space is taken
            size = self.size + len(chunk)
            self._spool._take(self._account, len(chunk), room=len(chunk), body_size=size)
            self._taken += len(chunk)
            try:
                if self.in_memory and size > self._most_in_memory:
                    self._move_to_disk()
                self._file.write(chunk)
                self._file.flush()  # a full disk must show here, not in a later read
            except OSError as error:
                raise BodyRefused("spool_unwritable") from error
            self.size = size

    def close(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        with suppress(OSError):  # closing retries a flush that failed
            self._file.close()
        self._spool._on_disk.discard(self)
        self._spool._give_back(self._account, self._taken)
        self._taken = 0

    def _check_rate(self, received: int) -> None:
        now = self._spool.now()
        earned = received / max(MIN_BYTES_PER_SECOND, self.size / SLOWEST_UPLOAD_ENDS_AFTER)
        # Capped, so that a fast start does not pay for a trickle afterwards.
        self._cut_off_at = min(self._cut_off_at + earned, now + CUT_OFF_AFTER)
        if self._is_cut_off or now > self._cut_off_at:
            raise BodyRefused("caller_too_slow")

    def _discard_if_late(self) -> None:
        # One that is locked is being written or closed, perhaps by this thread.
        if self._is_arriving and self._spool.now() > self._cut_off_at and self._lock.acquire(blocking=False):
            try:
                self._is_cut_off = True
                self._release()
            finally:
                self._lock.release()

    def _move_to_disk(self) -> None:
        self._file.seek(0)
        written = self._file.read()
        self._file = tempfile.TemporaryFile(prefix="comporta-", dir=self._spool.directory)  # noqa: SIM115
        self.in_memory = False
        self._spool._on_disk.add(self)
        self._file.write(written)
