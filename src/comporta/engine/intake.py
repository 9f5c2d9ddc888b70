"""The request's body on its way to the application."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from comporta import bodies
from comporta.bodies import BodyRules, Fingerprint, Spool, SpooledBody
from comporta.engine.admission import Admission
from comporta.engine.request import Refusal
from comporta.flow import Blocking, Call, Flow

Read = Callable[[], Any]
"""Gives, or awaits, the caller's next `(chunk, more)`. Raises a Refusal if the body breaks off."""

READ_AHEAD = 256 * 1024
_SPOOL_CHUNK = 512 * 1024
_INLINE_INSPECTION = 4096  # bytes of JSON that take less time to check than a thread takes to wake


def body_rules(admission: Admission) -> BodyRules | None:
    both, principal = admission.route.body, admission.principal
    return both[principal is not None and principal.caller.sandbox] if both else None


def check_declared_body(admission: Admission) -> None:
    request, rules = admission.request, body_rules(admission)
    declared = request.declared_length
    if rules:
        request.single(b"content-type")
        _check_size(rules, request.content_type, declared or 0)
        if rules.inspects and request.headers.get(b"content-encoding", b"").strip().lower() not in (
            b"",
            b"identity",
        ):
            raise Refusal("unsupported_encoding")


def _check_size(rules: BodyRules, content_type: str, size: int) -> None:
    cap = rules.wire_cap(content_type)
    if cap is not None and size > cap:
        raise Refusal("body_too_large", limit=rules.content_cap(content_type))


class Intake:
    whole = False  # all of it has come from the caller
    received = 0
    _spooled: SpooledBody | None = None

    def __init__(self, admission: Admission, read: Read, fingerprint: Fingerprint | None) -> None:
        self._admission, self._read, self._fingerprint = admission, Call(read), fingerprint
        self._rules, self._content_type = body_rules(admission), admission.request.content_type
        self._declared = admission.request.declared_length
        self._ahead: deque[bytes] = deque()

    def _pull(self) -> Flow[bytes]:
        piece: tuple[bytes, bool] = yield self._read
        chunk, more = piece
        self.received += len(chunk)
        if self._rules:
            _check_size(self._rules, self._content_type, self.received)
        if self._fingerprint:
            self._fingerprint.update(chunk)
        if not more and self.received < (self._declared or 0):
            raise Refusal("incomplete_body")
        # A server may announce the end after the last byte, when an upstream already has it all.
        self.whole = not more or self.received == self._declared
        return chunk

    def drain(self) -> Flow[None]:
        while not self.whole:
            yield from self._pull()

    def read_ahead(self) -> Flow[None]:
        """Take in a small body before the application runs. A larger one streams."""
        while not self.whole and max(self.received, self._declared or 0) <= READ_AHEAD:
            self._ahead.append((yield from self._pull()))

    @property
    def in_memory(self) -> bool:
        return self.whole and (self._spooled is None or self._spooled.in_memory)

    @property
    def needs_inspection(self) -> bool:
        rules = self._rules
        if rules is None or rules.inspects:
            return rules is not None
        fits_anyway = rules.max_body is None or (
            self._declared is not None and self._declared <= rules.max_body
        )
        return not fits_anyway and bodies.is_multipart(self._content_type)

    def spool(self, spool: Spool) -> Flow[SpooledBody]:
        """Take in the whole body before the application runs."""
        body = self._spooled = spool.open(self._owner, self._declared)
        while self._ahead or not self.whole:
            chunk = self._ahead.popleft() if self._ahead else (yield from self._pull())
            yield (Call if self.received <= READ_AHEAD else Blocking)(partial(body.write, chunk))
        body.file.seek(0)
        return body

    def inspect(self, spool: Spool) -> Flow[int | None]:
        """Spool the whole body and check it. Returns the size of its batch."""
        request, rules = self._admission.request, self._rules
        assert rules
        body = yield from self.spool(spool)
        if rules.zip and not body.size and request.method in ("GET", "HEAD", "OPTIONS", "DELETE"):
            rules = replace(rules, zip=None)  # the route takes any method, and this is no upload
        scratch = partial(spool.open, self._owner, None)
        check = partial(bodies.inspect, body.file, rules, self._content_type, request.query, scratch=scratch)
        quick = body.size <= _INLINE_INSPECTION and not rules.zip
        items: int | None = yield (Call if quick else Blocking)(check)
        return items

    @property
    def _owner(self) -> str:
        principal = self._admission.principal
        return f"account:{principal.caller.account}" if principal else self._admission.origin.subject

    def next_chunk(self) -> Flow[tuple[bytes, bool]]:
        if body := self._spooled:
            chunk = yield (Call if body.in_memory else Blocking)(partial(body.file.read, _SPOOL_CHUNK))
            more = body.file.tell() < body.size
            if not more:
                self.close()
            return chunk, more
        if self._ahead:
            return self._ahead.popleft(), bool(self._ahead) or not self.whole
        return (b"" if self.whole else (yield from self._pull())), not self.whole

    def close(self) -> None:
        if self._spooled:
            self._spooled.close()
            self._spooled = None
