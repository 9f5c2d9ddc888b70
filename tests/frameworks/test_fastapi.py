"""FastAPI's own features behind the gate, wrapped outside and through add_middleware."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from fastapi import BackgroundTasks, FastAPI, Request, UploadFile, WebSocket
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse

from comporta import Policy, caller_of
from comporta.asgi import GateMiddleware
from comporta.testing import MemoryGate
from tests.frameworks.asgi_sites import Work
from tests.frameworks.raw import begin
from tests.support.edges import code
from tests.support.processes import eventually

POLICY = """
[plans.default]
limit = "100000/minute"
[quotas.work]
limit = "5/day"
[routes."POST /work"]
quotas = ["work"]
max_body = 1000
limits.slots = { concurrency = 1 }
[routes."GET /poll/slotted"]
limits.slots = { concurrency = 1 }
"""
KEYED = {"idempotency-key": "one"}


@pytest.fixture
def gate():
    with MemoryGate(Policy.from_toml(POLICY)) as made:
        yield made


@pytest.fixture(params=["wrapped", "added"])
def guard(request, gate):
    def guarded(api):
        if request.param == "wrapped":
            return GateMiddleware(api, gate=gate)
        api.add_middleware(GateMiddleware, gate=gate)
        return api

    return guarded


def test_a_background_task_holds_nothing_up(guard, gate, serve):
    api, work, done = FastAPI(), Work(), []

    @api.post("/work")
    async def start(tasks: BackgroundTasks):
        tasks.add_task(work.wait)
        tasks.add_task(done.append, True)
        return "started"

    client = serve(guard(api), gate)
    responses = [
        client.post("/work", headers=KEYED),
        client.post("/work", headers=KEYED),
        client.post("/work"),
    ]
    assert [each.json() for each in responses] == ["started"] * 3
    assert (done, gate.usage("acme").quotas[0].day) == ([], 2)
    work.released.set()
    eventually(lambda: len(done) == 2)


def test_a_background_task_that_fails_leaves_the_answer_standing(guard, gate):
    api = FastAPI()

    @api.post("/work", status_code=202)
    async def start(tasks: BackgroundTasks):
        tasks.add_task(lambda: 1 / 0)

    client = TestClient(guard(api), headers={"x-api-key": gate.api_key()} | KEYED)
    with pytest.raises(ZeroDivisionError):
        client.post("/work")
    assert (client.post("/work").status_code, gate.usage("test").quotas[0].day) == (202, 1)


@pytest.mark.parametrize("path", ["/poll/plain", "/poll/slotted"])
def test_is_disconnected_tells_of_a_hang_up(guard, gate, serve, path):
    api, seen = FastAPI(), []

    @api.get(path)
    async def poll(request: Request, wait: bool = False):
        seen.append(await request.is_disconnected())
        while wait and not await request.is_disconnected():
            await asyncio.sleep(0.005)
        seen.append("ended")

    client = serve(guard(api), gate)
    with begin(client, f"GET {path}?wait=1"):
        assert eventually(lambda: seen) == [False]
    eventually(lambda: seen == [False, "ended"])
    eventually(lambda: client.get(path).is_success, "the slot")


def test_is_disconnected_stays_false_while_the_work_must_finish(guard, gate, serve):
    api, work = FastAPI(), Work()

    @api.post("/work")
    async def run(request: Request):
        work.runs += 1
        await request.body()
        await work.wait()
        return [await request.is_disconnected() for _ in range(3)]

    client = serve(guard(api), gate)
    with begin(client, "POST /work", "idempotency-key: one"):
        eventually(lambda: work.runs)
    assert not client.post("/work", headers=KEYED).is_success
    work.released.set()
    replay = eventually(lambda: (each := client.post("/work", headers=KEYED)).is_success and each)
    assert (replay.json(), work.runs) == ([False] * 3, 1)


def test_uploads_and_validation_errors(guard, gate):
    api = FastAPI()

    @api.post("/work")
    async def upload(file: UploadFile):
        return file.size

    client = TestClient(guard(api), headers={"x-api-key": gate.api_key()})
    assert client.post("/work", files={"file": bytes(1000)}).json() == 1000
    assert code(client.post("/work", files={"file": bytes(1001)})) == "file_too_large"
    assert client.post("/work").status_code == 422
    assert gate.usage("test").quotas[0].day == 1


def test_a_chunked_model_that_crosses_the_cap_gets_our_413_and_not_fastapis_400(guard, gate, serve):
    api = FastAPI()

    @api.post("/work")
    async def total(numbers: list[int]):
        return sum(numbers)

    body = iter([b"[", b"1," * 1000, b"1]"])
    response = serve(guard(api), gate).post(
        "/work", content=body, headers={"content-type": "application/json"}
    )
    assert (response.status_code, code(response)) == (413, "file_too_large")


def test_the_lifespan_runs_with_its_state_and_can_run_again(guard, gate):
    events = []

    @asynccontextmanager
    async def lifespan(_):
        yield {"pool": "open"}
        events.append("closed")

    api = FastAPI(lifespan=lifespan)

    @api.get("/pool")
    async def pool(request: Request):
        return request.state.pool

    app = guard(api)
    for _ in range(2):
        with TestClient(app, headers={"x-api-key": gate.api_key()}) as client:
            assert client.get("/pool").json() == "open"
    assert events == ["closed"] * 2


def test_a_failed_startup_is_not_hidden(guard):
    @asynccontextmanager
    async def lifespan(_):
        raise ValueError("planned")
        yield

    with pytest.raises(ValueError, match="planned"), TestClient(guard(FastAPI(lifespan=lifespan))):
        pass


def test_a_websocket_learns_its_caller(guard, gate):
    api = FastAPI()

    @api.websocket("/socket")
    async def greet(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(caller_of(websocket).account)

    client = TestClient(guard(api))
    with client.websocket_connect("/socket", headers={"x-api-key": gate.api_key("acme")}) as websocket:
        assert websocket.receive_text() == "acme"
    with pytest.raises(WebSocketDenialResponse) as denied, client.websocket_connect("/socket"):
        pass
    assert denied.value.status_code == 401
