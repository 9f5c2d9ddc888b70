"""What a limit is, and how the policy states one. A quota is a `Limit` too, which `quotas.py` reads.

A limit's use is stored under a name that includes `Limit.counter`, which is formed like this:

    {owner}{name}:{kind}:        for example, plan.searches:s60:

The kind is the first letter of the algorithm and then the period in seconds, so `s60` is a sliding window of
one minute. A quota's kind is always `quota`. Changing the algorithm or the period therefore starts a new
counter. The number allowed is no part of the name, so going from 30/minute to 60/minute keeps the use so far.

Two algorithms with one first letter would read each other's counters. So the first letter of a new algorithm
must differ from that of every name in `ALGORITHMS`, and from the `c` of "concurrency".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, Literal

from comporta.dialects.writing import Span
from comporta.policy import values
from comporta.policy.table import Table
from comporta.policy.values import Rate

# What `algorithm` may be in a policy. Each has a `Meter` in `engine/limits/algorithms/`. A `Limit` can also
# have the algorithm "concurrency", from the setting of that name, or "quota", from the `[quotas]` table.
ALGORITHMS = ("fixed", "sliding", "gcra")

Per = str | Callable[[Any], object]
"""What a limit counts by: "account", "path.id" and so on, or a function of the request."""

PER_CALLER = ("account", "user", "api_key", "origin")
LIMIT_SETTINGS = "limit algorithm burst shadow"
NAMED_LIMIT_SETTINGS = f"{LIMIT_SETTINGS} concurrency per unit counts lock_for clear_on"
RESERVED_NAMES = ("default", "origin")
EVERY_STATUS = frozenset(range(100, 600))

_LARGEST_BURST = 10**9
_LONGEST_REFILL = 10**9  # seconds, which is about 32 years


@dataclass(slots=True, eq=False)
class Limit:
    """A rate limit, a concurrency limit, a failure guard or a quota.

    A *failure guard* is a limit that counts only answers with certain statuses, such as failed logins.
    """

    name: str
    rate: Rate
    cause: str  # the cause of a refusal by this limit, as named in `dialects/causes.py`
    algorithm: str = "fixed"  # one of ALGORITHMS, "concurrency" or "quota"
    burst: int | None = None
    # What the limit keeps separate counts by. None means the account, or the origin if there is no account.
    per: tuple[Per, ...] | None = None
    shadow: bool = False  # the limit counts, but refuses nothing
    counts: frozenset[str] = frozenset()  # the error codes that a quota of rejections counts, in lower case
    owner: str = ""  # the prefix of `counter`. It keeps apart two routes' limits that have the same name.
    unit: str | None = None  # what the limit counts in place of requests, such as "tokens"
    statuses: frozenset[int] = frozenset()  # the statuses that a failure guard counts
    lock_for: int = 0  # for how many seconds a failure guard refuses once it is spent
    clear_on: frozenset[int] = frozenset()  # the statuses that clear a failure guard's count
    all_routes: bool = False  # every route spends this quota, without naming it
    overage: int = 0  # how far past a quota's count the plan lets an account go
    keep_records: int = 0  # for how many seconds a quota keeps a record of each charge
    low_balance: int | None = None  # an alert is sent when a quota's credits fall below this
    extra: int = 0  # what one account may spend beyond `count` in this period: its overage and its credits
    # Whose quota this is. Credits pay only for that of a live account.
    holder: Literal["account", "sandbox", "anonymous"] = "account"
    capped: str = ""  # For an API key's cap, the name of what it narrows. See `accounts/caps.py`.

    # The fields below follow from those above. They are worked out once, because requests read them.
    is_quota: bool = field(init=False)
    is_concurrency: bool = field(init=False)
    is_smoothed: bool = field(init=False)  # spent units come back gradually, and not when a window ends
    count: int = field(init=False)  # the 30 of "30/minute"
    seconds: int = field(init=False)  # the length of the period. A month is taken as 31 days.
    calendar: bool = field(init=False)  # the period is a day or a month of the account's calendar
    capacity: int = field(init=False)  # the largest cost that can ever fit
    largest_hold: int = field(init=False)  # the most that one request may take
    unlimited: bool = field(init=False)
    counts_later: bool = field(init=False)  # a request is counted only once its outcome is known
    counter: str = field(init=False)  # see the top of this file

    def __post_init__(self) -> None:
        self.is_quota = self.algorithm == "quota"
        self.is_concurrency = self.algorithm == "concurrency"
        self.is_smoothed = self.algorithm not in ("fixed", "quota", "concurrency")
        self.count, span = self.rate
        self.seconds = span.amount * values.SECONDS[span.unit]
        self.calendar = span.unit in values.CALENDAR_UNITS
        # A burst replaces the count as the most that fits at once. Overage and credits come on top.
        self.capacity = min((self.burst or self.count) + self.extra, values.UNLIMITED)
        self.largest_hold = self.capacity
        if self.shadow:
            # A shadow quota refuses nothing, and its bill must have all that a request uses. Any other shadow
            # limit must still see that a cost is too large, so that it reports the refusal.
            self.largest_hold = values.MAX_COUNT if self.is_quota else self.capacity + 1
        if self.is_quota and self.extra and not (self.count or self.overage):
            # Only credits pay for this quota, and `capacity` includes those that are spent already. So the
            # store is left to refuse a larger cost, and the refusal can then state the true balance.
            self.largest_hold = max(self.capacity, values.MAX_COUNT)
        self.unlimited = self.capacity == values.UNLIMITED
        # Error codes, statuses and a metered quota's true cost are all known only from the answer.
        self.counts_later = bool(self.counts or self.statuses or (self.is_quota and self.unit))
        kind = "quota" if self.is_quota else f"{self.algorithm[0]}{self.seconds}"
        self.counter = f"{self.owner}{self.name}:{kind}:"
        if self.capped:  # Bills are worked out from the counters of the kind "quota", so a cap has another.
            self.counter = f"cap.{self.capped}:{'use' if self.is_quota else kind}:"

    def __str__(self) -> str:
        if self.is_concurrency:
            return f"{self.count} at a time"
        notes = []
        if self.is_smoothed:
            notes.append(self.algorithm)
        if self.burst:
            notes.append(f"burst {self.burst}")
        if self.shadow:
            notes.append("shadow")
        return f"{self.rate} ({', '.join(notes)})" if notes else str(self.rate)

    def overridden(self, rate: Rate) -> "Limit":
        """A copy of this limit with another rate.

        The copy becomes a fixed window if its algorithm cannot enforce that rate. A concurrency limit cannot
        enforce any rate. A smoothed limit, such as "sliding" or "gcra", cannot be monthly or unlimited.
        """
        is_unlimited = rate.amount == values.UNLIMITED
        if is_unlimited:
            # "unlimited" states no period. Keeping this limit's period also keeps its counters.
            rate = rate._replace(span=self.rate.span)
        # A quota is the exception, because its own algorithm can be monthly or unlimited.
        needs_fixed_window = is_unlimited or rate.span.unit == "month"
        if self.is_concurrency or (needs_fixed_window and not self.is_quota):
            return replace(self, rate=rate, algorithm="fixed", burst=None)
        return replace(self, rate=rate)


def divided(rate: Rate, divide_by: int) -> Rate:
    """The sandbox's share of a live rate."""
    return rate._replace(amount=_share_of(rate.amount, divide_by))


