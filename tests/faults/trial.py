"""Bounded load around one fault, and the checks that follow it."""

import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from comporta import StoreUnavailable
from tests.faults.rig import call
from tests.support.processes import eventually

UNAVAILABLE, UNKNOWN = (503, "rate_limit_unavailable"), (500, "outcome_unknown")
BROKEN_CONNECTION = (None, None)
# A busy machine can bring a timeout during any fault, and with it a lost outcome.
ALWAYS_POSSIBLE = {
    *((200, None), (429, "rate_limit_exceeded"), (409, "request_in_progress")),
    *(UNAVAILABLE, UNKNOWN, (504, "upstream_timeout")),
}
WINDOWS = {"brisk": (5, 1), "spent": (3, 3600)}  # as in the policy
MOST_REQUESTS = 6000  # for each of the six callers
PAUSE = 0.02
CLOCK_SLACK = 0.02  # between our clock and the store's, as the gateways know it


class Trial:
    """Three accounts call both gateways. One is always at its limit, and one has spent it before the fault.

    The third has room, and sends each idempotency key to both gateways at once.
    """

    def __init__(self, rig, report):
        self.rig, self._report, self._stopped = rig, report, threading.Event()
        self.name = uuid.uuid4().hex[:8]
        self.answers, self.secrets = {}, {}
        for plan in ("default", *WINDOWS):
            account = rig.gate.accounts.create(f"{plan}-{self.name}", plan).name
            self.answers[plan], self.secrets[plan] = [], rig.gate.keys.create(account).secret
        self.account = f"default-{self.name}"
        self._idempotency_keys = {}  # each, and when it was first sent
        self._may_lose, self._may_lose_claims = (0, 0), False

    def _keep_calling(self, plan, port):
        for number in range(MOST_REQUESTS):
            idempotency_key = f"{self.name}-{number}" if plan == "default" else None
            if idempotency_key:
                self._idempotency_keys.setdefault(idempotency_key, time.time())
            self.answers[plan].append(call(port, "POST /work", self.secrets[plan], idempotency_key))
            if self._stopped.wait(PAUSE * (1 + 2 * (plan != "brisk"))):
                return

    def wait_for(self, status, since, plan="default", ports=None):
        """Until each gateway has given this status to a request sent since then. Returns the last's time."""

        def first_on(port):
            mine = (each for each in self.answers[plan] if each.port == port and each.sent_at > since)
            return next((each.answered_at for each in mine if each.status == status), None)

        return max(
            eventually(lambda port=port: first_on(port), f"a {status} on {port}", within=60)
            for port in ports or self.rig.ports
        )

    def wait_for_refusals(self):
        """Every kind of caller has met the outage on both gateways."""
        for plan in self.answers:
            self.wait_for(503, self.began_at - 0.5, plan)

    def may_lose_writes_since(self, replicated_at, claims=True):
        self._may_lose_claims = claims
        self._may_lose = replicated_at, time.time()

    @contextmanager
    def fault(self, *also_possible, loses_outcomes=False):
        """The block causes the fault and ends it."""
        with ThreadPoolExecutor(6) as threads:
            try:
                callers = [
                    threads.submit(self._keep_calling, plan, port)
                    for plan in self.answers
                    for port in self.rig.ports
                ]
                self.wait_for(200, 0)
                self.wait_for(429, 0, "spent")
                self.began_at = time.time()
                yield self
                ended_at = time.time()
                # Service comes back by itself, and is limited when it does.
                recovered_at = self.wait_for(200, ended_at)
                self.wait_for(200, ended_at, "brisk")
                self.wait_for(429, ended_at, "spent")
            finally:
                self._stopped.set()
        for caller in callers:
            caller.result()
        self._note_times(recovered_at - ended_at)
        self._send_each_idempotency_key_again()
        self._check_answers(ALWAYS_POSSIBLE | set(also_possible))
        self._check_windows()
        self._check_runs(loses_outcomes)

    def _note_times(self, recovered_after):
        during = [each for answers in self.answers.values() for each in answers if each.status == 503]
        during = [each for each in during if each.answered_at > self.began_at]
        first_after = min((each.answered_at - self.began_at for each in during), default=None)
        slowest = max((each.answered_at - each.sent_at for each in during), default=None)
        self._report("times", (first_after, slowest, recovered_after))

    def _send_each_idempotency_key_again(self):
        def is_final(idempotency_key):
            answer = call(self.rig.ports[1], "POST /work", self.secrets["default"], idempotency_key)
            self.answers["default"].append(answer)
            return answer.status in (200, 500)

        for idempotency_key in self._idempotency_keys:
            eventually(lambda each=idempotency_key: is_final(each), f"an end to {idempotency_key}")

    def _runs(self, plan):
        return [
            (each, *run) for each in self.answers[plan] for run in self.rig.upstream.runs.get(each.id, ())
        ]

    def _is_excused(self, sent_at, ran_at):
        return ran_at >= self._may_lose[0] and sent_at <= self._may_lose[1]

    def _check_answers(self, possible):
        for answer in (each for answers in self.answers.values() for each in answers):
            assert (answer.status, answer.code) in possible, answer
            runs = len(self.rig.upstream.runs.get(answer.id, ()))
            if answer.status in (409, 429, 503):
                assert (runs, "retry-after" in answer.headers) == (0, True), answer
            elif answer.status == 200:
                assert runs == ("idempotent-replayed" not in answer.headers), answer

    def _check_windows(self):
        for plan, (limit, seconds) in WINDOWS.items():
            # A request was decided between its sending and its run, so one within a window counts there.
            admitted = Counter(
                window
                for answer, ran_at, _ in self._runs(plan)
                if (window := (answer.sent_at - CLOCK_SLACK) // seconds) == (ran_at + CLOCK_SLACK) // seconds
                and not self._is_excused(answer.sent_at, ran_at)
            )
            assert max(admitted.values(), default=0) <= limit, (plan, admitted)

    def _check_runs(self, loses_outcomes):
        runs = self._runs("default")
        counted = Counter(
            name
            for each, ran_at, name in runs
            if not (self._may_lose_claims and self._is_excused(each.sent_at, ran_at))
        )
        assert set(counted.values()) == {1}, counted

        def is_billed_rightly():
            with suppress(StoreUnavailable):
                used = self.rig.gate.usage(self.account).quotas[0].month
                return used >= len(counted) and (loses_outcomes or used <= len(runs))

        eventually(is_billed_rightly, f"a quota that counts {len(runs)} runs")
