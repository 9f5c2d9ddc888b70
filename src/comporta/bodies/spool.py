"""Where a body waits while it is checked."""

import io
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from typing import BinaryIO

from comporta.bodies.errors import BodyRefused

DEFAULT_SPOOL_TOTAL = 8_000_000_000
DEFAULT_SPOOL_PER_ACCOUNT = 2_000_000_000
MAX_IN_MEMORY = 256 * 1024


class Spool:
    """One worker's space for bodies, shared out between accounts. Safe across threads."""

    def __init__(
        self,
        directory: str | None = None,
        total: int = DEFAULT_SPOOL_TOTAL,
        per_account: int = DEFAULT_SPOOL_PER_ACCOUNT,
    ) -> None:
        self.directory = directory
        self.total = total
        self.per_account = min(per_account, total)
        self.used = 0
        self._used_by: Counter[str] = Counter()
        self._lock = threading.Lock()

    def open(self, account: str, declared: int | None) -> "SpooledBody":
        """A declared length is reserved now, so an upload that starts has room to finish."""
        return SpooledBody(self, account, declared or 0)

    def _take(self, account: str, size: int) -> None:
        with self._lock:
            if self._used_by[account] + size > self.per_account:
                raise BodyRefused("spool_share_taken")
            if self.used + size > self.total:
                raise BodyRefused("spool_full")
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

    def __init__(self, spool: Spool, account: str, declared: int) -> None:
        self.file: BinaryIO = io.BytesIO()
        self.in_memory = True
        self.size = 0
        self._spool = spool
        self._account = account
        self._reserved = 0
        # A cancelled request closes its body while a thread may still be writing to it.
        self._lock = threading.Lock()
        self._reserve(declared)

    def write(self, chunk: bytes) -> None:
        with self._lock:
            self.file.seek(self.size)  # raises once closed, before any space is taken
            size = self.size + len(chunk)
            self._reserve(size)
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
            self._spool._give_back(self._account, self._reserved)
            self._reserved = 0

    def _reserve(self, size: int) -> None:
        if size > self._spool.per_account:  # a 503 would promise that waiting helps
            raise BodyRefused("body_too_large", limit=self._spool.per_account)
        if size > self._reserved:
            self._spool._take(self._account, size - self._reserved)
            self._reserved = size

    def _move_to_disk(self) -> None:
        self.file.seek(0)
        written = self.file.read()
        self.file = tempfile.TemporaryFile(prefix="comporta-", dir=self._spool.directory)  # noqa: SIM115
        self.in_memory = False
        self.file.write(written)
