"""Takes over an answer once a limit beside the code has refused, or holds something until the outcome."""

import asyncio

from comporta.asgi.relay import Relay


class LateRelay(Relay):
    _read_all = True  # the body is the application's by now

    send = Relay._send_for_app

    async def finish(self) -> None:
        try:
            if not ((task := asyncio.current_task()) and task.cancelling()):
                await self._interrupt()
        finally:
            self._exchange.close()
