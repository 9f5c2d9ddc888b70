"""What one worker has seen since its last flush. This is the part that runs in the request's path."""

import threading
from collections import Counter
from itertools import islice
from typing import NamedTuple

from comporta.dialects.causes import CAUSES
from comporta.engine.context import Context
from comporta.engine.meters import Reading
from comporta.engine.principals import Principal
from comporta.engine.request import Refusal
from comporta.monitoring.nearest import Sighting

MAX_WAITING_ACCOUNTS = 131_072  # beyond it, an account's own history misses requests; the totals never do


class Series(NamedTuple):
    """The labels of a total. Each comes from the policy or from Comporta, never from a caller."""

    event: str  # admitted, refused, overturned (refused after it was admitted) or shadowed
    route: str
    reason: str = ""  # a refusal's cause, or a shadow limit's name


def outcome_of(cause: str) -> str:
    status = CAUSES[cause].status
    return "limited" if status == 429 else "failed" if status >= 500 else "refused"


class Tally:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._new_routes: list[str] = []  # an entry for each admission
        self._new_subjects: list[str] = []
        self._others: Counter[Series] = Counter()
        # By subject, in order of arrival.
        self._admitted_accounts: dict[str, int] = {}
        self._refused_accounts: dict[tuple[str, str], int] = {}
        self._sightings: dict[tuple[str, str], Sighting] = {}

    def admitted(self, context: Context) -> None:
        # Every line here shows in throughput. An append needs no lock, and counting in bulk is cheaper.
        self._new_routes.append(context.route.name)
        if (principal := context.principal) is not None and context.decision is not None:
            self._new_subjects.append(principal.subject)
            for reading in context.decision.readings:
                if reading.remaining * 2 <= reading.meter.limit.capacity:
                    with self._lock:
                        self._sight(principal, reading, reading.remaining)

    def refused(self, context: Context, refusal: Refusal) -> None:
        overturned, principal = context.admitted, context.principal
        series = Series("overturned" if overturned else "refused", context.route.name, refusal.cause)
        with self._lock:
            self._others[series] += 1
            if principal is not None:
                accounts, name = self._refused_accounts, (principal.subject, outcome_of(refusal.cause))
                if name in accounts or len(accounts) < MAX_WAITING_ACCOUNTS:
                    accounts[name] = accounts.get(name, 0) + 1
                    if overturned:
                        admitted = self._admitted_accounts
                        admitted[principal.subject] = admitted.get(principal.subject, 0) - 1
                for reading in context.decision.readings if context.decision is not None else ():
                    self._sight(principal, reading, reading.remaining)

    def shadowed(self, context: Context, reading: Reading) -> None:
        with self._lock:
            self._others[Series("shadowed", context.route.name, reading.limit.name)] += 1

    def quota_used(self, principal: Principal, reading: Reading, used: int) -> None:
        if reading.limit.counts or reading.limit.unit:  # the others were seen when they were admitted
            with self._lock:
                self._sight(principal, reading, max(reading.limit.capacity - used, 0))

    def _sight(self, principal: Principal, reading: Reading, remaining: int) -> None:
        limit = reading.limit
        own = reading.subject == principal.subject and (
            limit in principal.limits or limit.algorithm == "quota"
        )
        if own and 0 <= remaining * 2 <= limit.capacity > 0 and limit.algorithm != "concurrency":
            share = 1 - remaining / limit.capacity
            self._sightings[principal.subject, limit.name] = share, reading.resets_at, principal.caller

    def take_totals(self) -> dict[Series, int]:
        """For one thread at a time. It also queues the accounts' own counts for `take_accounts`."""
        routes, subjects = _drain(self._new_routes), _drain(self._new_subjects)
        with self._lock:
            others, self._others = self._others, Counter()
            accounts = self._admitted_accounts
            for subject, count in subjects.items():
                if subject in accounts or len(accounts) < MAX_WAITING_ACCOUNTS:
                    accounts[subject] = accounts.get(subject, 0) + count
        return {**others, **{Series("admitted", route): count for route, count in routes.items()}}

    def take_accounts(self, most: int) -> dict[tuple[str, str], int]:
        """Counts by subject and outcome. The longest waiting go first, and the rest go on adding."""
        with self._lock:
            refused, admitted = self._refused_accounts, self._admitted_accounts
            taken = {name: refused.pop(name) for name in list(islice(refused, most // 2))}
            for subject in list(islice(admitted, most - len(taken))):
                taken[subject, "admitted"] = admitted.pop(subject)
        return taken

    def take_sightings(self) -> dict[tuple[str, str], Sighting]:
        with self._lock:
            sightings, self._sightings = self._sightings, {}
        return sightings


def _drain(names: list[str]) -> Counter[str]:
    taken = names[:]
    del names[: len(taken)]  # what another thread has appended since stays
    return Counter(taken)
