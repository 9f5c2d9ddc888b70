"""The time of a store's server."""

import time


class ServerClock:
    """The server's time, carried forward by our monotonic clock, so that our own date does not matter."""

    def __init__(self) -> None:
        self.offset = time.time() - time.monotonic()

    def correct(self, server_time: float, sent_at: float) -> None:
        # The server read its clock between our two readings. Move no more than that requires.
        if self.offset > (most := server_time - sent_at):
            self.offset = most
        elif self.offset < (least := server_time - time.monotonic()):
            self.offset = least
