"""The retry rules, on every transport, over real sockets and on a fake clock."""

import gzip
import logging
import pickle
import socket
from datetime import UTC, datetime

import pytest

from comporta.client import ApiError, QuotaExhausted, read_error
from tests.client.scripted_server import answer, break_off_the_body, hang_up, never_answer

OK = answer()


def test_retry_after_is_waited_exactly_and_reported(server, caller, clock, waits):
    server.plays(answer(429, {"Retry-After": "2.5"}, code="limite_excedido"), OK)
    assert caller.request("POST", server.url).status_code == 200
    assert clock.time == 2.5
    assert [(w.reason, w.resume_after, w.attempt, w.status, w.code) for w in waits] == [
        ("retry", 2.5, 2, 429, "limite_excedido")
    ]


def test_retry_after_wins_over_the_limit_headers(server, caller, clock):
    server.plays(answer(429, {"Retry-After": "1", "RateLimit": '"default";r=0;t=50'}), OK)
    caller.request("GET", server.url)
    assert clock.time == 1


def test_a_5xx_is_repeated_five_times_with_jittered_backoff(server, caller, waits):
    server.plays(answer(500, {"Retry-After": "garbage"}, code="internal_error"))
    assert read_error(caller.request("GET", server.url)) == ApiError(500, "internal_error")
    assert len(server.received) == 6
    shares = [wait.resume_after / (0.5 * 2**doublings) for doublings, wait in enumerate(waits)]
    assert all(0.5 <= share <= 1 for share in shares)
    assert len(set(shares)) == 5


def test_a_503_waits_the_longer_of_retry_after_and_backoff(server, caller, waits):
    server.plays(answer(503, {"Retry-After": "1"}))
    assert caller.request("POST", server.url).status_code == 503
    assert waits[0].resume_after == 1
    assert waits[-1].resume_after >= 4


def test_a_503_beyond_max_wait_is_returned_at_once(server, caller, clock):
    server.plays(answer(503, {"Retry-After": "3600"}))
    assert caller.request("GET", server.url).status_code == 503
    assert clock.time == 0


@pytest.mark.parametrize("headers", [{"Retry-After": "10"}, {"Retry-After": "0"}, {}])
def test_a_429_is_repeated_until_max_wait_is_used_up(server, caller, clock, headers):
    server.plays(answer(429, headers))
    with pytest.raises(QuotaExhausted):
        caller.request("POST", server.url)
    assert 90 <= clock.time <= 120
    assert 6 < len(server.received) < 100


def test_a_daily_quota_raises_at_once_even_from_a_compressed_body(server, caller, clock):
    body = gzip.compress(b'{"codigo": "cota_diaria_excedida"}')
    server.plays(answer(429, {"Retry-After": "57600", "Content-Encoding": "gzip"}, body=body), OK)
    with pytest.raises(QuotaExhausted, match="cota_diaria_excedida until 2027-01-16T00:00:00") as caught:
        caller.request("POST", f"{server.url}/empresas")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.code) == (429, "cota_diaria_excedida")
    assert error.reset_at == datetime(2027, 1, 16, tzinfo=UTC)
    assert caller.request("GET", f"{server.url}/empresas").status_code == 200
    assert clock.time == 0


def test_a_spent_quota_does_not_keep_a_replay_from_being_asked_for(server, caller):
    server.plays(answer(429, {"Retry-After": "57600"}), answer(201, {"Idempotent-Replayed": "true"}))
    with pytest.raises(QuotaExhausted):
        caller.request("POST", server.url)
    assert caller.request("POST", server.url, headers={"Idempotency-Key": "earlier"}).status_code == 201


@pytest.mark.parametrize(
    "refusal",
    [
        answer(409, code="request_in_progress"),
        answer(409, code="REQUEST_IN_PROGRESS"),
        answer(409, {"Retry-After": "1"}, code="renamed_by_the_policy", echo=True),
        answer(403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "2", "X-RateLimit-Resource": "core"}),
    ],
)
def test_waiting_refusals_are_repeated_beyond_five_times(server, caller, refusal):
    server.plays(*[refusal] * 7, OK)
    assert caller.request("POST", server.url).status_code == 200
    assert len(set(server.idempotency_keys())) == 1


def test_a_request_still_in_progress_after_max_wait_is_returned(server, connect):
    server.plays(answer(409, {"Retry-After": "1"}, code="requisicao_em_andamento"))
    assert connect(max_wait=3).request("POST", server.url).status_code == 409
    assert len(server.received) == 4