def _share_of(count: int, divide_by: int) -> int:
    """The sandbox's share of a live count. It is rounded down, but never from a positive count to 0."""
    if count in (0, values.UNLIMITED):
        return count
    return max(1, count // divide_by)


def read_named_limits(parent: Table, owner: str) -> dict[str, Limit]:
    """Reads the `limits` of the policy, a plan or a route. `owner` is the prefix of their counters' names."""
    listed = parent.table("limits", None)
    limits = {}
    for name in listed:
        check_limit_name(listed, name)
        table = limit_table(listed, name, NAMED_LIMIT_SETTINGS)
        limits[name] = read_limit(table, name, cause="route_limit", owner=owner)
    return limits


def limit_table(parent: Table, name: str, known: str) -> Table:
    """The table of a limit, a quota or a plan, which the policy may shorten to the value of its `limit`.

    `a = "5/minute"` stands for `a.limit = "5/minute"`. `a = { live = …, sandbox = … }` is shortened likewise.
    """
    value = parent.values[name]
    is_shortened = isinstance(value, str) or (isinstance(value, Mapping) and "live" in value)
    if is_shortened:
        parent = parent.with_values({name: {"limit": value}})
    return parent.table(name, known)


def check_limit_name(table: Table, name: str) -> None:
    stripped = table.read(name, name, values.name)
    if stripped != name or name in RESERVED_NAMES:
        table.fail(name, "this name is reserved or has spaces. Choose another.")


def read_limit(table: Table, name: str, cause: str, owner: str = "") -> Limit:
    """Reads one limit, whose refusals have the cause `cause`.

    A limit on concurrency, on a unit or on failures ignores `cause`, because each has a cause of its own.
    """
    per = table.get("per", values.each(_read_per), None)
    shadow = table.get("shadow", values.flag, table.shadow)
    if "concurrency" in table:
        table.refuse(
            "limit algorithm burst unit counts lock_for clear_on",
            "cannot go with `concurrency`. Make them two limits.",
        )
        rate = read_concurrency(table)
        return Limit(
            name, rate, "concurrency_limit", algorithm="concurrency", per=per, shadow=shadow, owner=owner
        )

    rate = read_rate(table)
    algorithm = _read_algorithm(table, rate)
    limit = Limit(name, rate, cause, algorithm=algorithm, per=per, shadow=shadow, owner=owner)
    if unit := table.get("unit", values.name, None):
        table.refuse("counts lock_for", "cannot go with `unit`. Make them two limits.")
        limit = replace(limit, cause="unit_limit", unit=unit)
    if "counts" not in table:
        table.refuse("clear_on", "needs `counts`, which lists the statuses of failures.")
    if "counts" in table or "lock_for" in table:
        limit = _as_failure_guard(limit, table)
    # If the rate is "unlimited", `overridden` turns the limit into a fixed window with no burst.
    limit = replace(limit, burst=read_burst(table)).overridden(rate)

    # The seconds that a spent limit takes to come back in full. Only a large burst can make this long.
    refills_after = limit.capacity * limit.seconds / limit.count
    if refills_after > _LONGEST_REFILL:
        table.fail("burst", "would take decades to refill at this rate. Lower it.")
    return limit


def read_rate(table: Table) -> Rate:
    return table.for_environment("limit", values.rate, divided)


def read_concurrency(table: Table) -> Rate:
    """The number of requests that may run at a time, as a rate. The rate's period is only a filler."""
    slots = table.for_environment("concurrency", values.whole(), _share_of)
    return Rate(slots, Span(1, "second"))


def read_burst(table: Table) -> int | None:
    if "burst" not in table:
        return None
    return table.for_environment("burst", values.whole(1, _LARGEST_BURST), _share_of)


def _read_algorithm(table: Table, rate: Rate) -> str:
    algorithm = table.get("algorithm", values.choice(*ALGORITHMS), "fixed")
    if "burst" in table and algorithm != "gcra":
        table.fail("burst", 'needs algorithm = "gcra".')
    if algorithm != "fixed" and rate.span.unit == "month":
        table.fail("algorithm", 'months differ in length, so a monthly limit must be "fixed".')
    return algorithm


def _as_failure_guard(limit: Limit, table: Table) -> Limit:
    """Makes a limit count only the statuses in `counts`, and refuse for `lock_for` once it is spent.

    With `lock_for` alone, every answer counts. The limit then keeps its cause, since nothing has failed.
    """
    if limit.algorithm != "fixed":
        table.fail("algorithm", 'a limit with `counts` or `lock_for` must be "fixed".')
    statuses = frozenset(table.get("counts", values.each(values.whole(100, 599)), EVERY_STATUS))
    if not statuses:
        table.fail("counts", "is empty. List the statuses that count, such as [401], or remove it.")
    clear_on = frozenset(table.get("clear_on", values.each(values.whole(100, 599)), ()))
    for status in clear_on & statuses:
        table.fail("clear_on", f"{status} is in `counts` too. An answer is a failure or a success.")
    return replace(
        limit,
        clear_on=clear_on,
        cause="failure_limit" if "counts" in table else limit.cause,
        statuses=statuses,
        lock_for=ceil(table.get("lock_for", values.duration, 0)),
    )


def _read_per(value: object) -> Per:
    """Reads one item of `per`: a caller such as "user", a place such as "path.id", or a function."""
    if callable(value):
        return value
    place, _, name = values.text(value).partition(".")
    place = place.lower()
    if name and place in ("path", "body", "query"):
        return f"{place}.{name}"
    if name and place == "header":
        return f"header.{values.name(name).lower()}"
    # Values such as "path.NAME" were handled above. They are listed here so that an error can show them.
    return values.choice(*PER_CALLER, "path.NAME", "header.NAME", "query.NAME", "body.FIELD")(value)
