"""Carries an open WebSocket, frame by frame. Its handshake went through as any request does."""

from collections.abc import Callable

from websockets.frames import Close, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from comporta.gateway.connection import UpstreamConnection
from comporta.gateway.driver import Steps
from comporta.gateway.protocol import CallerConnection

MAX_MESSAGE = 16 * 2**20
PING_AFTER = 20  # seconds of silence; a caller that is silent for twice as long has vanished

_OUR_PING = b"comporta"


class _Direction:
    """The frames of one side, on their way to the other."""

    closed = False

    def __init__(self, from_caller: bool, write: Callable[[bytes], None]) -> None:
        self._reader = Protocol(
            Side.SERVER if from_caller else Side.CLIENT, state=State.OPEN, max_size=MAX_MESSAGE
        )
        self._masks, self._write = from_caller, write

    def pass_on(self, data: bytes) -> int | None:
        """Returns the code to close with, if these are not frames that may pass."""
        self._reader.receive_data(data)
        self._reader.data_to_send()  # pings and closes are for the other side to answer
        for frame in self._reader.events_received():
            assert isinstance(frame, Frame)
            if not (frame.opcode is Opcode.PONG and frame.data == _OUR_PING):
                self.send(frame)
        return self._reader.close_sent.code if self._reader.parser_exc and self._reader.close_sent else None

    def send(self, frame: Frame) -> None:
        if not self.closed:
            self.closed = frame.opcode is Opcode.CLOSE
            self._write(frame.serialize(mask=self._masks))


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
        if server.stopping:
            code = CloseCode.SERVICE_RESTART
        elif (
            caller.gone or (upstream.closed and not caller.blocked) or server.now - heard_at > 2 * PING_AFTER
        ):
            code = CloseCode.INTERNAL_ERROR
        else:
            if server.now - heard_at > PING_AFTER and not pinged:
                pinged = True
                outward.send(Frame(Opcode.PING, _OUR_PING))
            yield
    if code:
        for direction in (inward, outward):
            direction.send(Frame(Opcode.CLOSE, Close(code, "").serialize()))
