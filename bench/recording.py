"""An upstream that writes down each request's path before it works on it."""

import asyncio
import os


def recording():
    record = os.open(os.environ["RECORD"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def app(scope, receive, send):
        if scope["type"] == "http":
            os.write(record, scope["raw_path"] + b"\n")
            await asyncio.sleep(0.02)
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

    return app
