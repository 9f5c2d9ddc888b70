"""A metered request beside a plain one, and a metered stream beside one that is only passed on."""

import json
import socket
import time
from types import SimpleNamespace

import psutil

from bench.chat_policy import POLICY, completion
from bench.gateway import comporta_serve
from bench.harness import STORES, Bench, Contender, ratio, spread

_EVENTS = 1000
_CHUNK = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1894708800, "model": "stand-in"}


def metering(bench: Bench) -> None:
    for kind in STORES:
        store, secrets = bench.store(kind)
        server = bench.uvicorn("bench.metered_app:application", COMPORTA_STORE=store)
        names = {"plain": "plain", "fixed": "a fixed reservation", "metered": "a reservation from the body"}
        names |= {"priced": "priced, with records", "catalogue": "the same, of 500 cases"}
        plain, *metered = (
            Contender(name, server, secrets, f"/{path}", "POST", completion(1000))
            for path, name in names.items()
        )
        bench.race(f"Metering in ASGI middleware on FastAPI, on {kind}", [plain, *metered])
        for each in metered:
            ratio(f"{each.name}, against plain", each.rates, plain.rates)


def metered_stream(bench: Bench) -> None:
    """This process is both the caller and the upstream, so it decides what the gateway finds at each read."""
    listener = bench.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(30)
    (policy := bench.scratch("policy.toml")).write_text(POLICY)
    store, secrets = bench.store("SQLite")
    upstream = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
    gateway = comporta_serve(bench, policy, store, upstream)
    process = psutil.Process(gateway.process.pid)
    delta = {"choices": [{"index": 0, "delta": {"content": " word"}, "finish_reason": None}], "usage": None}
    documents = [_CHUNK | delta] * (_EVENTS - 1) + [_CHUNK | {"choices": [], "usage": {"total_tokens": 1042}}]
    events = [f"data: {json.dumps(each)}\n\n".encode() for each in documents]
    chunks = [b"%x\r\n%b\r\n" % (len(each), each) for each in events]

    def milliseconds(path: str, writes: list[bytes]) -> float:
        began, count, ends_at = sum(process.cpu_times()[:2]), 0, time.monotonic() + bench.seconds
        while time.monotonic() < ends_at:
            _stream(gateway.port, listener, path, secrets[0], writes)
            count += 1
        return (sum(process.cpu_times()[:2]) - began) * 1000 / count

    for at_once in (1, 100):
        writes = [b"".join(chunks[at : at + at_once]) for at in range(0, _EVENTS, at_once)]
        times: dict[str, list[float]] = {"/plain": [], "/metered": []}
        for path in times:
            _stream(gateway.port, listener, path, secrets[0], writes)
        for _ in range(bench.rounds):
            for path, measured in times.items():
                measured.append(milliseconds(path, writes))
        print(f"\nA stream of {_EVENTS:,} events through the gateway, {at_once} at a time")
        for name, measured in zip(("unmetered", "metered"), times.values(), strict=True):
            print(f"  {name:<34}{spread(measured, 2):>28} ms of the gateway's CPU")
        ratio("metered, against unmetered", times["/metered"], times["/plain"])


def _stream(port: int, listener: socket.socket, path: str, secret: str, writes: list[bytes]) -> None:
    with socket.create_connection(("127.0.0.1", port), 30) as caller:
        head = f"POST {path} HTTP/1.1\r\nhost: api\r\nx-api-key: {secret}\r\ncontent-type: application/json"
        caller.sendall(f'{head}\r\ncontent-length: 20\r\n\r\n{{"max_tokens": 2000}}'.encode())
        with listener.accept()[0] as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _read_to(upstream, b"}")
            fields = b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\nconnection: close"
            upstream.sendall(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % fields)
            _read_to(caller, b"\r\n\r\n")
            for each in writes:
                upstream.sendall(each)
                _read_to(caller, b"\n\n\r\n")
            upstream.sendall(b"0\r\n\r\n")
            _read_to(caller, b"0\r\n\r\n")


def _read_to(connection: socket.socket, end: bytes) -> None:
    received = b""
    while not received.endswith(end):
        if not (data := connection.recv(1 << 18)):
            raise SystemExit(f"The stream broke off after {received[-500:]!r}.")
        received += data
