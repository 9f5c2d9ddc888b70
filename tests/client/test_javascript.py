"""The JavaScript example follows the same retry rules. Its sleeps are recorded and not slept."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.client.scripted_server import answer, hang_up

EXAMPLES = Path(__file__).parents[2] / "examples" / "javascript"
PROGRAM = """
const [module, url, options] = process.argv.slice(1);
const { retryingFetch } = await import(module);
const waits = [];
const call = retryingFetch({ ...JSON.parse(options), sleep: (seconds) => waits.push(seconds) });
const body = new FormData();
body.append("file", new Blob(["contents"]), "a.txt");
const outcome = await call(url, { method: "POST", body }).then((r) => r.status, (e) => e.code ?? e.name);
console.log(JSON.stringify([outcome, waits]));
process.exit();
"""
SEVERAL_CALLS = """
const [module, url, calls] = process.argv.slice(1);
const call = (await import(module)).retryingFetch({ sleep: () => {} });
const statuses = [];
for (const init of JSON.parse(calls)) statuses.push((await call(url, init)).status);
console.log(JSON.stringify(statuses));
process.exit();
"""
OK = answer()


def node(program, url, argument):
    arguments = [(EXAMPLES / "retrying-fetch.mjs").as_uri(), url, json.dumps(argument)]
    return json.loads(subprocess.check_output(["node", "--input-type=module", "-e", program, *arguments]))


def post(server, **options):
    return node(PROGRAM, server.url, options)


def run_calls(url, calls):
    return node(SEVERAL_CALLS, url, calls)


def test_every_attempt_has_the_same_idempotency_key_and_bytes(server):
    server.plays(
        answer(429, {"Retry-After": "2.5"}),
        answer(503, {"Retry-After": "7"}),
        answer(409, {"Retry-After": "-5"}, code="requisicao_em_andamento"),
        answer(500, echo=True),
        hang_up,
        OK,
    )
    status, waits = post(server)
    assert (status, waits[:2], len(waits)) == (200, [2.5, 7], 5)
    assert 0.5 <= waits[2] <= 1
    assert len({(request.headers["Idempotency-Key"], request.body) for request in server.received}) == 1
    assert b"contents" in server.received[0].body


@pytest.mark.parametrize(
    ("step", "options", "outcome", "attempts"),
    [
        (hang_up, {}, "TypeError", 1),
        (answer(500), {}, 500, 1),
        (answer(500), {"serverDeduplicates": True}, 500, 6),
        (answer(500, {"Idempotent-Replayed": "true"}), {"serverDeduplicates": True}, 500, 1),
        (answer(429, {"Retry-After": "5000"}, code="daily_quota_exceeded"), {}, "daily_quota_exceeded", 1),
        (answer(429, {"Retry-After": "Fri Jan  1 00:00:00 2100"}), {}, "QuotaExhausted", 1),
        (answer(429, {"Retry-After": "10"}), {}, "QuotaExhausted", 13),
    ],
)
def test_when_it_stops(server, step, options, outcome, attempts):
    server.plays(step)
    assert (post(server, **options)[0], len(server.received)) == (outcome, attempts)
