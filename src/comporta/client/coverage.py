"""Learns which allowances cover which routes, for one host and credential.

Headers name an allowance but do not say how far it reaches. The account's and the origin's cover every
route. Any other belongs to the exact route that reported it, until its countdown is seen to carry on
from one route to another.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from comporta.client.allowance import ROUNDING, Allowance, Moment
from comporta.client.exchange import Reply
from comporta.client.recent import Recent
from comporta.client.target import Target
from comporta.dialects.reading import ORIGIN, Reading

MOST_ROUTES = 1024
MOST_NAMES = 128
# After a refusal a route speeds up by one request with each success, and is free after this many.
RECOVERED_AFTER_SUCCESSES = 64


class _Label(NamedTuple):
    name: str
    limit: int | None  # tells apart allowances that share a name, or have none
    covers_every_route: bool

    @classmethod
    def of(cls, reading: Reading) -> "_Label":
        return cls(reading.name, reading.limit, reading.covers_every_route)


class Refusal(NamedTuple):
    target: Target
    reply: Reply
    received_at: float

    def applies_to(self, target: Target) -> bool:
        """A limit may go by a field of the query or the body, and a cheaper request may still fit."""
        if target.caller != self.target.caller or self.reply.should_retry is False:
            return False
        is_same_request = target.query == self.target.query and target.method in ("GET", "HEAD")
        return is_same_request or (self.reply.is_spent_quota and self.reply.counts_only_requests)


@dataclass(slots=True)
class Route:
    """What is known of one method and path."""

    own: defaultdict[_Label, Allowance] = field(default_factory=lambda: defaultdict(Allowance))
    answered: bool = False
    echoed_to: int | None = None  # the latest caller whose idempotency key came back
    # A refusal acts as an allowance of the route's own, since its cause may appear in no header.
    recovery: Allowance | None = None
    successes: int = 0
    refusal: Refusal | None = None  # the latest


@dataclass(slots=True)
class _Pattern:
    """What is known of the routes that differ only in their parameters."""

    labels: tuple[_Label, ...] = ()
    routes_answered: int = 0
    unexplored: Allowance = field(default_factory=Allowance)


@dataclass(slots=True)
class _Reach:
    """The evidence on whether routes that report one name draw on one allowance."""

    shared: Allowance | None = None
    proven_separate: bool = False
    last_remaining: int = -1
    last_received: int = 0
    lasts_until: float = 0.0

    def weigh(self, reading: Reading, sent: Moment, received: Moment, new_route: bool, refused: bool) -> None:
        if new_route and not self.proven_separate:
            untouched = reading.remaining + 1 == reading.limit
            if untouched and self.last_received < sent.order and received.at < self.lasts_until:
                self.shared, self.proven_separate = None, True
            elif reading.remaining < self.last_remaining or (refused and self.last_remaining == 0):
                self.shared = self.shared or Allowance()
        self.last_remaining = reading.remaining
        self.last_received = received.order
        self.lasts_until = sent.at + reading.reset_after - ROUNDING


class Coverage:
    def __init__(self) -> None:
        self.routes: Recent[str, Route] = Recent(Route, MOST_ROUTES)
        self._patterns: Recent[str, _Pattern] = Recent(_Pattern, MOST_ROUTES)
        self._reaches: Recent[_Label, _Reach] = Recent(_Reach, MOST_NAMES)
        self._everywhere: defaultdict[_Label, Allowance] = defaultdict(Allowance)
        self._unexplored: Allowance | None = Allowance()
        self._reports_limits = False

    def allowances(self, target: Target) -> list[Allowance]:
        """Those that a request must fit. One with no figures yet lets only probes through."""
        route, pattern = self.routes[target.route], self._patterns[target.pattern]
        found = [route.recovery] if route.recovery else []
        if self._unexplored:
            return [*found, self._unexplored]
        if not pattern.routes_answered:
            return [*found, pattern.unexplored, *self._everywhere.values()] if self._reports_limits else found
        found += [self._allowance(label, route) for label in pattern.labels]
        if pattern.routes_answered == 1 and not route.answered and route.own:
            found.append(pattern.unexplored)  # a second route shows whether they share an allowance
        for label, allowance in self._everywhere.items():
            if label.name == ORIGIN and label not in pattern.labels:
                found.append(allowance)
        return found

    def learn(self, target: Target, reply: Reply, sent: Moment, received: Moment) -> list[Allowance]:
        """Takes in a reply, and returns the allowances that it gave figures for."""
        route, pattern = self.routes[target.route], self._patterns[target.pattern]
        labels = tuple(map(_Label.of, reply.readings))
        reported = []
        for label, reading in zip(labels, reply.readings, strict=True):
            if reply.retry_after is not None and reply.throttled and reading.remaining == 0:
                reading = reading._replace(reset_after=min(reading.reset_after, reply.retry_after))
            if not label.covers_every_route:
                refused = reply.throttled and reading.remaining == 0
                self._reaches[label].weigh(reading, sent, received, not route.answered, refused)
            reported.append(self._allowance(label, route))
            reported[-1].record(reading, sent, received)
        # An outage or a bare 429 may come from a proxy, and shows nothing of the API's own headers.
        if labels or (reply.status < 500 and not reply.throttled):
            self._learn_labels(route, pattern, labels, reply, received.at)
        self._learn_recovery(route, target, reply, sent, received)
        return [*reported, route.recovery] if route.recovery else reported

    def _allowance(self, label: _Label, route: Route) -> Allowance:
        if label.covers_every_route:
            return self._everywhere[label]
        return self._reaches[label].shared or route.own[label]

    def _learn_labels(
        self, route: Route, pattern: _Pattern, labels: tuple[_Label, ...], reply: Reply, now: float
    ) -> None:
        self._unexplored = None
        self._reports_limits |= bool(labels)
        pattern.routes_answered += not route.answered
        route.answered = True
        if labels != pattern.labels:
            # An allowance that goes unreported is kept until it resets: an origin's refusal, for one,
            # says nothing of the account's limit.
            unreported = (label for label in pattern.labels if label not in labels)
            kept = (
                label
                for label in unreported
                if reply.throttled or self._allowance(label, route).is_current(now)
            )
            pattern.labels = (*labels, *kept)[:MOST_NAMES]
            for label in route.own.keys() - pattern.labels:
                del route.own[label]
        # No response may ever update these: an account's plan changes, or only a refusal named the origin.
        for label in self._everywhere.keys() - labels:
            if len(self._everywhere) > MOST_NAMES or not self._everywhere[label].is_current(now):
                del self._everywhere[label]

    def _learn_recovery(
        self, route: Route, target: Target, reply: Reply, sent: Moment, received: Moment
    ) -> None:
        if reply.throttled:
            route.recovery = route.recovery or Allowance()
            route.recovery.record(Reading("", 0, reply.retry_after or 0), sent, received)
            route.refusal, route.successes = Refusal(target, reply, received.at), 0
        elif route.recovery and route.refusal and sent.at >= route.refusal.received_at and not reply.replayed:
            route.successes += 1
            route.recovery.record(Reading("", route.successes + 1, 0), sent, received)
            if route.successes == RECOVERED_AFTER_SUCCESSES:
                route.recovery = route.refusal = None
