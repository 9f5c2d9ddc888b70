"""Two gateway processes on one store, before one upstream."""

import http.client
import json
import time
import uuid
from contextlib import ExitStack, closing
from typing import NamedTuple

import psutil

from comporta import Gate
from tests.faults.upstream import Upstream
from tests.support.processes import eventually, gateway_process

POLICY = """\
origin.limit = "1000000/minute"
plans.default = "1000000/minute"
plans.brisk = "5/1s"
plans.spent = "3/hour"
quotas.work = "1000000/month"
routes."POST /work".quotas = ["work"]
routes."POST /exempt".exempt = true
probes = { live = "/live", ready = "/ready" }
timeouts = { lease = "2s", upstream = "2s" }
"""


class Answer(NamedTuple):
    id: str
    port: int
    sent_at: float
    answered_at: float
    status: int | None = None  # None if the connection broke
    code: str | None = None
    headers: dict = {}  # noqa: RUF012


def call(port, line, secret="", idempotency_key=None):
    request_id, sent_at = uuid.uuid4().hex, time.time()
    headers = {"x-id": request_id, "x-api-key": secret}
    headers |= {"idempotency-key": idempotency_key} if idempotency_key else {}
    method, path = line.split()
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(method, path, b"{}" if method == "POST" else None, headers)
            response = connection.getresponse()
            body = response.read()
    except (OSError, http.client.HTTPException):
        return Answer(request_id, port, sent_at, time.time())
    code = json.loads(body)["code"] if response.status >= 400 else None
    return Answer(request_id, port, sent_at, time.time(), response.status, code, dict(response.getheaders()))


class Rig(ExitStack):
    """`workers` is for the first gateway. With more than one, a dead worker is replaced."""

    def __init__(self, directory, store, workers=1):
        super().__init__()
        self.policy, self._store, self._workers = directory / "comporta.toml", store, workers

    def __enter__(self):
        self.policy.write_text(POLICY)
        with ExitStack() as started:
            self.gate = started.enter_context(Gate.from_file(self.policy, store=self._store, reload=False))
            self.gate.housekeeper.start()  # so that it follows a failover
            self.upstream = started.enter_context(Upstream())
            url = f"http://127.0.0.1:{self.upstream.port}"
            self.gateways = [
                started.enter_context(gateway_process(self.policy, url, "--workers", n, store=self._store))
                for n in (self._workers, 1)
            ]
            self.ports = [gateway.port for gateway in self.gateways]
            eventually(lambda: self.statuses("GET /ready") == [200, 200], "the gateways")
            self.push(started.pop_all())
        return self

    def statuses(self, *request):
        return [call(port, *request).status for port in self.ports]

    def workers(self):
        """The worker processes of the first gateway."""
        parent = psutil.Process(self.gateways[0].process.pid)
        if self._workers == 1:
            return [parent]
        living = [(child, child.as_dict(["cmdline"], ad_value=[])["cmdline"]) for child in parent.children()]
        return [child for child, words in living if "--multiprocessing-fork" in words]

    def processes(self):
        return [*self.workers(), psutil.Process(self.gateways[1].process.pid)]
