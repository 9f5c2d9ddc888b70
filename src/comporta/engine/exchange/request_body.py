"""The request's body on its way to the application."""

from collections import deque
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Any, BinaryIO

from comporta.bodies import Fingerprint, Spool, SpooledBody
from comporta.engine.context import Context
from comporta.engine.exchange.declared_body import check_size
from comporta.engine.limits.route_rules import RouteRules
from comporta.engine.request import Refusal
from comporta.runtime.memory_budget import MemoryBudget
from comporta.stores.flows import Blocking, Call, Flow

if TYPE_CHECKING:
    from comporta.bodies.json_edits import JsonEdit

Read = Callable[[], Any]
"""Gives, or awaits, the caller's next `(chunk, more)`. Raises a Refusal if the body breaks off."""

READ_AHEAD = 256 * 1024  # A body of up to this size is read into memory before the application runs.
# The most bytes that a worker holds of bodies that are still arriving. Further bodies stream, or go to disk.
MAX_ARRIVING = 128 * 2**20
_SPOOL_CHUNK = 512 * 1024
_NEEDS_NO_SHARE = 4096  # A body of up to this size takes no share of `arriving`.

arriving = MemoryBudget()


class RequestBody:
    whole = False  # It turns true when the caller has sent the last byte.
    received = 0
    _declared: int | None = None
    _spooled: SpooledBody | None = None
    _has_memory = False  # It is true while this body has a share of `arriving`.
    edit: "JsonEdit | None" = None  # If it is set, the application reads the body with this change.

    def __init__(
        self,
        context: Context,
        rules: RouteRules,
        read: Read,
        fingerprint: Fingerprint | None,
        spool: Spool,
    ) -> None:
        self._context, self._request, self._rules, self._spool = context, context.request, rules, spool
        self._read, self._fingerprint = read, fingerprint
        self._ahead: deque[bytes] = deque()
        if (small_body := context.small_body) is not None:
            self._ahead.append(small_body)
            self.whole, self.received = True, len(small_body)
        else:
            self._declared = context.request.declared_length

    def _pull(self) -> Flow[bytes]:
        """Reads the next chunk from the caller, checks the size so far, and adds it to the fingerprint."""
        piece: tuple[bytes, bool] = yield Call(self._read)
        chunk, more = piece
        self.received += len(chunk)
        if self._rules.body:
            check_size(self._rules.body, self._request.content_type, self.received)
        if self._fingerprint:
            self._fingerprint.update(chunk)
        if not more and self.received < (self._declared or 0):
            raise Refusal("incomplete_body")
        # The declared length counts as the end too, since a server may report the end only in a later call.
        self.whole = not more or self.received == self._declared
        return chunk

    def drain(self) -> Flow[None]:
        while not self.whole:
            yield from self._pull()

    def read_ahead(self, all_of_it: bool = False) -> Flow[None]:
        """Reads a small body into memory. With `all_of_it`, a larger body is read into a temporary file."""
        while not self.whole and self._may_wait_in_memory():
            self._ahead.append((yield from self._pull()))
        if self.whole:
            self._give_memory_back()
        elif all_of_it:
            body = self._spooled = self._spool.open(self._context.owner, self._declared, most_in_memory=0)
            # What is in memory goes to the file first, and then the rest as it arrives.
            while self._ahead or not self.whole:
                chunk = self._ahead.popleft() if self._ahead else (yield from self._pull())
                yield Blocking(partial(body.write, chunk))
            body.file.seek(0)

    def _may_wait_in_memory(self) -> bool:
        """Whether to read more of the body into memory. It may take a share of `arriving` to do so.

        A caller could leave thousands of bodies unfinished, so all but the smallest share that budget.
        """
        if max(self.received, self._declared or 0) > READ_AHEAD:
            return False
        if self.received > _NEEDS_NO_SHARE and not self._has_memory:
            self._has_memory = arriving.take(self._context.owner, READ_AHEAD, MAX_ARRIVING)
            return self._has_memory
        return True

    def _give_memory_back(self) -> None:
        if self._has_memory:
            self._has_memory = False
            arriving.give_back(self._context.owner, READ_AHEAD)

    @property
    def in_memory(self) -> bool:
        return self.whole and self._spooled is None

    def apply(self, edit: "JsonEdit") -> None:
        """Changes what the application will read. The fingerprint stays that of the caller's body."""
        self.edit = edit
        if not self._spooled:
            self._unedited = b"".join(self._ahead)
            self._ahead = deque([edit.applied_to(self._unedited, 0)])

    def undo_edit(self) -> None:
        """Rewinds to the start of the body as the caller sent it."""
        self.edit = None
        if self._spooled:
            self._spooled.file.seek(0)
        else:
            self._ahead = deque([self._unedited])

    def forget_unedited(self) -> None:
        """Frees what `undo_edit` would need. The answer has begun, and a stream may last a long time."""
        self._unedited = b""
        if self._spooled and self._spooled.file.tell() >= self._spooled.size:
            self.close()

    def file(self) -> BinaryIO:
        return self._spooled.file if self._spooled else BytesIO(b"".join(self._ahead))

    def chunk_at_hand(self) -> tuple[bytes, bool] | None:
        """The next chunk and whether there is more, if that takes no waiting."""
        if self._ahead:
            return self._ahead.popleft(), bool(self._ahead) or not self.whole
        return (b"", False) if self.whole and not self._spooled else None

    def next_chunk(self) -> Flow[tuple[bytes, bool]]:
        """The next chunk and whether there is more: from the file, from memory, or else from the caller."""
        if body := self._spooled:
            offset = body.file.tell()
            chunk = yield Blocking(partial(body.file.read, _SPOOL_CHUNK))
            more = offset + len(chunk) < body.size
            if self.edit:  # The file stays open, since the edit may yet be undone.
                return self.edit.applied_to(chunk, offset), more
            if not more:
                self.close()
            return chunk, more
        return self.chunk_at_hand() or ((yield from self._pull()), not self.whole)

    def close(self) -> None:
        self._give_memory_back()
        if self._spooled:
            self._spooled.close()
            self._spooled = None
