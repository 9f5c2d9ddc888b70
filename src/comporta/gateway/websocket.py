"""Carries an open WebSocket. Its handshake went through as any request does.

Only the headers of frames are read. A payload passes on as it arrives, so no frame is ever held whole.
"""

from collections.abc import Callable
from typing import NamedTuple

from websockets.frames import Close, CloseCode, Frame, Opcode

from comporta.gateway.connection import UpstreamConnection
from comporta.gateway.driver import Steps
from comporta.gateway.protocol import CallerConnection

MAX_MESSAGE = 16 * 2**20
PING_AFTER = 20  # seconds of silence; a caller that is silent for twice as long has vanished

_OUR_PING = b"comporta"
_MAX_CONTROL_PAYLOAD = 125
_OPCODES = frozenset(Opcode)


class _Header(NamedTuple):
    """The start of a frame (RFC 6455, 5.2)."""

    is_final: bool
    reserved_bits: int
    opcode: int
    is_masked: bool
    size: int  # of the header itself
    payload_size: int

    @property
    def is_control(self) -> bool:
        return self.opcode >= Opcode.CLOSE

    @property
    def read_whole(self) -> int:
        """How many bytes of the frame are awaited before any passes. A control frame is short."""
        return self.size + self.payload_size if self.is_control else self.size


def _read_header(data: bytes, at: int) -> _Header | None:
    """None until all of it has come."""
    if len(data) < at + 2:
        return None
    first, second = data[at], data[at + 1]
    is_masked, payload_size = second >= 0x80, second & 0x7F
    extension = {126: 2, 127: 8}.get(payload_size, 0)
    size = 2 + extension + (4 if is_masked else 0)
    if len(data) < at + size:
        return None
    if extension:
        payload_size = int.from_bytes(data[at + 2 : at + 2 + extension])
    return _Header(first >= 0x80, first & 0x70, first & 0x0F, is_masked, size, payload_size)


class _Direction:
    """The frames of one side, on their way to the other."""

    closed = False

    def __init__(self, from_caller: bool, write: Callable[[bytes], None]) -> None:
        self._masks, self._write = from_caller, write
        self._held = b""  # the start of a header, or of a control frame
        self._payload_left = 0  # of the frame that is passing
        self._message_size: int | None = None  # so far, of a message in several frames

    @property
    def is_between_frames(self) -> bool:
        return not self._payload_left

    def pass_on(self, data: bytes) -> int | None:
        """Returns the code to close with, if these are not frames that may pass."""
        data, self._held = self._held + data, b""
        passing, at, code = bytearray(), 0, None
        while at < len(data) and not self.closed:
            if self._payload_left:
                payload = data[at : at + self._payload_left]
                passing += payload
                at, self._payload_left = at + len(payload), self._payload_left - len(payload)
                continue
            header = _read_header(data, at)
            if header and (code := self._fault_in(header)):
                break
            if header is None or at + header.read_whole > len(data):
                self._held = data[at:]
                break
            passing += self._begin(header, data[at : at + header.read_whole])
            at += header.read_whole
        if passing:
            self._write(bytes(passing))
        return code

    def _fault_in(self, header: _Header) -> int | None:
        if header.reserved_bits or header.is_masked != self._masks or header.opcode not in _OPCODES:
            return CloseCode.PROTOCOL_ERROR
        if header.is_control:
            is_valid = header.is_final and header.payload_size <= _MAX_CONTROL_PAYLOAD
            return None if is_valid else CloseCode.PROTOCOL_ERROR
        if (header.opcode == Opcode.CONT) != (self._message_size is not None):
            return CloseCode.PROTOCOL_ERROR
        is_too_big = (self._message_size or 0) + header.payload_size > MAX_MESSAGE
        return CloseCode.MESSAGE_TOO_BIG if is_too_big else None

    def _begin(self, header: _Header, start: bytes) -> bytes:
        """`start` is a whole control frame, or the header of another. Returns what passes of it."""
        if header.is_control:
            self.closed = header.opcode == Opcode.CLOSE
            answers_us = header.opcode == Opcode.PONG and self._masks and _unmasked(start) == _OUR_PING
            return b"" if answers_us else start
        self._payload_left = header.payload_size
        self._message_size = None if header.is_final else (self._message_size or 0) + header.payload_size
        return start

    def send(self, frame: Frame) -> None:
        """In the middle of another frame there is no place for it, and it is left out."""
        if not self.closed and self.is_between_frames:
            self.closed = frame.opcode is Opcode.CLOSE
            self._write(frame.serialize(mask=self._masks))


def _unmasked(control_frame: bytes) -> bytes:
    mask, payload = control_frame[2:6], control_frame[6:]
    return bytes(byte ^ mask[place % 4] for place, byte in enumerate(payload))


def carry(caller: CallerConnection, upstream: UpstreamConnection) -> Steps[None]:
    inward, outward = _Direction(True, upstream.write), _Direction(False, caller.write)
    server, code = caller.server, None
    heard_at, pinged = server.now, False
    while code is None and not (inward.closed and outward.closed):
        if data := b"" if upstream.blocked else caller.take_unread():
            code, heard_at, pinged = inward.pass_on(data), server.now, False
        if data := b"" if caller.blocked else upstream.take():
            code = code or outward.pass_on(data)
        if code or (inward.closed and outward.closed):
            break
        if server.stopping and (outward.is_between_frames or caller.cut_short):
            code = CloseCode.SERVICE_RESTART
        elif (
            caller.gone or (upstream.closed and not caller.blocked) or server.now - heard_at > 2 * PING_AFTER
        ):
            code = CloseCode.INTERNAL_ERROR
        else:
            if server.now - heard_at > PING_AFTER and not pinged and outward.is_between_frames:
                pinged = True
                outward.send(Frame(Opcode.PING, _OUR_PING))
            yield
    if code:
        for direction in (inward, outward):
            direction.send(Frame(Opcode.CLOSE, Close(code, "").serialize()))
