"""Size limits through every edge. The checks themselves are tested under tests/bodies."""

import gzip
import hashlib
import io
import json
import os
import random
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from comporta import bodies
from comporta.engine.exchange import request_body
from tests.support.edges import code, read_until
from tests.support.processes import FISCAL, eventually

CAP = 300_000
CAPPED = f'routes."POST /a".max_body = {CAP}\nroutes."POST /zip".zip.max_files = 2'


def pieces(data):
    return (data[start : start + 40_000] for start in range(0, len(data), 40_000))


def zipped(*sizes):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number, size in enumerate(sizes):
            archive.writestr(f"{number}.xml", random.Random(number).randbytes(size))
    return buffer.getvalue()


@pytest.mark.parametrize("framing", [bytes, pieces])
def test_exactly_the_cap_passes_and_one_more_does_not(start, framing):
    api, data = start(CAPPED), random.Random(1).randbytes(CAP)
    assert api.call("POST /a", content=framing(data)).json()["sha256"] == hashlib.sha256(data).hexdigest()
    refused = api.call("POST /a", content=framing(data + b"!"))
    assert (refused.status_code, code(refused)) == (413, "file_too_large")
    assert refused.headers["ratelimit"] == '"default";r=58;t=60'
    assert len(api.app.calls) == 1


@pytest.mark.parametrize("edge", ["asgi", "gateway"])  # a WSGI server says 100 before the application runs
def test_a_declared_length_is_refused_with_no_body_sent(start_on_edge):
    api = start_on_edge(FISCAL)
    with api.connect("POST /v1/sped", "content-length: 400000001", "expect: 100-continue") as connection:
        assert read_until(connection, b"arquivo_grande_demais").startswith(b"HTTP/1.1 413")
    with api.connect("POST /v1/sped", "content-length: 400000000", "expect: 100-continue") as connection:
        assert read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 100")


def test_multipart_files_together_may_reach_the_cap(start_on_edge):
    api = start_on_edge(CAPPED)

    def upload(*sizes):
        files = [("file", (f"{size}.bin", b"x" * size)) for size in sizes]
        return api.call("POST /a", files=files, data={"note": "n" * 1000}).status_code

    assert [upload(CAP), upload(CAP + 1), upload(CAP - 5, 5), upload(CAP - 5, 6)] == [200, 413, 200, 413]
    assert len(api.app.calls) == 2


@pytest.mark.parametrize("framing", [bytes, pieces])
def test_an_inspected_body_reaches_the_application_as_it_was_sent(start_on_edge, framing, tmp_path):
    api = start_on_edge(f'{CAPPED}\nspool.directory = "{tmp_path}"')
    data = zipped(2_000_000, 10)
    assert api.call("POST /zip", content=framing(data)).json()["sha256"] == hashlib.sha256(data).hexdigest()
    assert api.call("POST /zip", files={"file": ("a.zip", data)}).status_code == 200
    assert api.call("POST /zip", content=framing(zipped(1, 1, 1))).status_code == 413
    assert eventually(lambda: api.gate.spool.used == 0)
    assert (os.listdir(tmp_path), len(api.app.calls)) == ([], 2)


def test_one_account_cannot_take_all_of_the_spool(start_on_edge):
    api = start_on_edge(f'{CAPPED}\nspool = {{ total = "3MB", per_account = "1MB" }}')
    with api.connect("POST /zip", "content-length: 1000000", body=bytes(999_999)):
        eventually(lambda: api.gate.spool.used > 700_000)
        refused = api.call("POST /zip", content=zipped(400_000))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert api.call("POST /zip", content=zipped(1), secret=api.account("other")).status_code == 200
    assert eventually(lambda: api.gate.spool.used == 0)


