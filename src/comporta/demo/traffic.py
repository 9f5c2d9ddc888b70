"""Sample callers for the demo: some calm, some over their limits, and a stranger with no API key."""

import json
import random
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from math import sin
from typing import NamedTuple
from urllib.parse import urlsplit

from comporta.errors import AccountExists
from comporta.gate import Gate


class _Caller(NamedTuple):
    account: str | None
    plan: str
    per_minute: int
    request: str


# Together they stay well under the origin's limit, which they share with whoever runs the demo.
_CALLERS = {
    "signatures": [
        _Caller("Northwind Legal", "business", 220, "GET /v1/envelopes"),
        _Caller("Harbor Realty", "business", 130, "POST /v1/envelopes"),
        _Caller("Polling Partners", "default", 80, "GET /v1/envelopes"),
        _Caller("Juniper Clinic", "default", 28, "POST /v1/envelopes"),
        _Caller("Atlas Staffing", "default", 22, "GET /v1/envelopes"),
        _Caller(None, "", 14, "GET /v1/envelopes"),
    ],
    "fiscal": [
        _Caller("Contábil Aurora", "empresarial", 340, "GET /v1/empresas"),
        _Caller("Mercado Ipê", "default", 110, "GET /v1/empresas"),
        _Caller("Transportes Serra", "default", 48, "GET /v1/empresas"),
        _Caller("Escritório Lima", "default", 6, "POST /v1/empresas"),
        _Caller("Farmácias Boa Vista", "default", 8, "POST /v1/webhooks/eventos/evt_1/reenviar"),
        _Caller("Padaria Estrela", "default", 3, "POST /v1/sped"),
        _Caller(None, "", 14, "GET /v1/empresas"),
    ],
    "llm": [
        _Caller("Quill Writing", "pro", 90, "POST /v1/chat/completions"),
        _Caller("Lantern Search", "pro", 240, "POST /v1/embeddings"),
        _Caller("Helpdesk Bots", "default", 160, "POST /v1/messages"),
        _Caller("Sketch Studio", "default", 12, "POST /v1/images"),
        _Caller(None, "", 14, "POST /v1/chat/completions"),
    ],
}


class SampleTraffic:
    def __init__(self, gate: Gate, url: str, contract: str) -> None:
        self._now, self._address, self._random = gate.store.now, urlsplit(url).netloc, random.Random(0)
        self._secrets = dict.fromkeys(_CALLERS[contract], "not-an-api-key")
        for caller in self._secrets:
            if caller.account:
                with suppress(AccountExists):  # from an earlier run on the same store
                    gate.accounts.create(caller.account, caller.plan)
                self._secrets[caller] = gate.keys.create(caller.account).secret

    def send_for_a_second(self) -> None:
        swell = 1 + 0.3 * sin(self._now() / 45)
        with closing(HTTPConnection(self._address, timeout=5)) as connection:
            for caller, secret in self._secrets.items():
                method, path = caller.request.split()
                headers = {"authorization": f"Bearer {secret}", "content-type": "application/json"}
                for _ in range(int(caller.per_minute * swell / 60 + self._random.random())):
                    body = json.dumps({"cnpj": f"{self._random.randrange(10**14):014d}"})
                    connection.request(method, path, body if method == "POST" else None, headers)
                    connection.getresponse().read()

    @contextmanager
    def flowing(self) -> Iterator[None]:
        stopped = threading.Event()

        def send() -> None:
            while not stopped.is_set():
                with suppress(OSError, HTTPException):  # the next second starts a new connection
                    self.send_for_a_second()
                stopped.wait(1)

        thread = threading.Thread(target=send, name="comporta-traffic", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
