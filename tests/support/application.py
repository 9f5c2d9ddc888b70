"""An application that does what a request's headers tell it to, as ASGI and as WSGI.

    x-status: 422       the status
    x-code: CODE        an error body with this code
    x-header: A: b      one more response header
    x-size: N           a body of N bytes
    x-gzip: 1           compress the body
    x-hold: 1           wait for `release()` before answering
    x-stream: 1         no length; with x-hold, the wait comes after the first chunk
    x-fail: 1           raise; with x-stream, after the first chunk
    x-unread: 1         leave the request's body unread

Otherwise it answers with JSON that describes the request, and its number among the calls.
"""

import asyncio
import gzip
import hashlib
import json
import threading
from dataclasses import dataclass

from tests.support.processes import eventually


class Planned(Exception):
    pass


@dataclass
class Call:
    method: str
    target: str
    headers: dict
    body: bytes


class Application:
    def __init__(self):
        self.calls = []  # those whose body arrived whole
        self.finished = 0
        self._lock = threading.Lock()
        self._released = threading.Event()

    def release(self):
        self._released.set()

    def wait_for_calls(self, count):
        eventually(lambda: len(self.calls) >= count, f"{count} calls")

    def _plan(self, call):
        with self._lock:
            self.calls.append(call)
            number = len(self.calls)
        asked = call.headers
        document = {"call": number, "target": call.target, "size": len(call.body)}
        document["sha256"] = hashlib.sha256(call.body).hexdigest()
        body = json.dumps({"codigo": asked["x-code"]} if "x-code" in asked else document).encode()
        if "x-size" in asked:
            body = (bytes(range(256)) * (int(asked["x-size"]) // 256 + 1))[: int(asked["x-size"])]
        status = int(asked.get("x-status", 200))
        headers = [("content-type", "application/json")]
        if "x-header" in asked:
            headers.append(tuple(part.strip() for part in asked["x-header"].split(":", 1)))
        if "x-gzip" in asked:
            body, headers = gzip.compress(body), [*headers, ("content-encoding", "gzip")]
        if status == 204:
            return status, [each for each in headers if each[0] != "content-type"], [b""]
        if "x-stream" in asked:
            return status, headers, [body[:5], body[5:]]
        return status, [*headers, ("content-length", str(len(body)))], [body]

    def _finish(self, asked):
        if "x-fail" in asked:
            raise Planned
        with self._lock:
            self.finished += 1

    async def asgi(self, scope, receive, send):
        if scope["type"] == "websocket":
            return await self._echo(scope, receive, send)
        if scope["type"] != "http":
            return None
        asked = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        body, more = bytearray(), "x-unread" not in asked
        while more:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        target = scope["raw_path"] + b"?" * bool(scope["query_string"]) + scope["query_string"]
        status, headers, chunks = self._plan(Call(scope["method"], target.decode(), asked, bytes(body)))
        start = {"type": "http.response.start", "status": status}
        start["headers"] = [(name.encode(), value.encode("latin-1")) for name, value in headers]
        if len(chunks) > 1:
            await send(start)
            await send({"type": "http.response.body", "body": chunks[0], "more_body": True})
        while "x-hold" in asked and not self._released.is_set():
            await asyncio.sleep(0.005)
        self._finish(asked)
        if len(chunks) == 1:
            await send(start)
        return await send({"type": "http.response.body", "body": chunks[-1]})

    async def _echo(self, scope, receive, send):
        await receive()
        asked = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        self.calls.append(Call("GET", scope["raw_path"].decode(), asked, b""))
        if "x-status" in asked:
            return await send({"type": "websocket.close"})
        await send({"type": "websocket.accept", "subprotocol": next(iter(scope["subprotocols"]), None)})
        while (message := await receive())["type"] == "websocket.receive":
            if message.get("text") == "close":
                return await send({"type": "websocket.close", "code": 4321, "reason": "asked"})
            await send({**message, "type": "websocket.send"})
        return None

    def wsgi(self, environ, start_response):
        asked = {
            name[5:].replace("_", "-").lower(): value
            for name, value in environ.items()
            if name[:5] == "HTTP_"
        }
        body, length = b"", environ.get("CONTENT_LENGTH")
        if "x-unread" not in asked and (length or "transfer-encoding" in asked):
            body = environ["wsgi.input"].read(int(length)) if length else environ["wsgi.input"].read()
        status, headers, chunks = self._plan(Call(environ["REQUEST_METHOD"], environ["RAW_URI"], asked, body))

        def rest():
            if "x-hold" in asked:
                self._released.wait(60)
            self._finish(asked)
            return chunks[-1]

        def stream():
            yield chunks[0]
            yield rest()

        answer = stream() if len(chunks) > 1 else [rest()]
        start_response(f"{status} Status", headers)
        return answer
