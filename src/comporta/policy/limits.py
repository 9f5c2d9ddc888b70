"""Limits, quotas and plans."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from comporta.dialects.writing import Span
from comporta.policy import values
from comporta.policy.table import Both, Table
from comporta.policy.values import Rate

Per = str | Callable[[Any], object]

LIMIT_SETTINGS = "limit algorithm burst shadow"
RESERVED_NAMES = ("default", "origin")


@dataclass(slots=True, eq=False)
class Limit:
    name: str
    rate: Rate
    cause: str
    algorithm: str = "fixed"  # fixed, sliding, gcra, concurrency or quota
    burst: int | None = None
    per: tuple[Per, ...] | None = None  # None: the account, or the origin where there is no account
    shadow: bool = False
    counts: frozenset[str] = frozenset()  # the error codes that a quota counts, in lower case
    owner: str = ""  # keeps apart the limits of one name on different routes

    count: int = field(init=False)
    seconds: int = field(init=False)
    calendar: bool = field(init=False)
    capacity: int = field(init=False)  # the largest cost that can ever fit
    label: bytes = field(init=False)
    counter: str = field(init=False)

    def __post_init__(self) -> None:
        self.count, span = self.rate
        self.seconds = span.amount * values.SECONDS[span.unit]
        self.calendar = span.unit in ("day", "month")
        self.capacity = self.burst or self.count
        self.label = self.name.encode()
        # The count is no part of the name, so what was used stays used when a limit changes.
        kind = "quota" if self.algorithm == "quota" else f"{self.algorithm[0]}{self.seconds}"
        self.counter = f"{self.owner}{self.name}:{kind}:"

    def __str__(self) -> str:
        if self.algorithm == "concurrency":
            return f"{self.count} at a time"
        notes = [self.algorithm] if self.algorithm in ("sliding", "gcra") else []
        notes += [f"burst {self.burst}"] * bool(self.burst) + ["shadow"] * self.shadow
        return f"{self.rate} ({', '.join(notes)})" if notes else str(self.rate)

    def overridden(self, rate: Rate) -> "Limit":
        monthly = rate.span.unit == "month" and self.algorithm != "quota"
        return replace(self, rate=rate, algorithm="fixed" if monthly else self.algorithm)


@dataclass(frozen=True, slots=True)
class Plan:
    name: str
    limits: Both[tuple[Limit, ...]]  # the first is the account's limit, named "default"
    quotas: Mapping[str, Both[Limit]]  # those that the plan changes


def divided(rate: Rate, divide_by: int) -> Rate:
    return rate._replace(amount=max(1, rate.amount // divide_by))


def read_limit(table: Table, name: str, cause: str, divide_by: int = 1, owner: str = "") -> Both[Limit]:
    common: dict[str, Any] = {
        "name": name,
        "owner": owner,
        "per": table.get("per", values.each(_per), None),
        "shadow": table.get("shadow", values.flag, False),
    }

    def share(count: int) -> int:
        return max(1, count // divide_by)

    if "concurrency" in table:
        for other in ("limit", "algorithm", "burst"):
            if other in table:
                table.fail(other, "cannot go with `concurrency`. Make them two limits.")
        live, sandbox = (
            Limit(
                rate=Rate(slots, Span(1, "second")),
                cause="concurrency_limit",
                algorithm="concurrency",
                **common,
            )
            for slots in table.both("concurrency", values.whole(), share)
        )
        return live, sandbox

    rates = table.both("limit", values.rate, lambda rate: divided(rate, divide_by))
    algorithm = table.get("algorithm", values.choice("fixed", "sliding", "gcra"), "fixed")
    if "burst" in table and algorithm != "gcra":
        table.fail("burst", 'needs algorithm = "gcra".')
    if algorithm != "fixed" and any(rate.span.unit == "month" for rate in rates):
        table.fail("algorithm", 'months differ in length, so a monthly limit must be "fixed".')
    bursts = table.both("burst", values.whole(1, 10**9), share) if "burst" in table else (None, None)
    live, sandbox = (
        Limit(rate=rate, cause=cause, algorithm=algorithm, burst=burst, **common)
        for rate, burst in zip(rates, bursts, strict=True)
    )
    if any(each.capacity * each.seconds / each.count > 10**9 for each in (live, sandbox)):
        table.fail("burst", "would take decades to refill at this rate. Lower it.")
    return live, sandbox


def read_named_limits(parent: Table, divide_by: int, owner: str, extra: str) -> dict[str, Both[Limit]]:
    """`limits.NAME = "5/minute"`, or a table for each name."""
    limits, found = parent.table("limits", None), {}
    for name in limits:
        _check_name(limits, name)
        table = _with_limit(limits, name, f"{LIMIT_SETTINGS} concurrency {extra}")
        found[name] = read_limit(table, name, "route_limit", divide_by, owner)
    return found


def read_quotas(root: Table, divide_by: int) -> dict[str, Both[Limit]]:
    quotas, found = root.table("quotas", None), {}
    for name in quotas:
        _check_name(quotas, name)
        table = _with_limit(quotas, name, "limit counts")
        counts = frozenset(code.lower() for code in table.get("counts", values.each(values.text), ()))
        if "counts" in table and not counts:
            table.fail("counts", "is empty. List the error codes that count, or remove it.")
        live, sandbox = table.both("limit", values.calendar_rate, lambda rate: divided(rate, divide_by))
        quota = Limit(name, live, "rejection_quota", "quota", counts=counts)
        found[name] = quota, quota.overridden(sandbox)
    return found


def read_plans(root: Table, quotas: Mapping[str, Both[Limit]], divide_by: int) -> dict[str, Plan]:
    plans = Table({"default": {"limit": "60/minute"}, **root.table("plans", None).values}, "plans", None)
    found = {}
    for name in plans:
        plans.read(name, name, values.matching(r"[^\x00-\x1f\x7f]{1,64}", "have from 1 to 64 characters"))
        table = _with_limit(plans, name, f"{LIMIT_SETTINGS} limits quotas")
        limits = [read_limit(table, "default", "account_limit", divide_by)]
        limits += read_named_limits(table, divide_by, "plan.", "").values()
        raised, changed = table.table("quotas", None), {}
        for quota in raised:
            if quota not in quotas:
                raised.fail(quota, f"there is no such quota. {values.suggestion(quota, quotas)}")
            live, sandbox = raised.both(quota, values.calendar_rate, lambda rate: divided(rate, divide_by))
            changed[quota] = quotas[quota][0].overridden(live), quotas[quota][1].overridden(sandbox)
        found[name] = Plan(name, by_environment(limits), changed)
    return found


def by_environment(limits: list[Both[Limit]]) -> Both[tuple[Limit, ...]]:
    return tuple(limit[0] for limit in limits), tuple(limit[1] for limit in limits)


def _with_limit(parent: Table, name: str, known: str) -> Table:
    """A table that may be shortened to the value of its `limit`."""
    value = parent.values[name]
    if isinstance(value, str) or (isinstance(value, Mapping) and "live" in value):
        parent = Table({name: {"limit": value}}, parent.setting, None)
    return parent.table(name, known)


def _check_name(table: Table, name: str) -> None:
    if table.read(name, name, values.name) != name or name in RESERVED_NAMES:
        table.fail(name, "this name is reserved or has spaces. Choose another.")


def _per(value: object) -> Per:
    if callable(value):
        return value
    kind, _, name = values.text(value).partition(".")
    if name and kind.lower() == "path":
        return f"path.{name}"
    if name and kind.lower() == "header":
        return f"header.{values.name(name).lower()}"
    return values.choice("account", "api_key", "origin", "path.NAME", "header.NAME")(value)