def test_no_encoding_or_framing_carries_a_batch_past_its_check(start_on_edge):
    api, line = start_on_edge(FISCAL), "POST /v1/icms/consultas"
    large = json.dumps({"itens": [0] * 501}).encode()
    assert (
        api.call(line, content=b"\xef\xbb\xbf" + json.dumps({"itens": [0] * 500}).encode()).status_code == 200
    )
    assert code(api.call(line, content=pieces(large))) == "lote_grande_demais"
    assert code(api.call(line, {"content-type": "text/plain"}, content=large)) == "lote_grande_demais"
    assert (
        code(api.call(line, {"content-encoding": "GZIP"}, content=gzip.compress(large)))
        == "codificacao_nao_suportada"
    )
    assert api.call(line, content=b'{"itens": [], ' + large[1:]).status_code in (400, 413)
    assert api.call(line, content=b"[" * 100_000).status_code in (400, 413)
    assert len(api.app.calls) == 1


@pytest.mark.parametrize("edge", ["asgi", "gateway"])
def test_a_stalled_upload_gets_408(start_on_edge):
    api = start_on_edge(f'{CAPPED}\ntimeouts.body = "50ms"')
    with api.connect("POST /a", "content-length: 10", body=b"half") as connection:
        assert read_until(connection, b"request_timeout").startswith(b"HTTP/1.1 408")
    assert not api.app.calls


READS_A_FIELD = """
    quotas.tokens = { limit = "1000/month", unit = "tokens" }
    routes."POST /chat".costs.tokens.reserve = { field = "max_tokens", default = 10 }
"""


def test_json_past_the_cap_for_reading_a_field_is_refused_unread(start_on_edge):
    api = start_on_edge(READS_A_FIELD)
    with api.connect(
        "POST /chat", "content-type: application/json", "content-length: 64000001"
    ) as connection:
        assert b"64000000" in read_until(connection, b"64000000")


@pytest.mark.parametrize("edge", ["asgi", "gateway"])
def test_one_accounts_slow_bodies_do_not_hold_up_anothers(make_api, monkeypatch, edge):
    api, released, entered = make_api(READS_A_FIELD, edge), threading.Event(), []
    read = bodies.field_values

    def read_slowly(body, *others):
        if body.size > 50_000:
            entered.append(None)
            assert released.wait(60)
        return read(body, *others)

    def post(size, secret):
        return api.call(
            "POST /chat", json={"input": "x" * size, "max_tokens": 5}, secret=secret, timeout=10
        ).status_code

    monkeypatch.setattr(bodies, "field_values", read_slowly)
    admitted, count = [], (os.cpu_count() or 1) + 5  # more than the threads of an event loop
    api.gate.hooks.admitted.append(admitted.append)
    with ThreadPoolExecutor(count) as threads:
        try:
            slow = [threads.submit(post, 60_000, api.secret) for _ in range(count)]
            eventually(lambda: len(admitted) == count and len(entered) >= 2)
            assert post(40_000, api.account("quiet")) == 200
        finally:
            released.set()
    assert {each.result() for each in slow} == {200}


@pytest.mark.parametrize("edge", ["asgi", "gateway"])
def test_unfinished_bodies_take_bounded_memory_and_still_get_through(make_api, monkeypatch, cleanup, edge):
    monkeypatch.setattr(request_body, "MAX_ARRIVING", 4 * request_body.READ_AHEAD)  # two for one account
    api, body = make_api(READS_A_FIELD, edge), json.dumps({"input": "x" * 50_000, "max_tokens": 7}).encode()
    head = "content-type: application/json", f"content-length: {len(body)}"
    connections = [cleanup.enter_context(api.connect("POST /chat", *head, body=body[:-1])) for _ in range(5)]
    eventually(lambda: api.gate.spool.used == 3 * (len(body) - 1))
    assert request_body.arriving.used == 2 * request_body.READ_AHEAD
    for connection in connections:
        connection.sendall(body[-1:])
        assert read_until(connection, b"\r\n").startswith(b"HTTP/1.1 200")
    assert [call.body for call in api.app.calls] == [body] * 5
    eventually(lambda: api.used("tokens") == 35 and not request_body.arriving.used)


def test_a_plan_can_allow_no_body_at_all(make_api):
    policy = """
        routes."POST /a".max_body = 9
        plans.default = { limit = "9/minute", routes."POST /a".max_body = 0 }
    """
    api = make_api(policy, "asgi")
    assert [api.call("POST /a", content=body).status_code for body in (b"", b"x")] == [200, 413]