@pytest.mark.parametrize(
    "final",
    [
        answer(409, body=b'{"code": "conflict", "detail": "request_in_progress"}'),
        answer(403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "2"}, code="INSUFFICIENT_SCOPE"),
        answer(500, {"Idempotent-Replayed": "true"}, code="outcome_unknown", echo=True),
        answer(409, {"Idempotent-Replayed": "true", "Retry-After": "1"}, code="busy", echo=True),
        answer(422, code="idempotency_key_reused", echo=True),
    ],
)
def test_final_answers_are_not_repeated_and_keep_their_body(server, connect, final):
    server.plays(final, OK)
    assert read_error(connect(server_deduplicates=True).request("POST", server.url)).code
    assert len(server.received) == 1


MAY_HAVE_RUN = [answer(500), answer(504), hang_up, break_off_the_body]


def attempts(server, caller, method, path="/", **arguments):
    server.received.clear()
    try:
        status = caller.request(method, server.url + path, **arguments).status_code
    except caller.failure:
        status = None
    return len(server.received), status == 200


@pytest.mark.parametrize("trouble", MAY_HAVE_RUN)
def test_what_may_have_run_is_repeated_only_when_that_is_safe(server, connect, trouble):
    def after_trouble(caller, *arguments, **keywords):
        server.plays(trouble, OK)
        return attempts(server, caller, *arguments, **keywords)

    caller, repeated, given_up = connect(), (2, True), (1, False)
    assert after_trouble(caller, "POST") == after_trouble(caller, "PATCH") == given_up
    assert after_trouble(caller, "GET") == after_trouble(caller, "PUT") == repeated
    assert after_trouble(caller, "POST", headers={"Idempotency-Key": "mine"}) == repeated
    assert server.idempotency_keys() == ["mine", "mine"]
    assert after_trouble(connect(server_deduplicates=True), "POST") == repeated
    server.plays(answer(echo=True))
    caller.request("POST", f"{server.url}/echoes")
    assert after_trouble(caller, "POST", "/echoes") == repeated
    assert after_trouble(caller, "POST", "/another") == given_up


def test_a_timeout_counts_as_may_have_run(server, connect):
    server.plays(never_answer)
    caller = connect(max_retries=1)
    for method, expected in [("POST", ["POST"]), ("GET", ["POST", "GET", "GET"])]:
        with pytest.raises(caller.failure):
            caller.request(method, server.url, timeout=0.1)
        assert [request.method for request in server.received] == expected


def test_a_post_that_could_not_connect_is_repeated(caller, waits):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(caller.failure):
            caller.request("POST", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
    assert [wait.attempt for wait in waits] == [2, 3, 4, 5, 6]


def test_each_post_has_an_idempotency_key_of_its_own_that_the_caller_can_see(server, caller):
    responses = [caller.request(method, server.url) for method in ("POST", "PATCH", "GET")]
    assert [
        response.request.headers.get("Idempotency-Key") for response in responses
    ] == server.idempotency_keys()
    assert len(set(server.idempotency_keys())) == 3
    assert server.idempotency_keys()[2] is None


def test_a_caller_can_resume_with_the_idempotency_key_that_we_chose(server, caller):
    server.plays(hang_up, OK)
    with pytest.raises(caller.failure) as caught:
        caller.request("POST", server.url)
    chosen = caught.value.request.headers["Idempotency-Key"]
    caller.request("POST", server.url, headers={"Idempotency-Key": chosen})
    assert server.idempotency_keys() == [chosen, chosen]


def test_a_redirect_does_not_make_our_idempotency_key_pass_for_the_callers(server, caller):
    server.plays(answer(307, {"Location": "/moved"}), answer(500), OK)
    assert caller.request("POST", server.url, json={}).status_code == 500
    assert len(set(server.idempotency_keys())) == 2


def test_logs_show_each_wait_and_no_secret(server, caller, waits, caplog):
    caplog.set_level(logging.DEBUG, "comporta.client")
    server.plays(answer(429, {"Retry-After": "1"}), answer(headers={"RateLimit": '"default";r=0;t=9'}))
    url = server.url.replace("//", "//user:SECRET@") + "/v1/hooks/SECRET42?token=SECRET"
    for _ in range(2):
        caller.request("GET", url, headers={"X-API-Key": "SECRET"})
    host = server.url.removeprefix("http://")
    assert [record.message for record in caplog.records if record.name == "comporta.client"] == [
        f"GET /v1/hooks/* at {host} waits 1.00 s for attempt 2 after 429",
        f"GET /v1/hooks/* at {host} waits 9.00 s for its limit",
    ]
    assert "SECRET" not in repr(waits)
