"""One route of a policy, with the rules that it states."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum

from comporta.bodies import BodyRules
from comporta.policy.costs import Cost, added_up
from comporta.policy.limits import Limit
from comporta.policy.routes.cases import Case, Cases
from comporta.policy.routes.templates import Template


class Openness(IntEnum):
    """How little a route asks of its callers. A larger value asks less."""

    NEEDS_CREDENTIALS = 0
    ALLOWS_ANONYMOUS = 1
    PASSES_UNIDENTIFIED = 2
    PUBLIC = 3
    EXEMPT = 4


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    """A route and its rules. Most fields hold the setting of the same name, which docs/policy.md describes.

    Routes compare by identity, so a cache can look one up quickly.
    """

    name: str  # as the policy spells it
    methods: tuple[str, ...]  # empty if the route takes any method
    template: Template
    public: bool = False
    exempt: bool = False
    scope: str | None = None
    waives_scope: bool = False  # the route says `scope = false`
    limits: tuple[Limit, ...] = ()  # its own limits and the shared limits that it names
    quotas: tuple[str, ...] = ()
    cost: int = 1
    costs_batch: bool = False  # the route says `cost = "batch"`, so a request costs one for each item
    account_cost: int = 1
    idempotency: str = "optional"
    on_unknown: str = "refuse"
    body: BodyRules | None = None
    # What Comporta itself answers here: "usage", "live", "ready", "docs" or "error_entry".
    serves: str | None = None
    costs: tuple[Cost, ...] = ()
    anonymous: str | None = None  # the plan of callers with no credentials
    passes_unidentified: bool = False  # A caller with missing or wrong credentials reaches the application.
    upstream: str | None = None
    on_store_down: str | None = None  # None means that the policy's setting holds
    cases: Cases | None = None
    case: Case | None = None  # Only the copy that `with_case` makes has one.
    is_action: bool = False  # It comes from `[actions]`, and no HTTP request matches it.
    # The same route, compiled with the sandbox's values. The sandbox's routes and the fallback have none.
    in_sandbox: "Route | None" = None

    # A cost of the route, or of one of its cases, names a vendor. Each answer reads this, so it is stored.
    names_vendor: bool = field(init=False)

    def __post_init__(self) -> None:
        costs = (*self.costs, *(cost for case in self.cases or () for cost in case.costs))
        object.__setattr__(self, "names_vendor", any(cost.vendor for cost in costs))

    def for_environment(self, sandbox: bool) -> "Route":
        """This route as it applies to a sandbox caller, or else to a live one."""
        return self.in_sandbox if sandbox and self.in_sandbox else self

    def with_case(self, case: Case) -> "Route":
        """A copy of this route that also has the rules of one of its cases."""
        # The route and the case may both name one shared limit or one quota, which is then spent once.
        limits = {limit.counter: limit for limit in (*self.limits, *case.limits)}
        return replace(
            self,
            limits=tuple(limits.values()),
            quotas=tuple(dict.fromkeys((*self.quotas, *case.quotas))),
            costs=added_up(self.costs, case.costs),
            cases=None,
            case=case,
            in_sandbox=None,
        )

    def with_each_case(self) -> Iterator["Route"]:
        """This route, and then a copy of it for each of its cases."""
        yield self
        yield from map(self.with_case, self.cases or ())

    @property
    def openness(self) -> Openness:
        if self.exempt:
            return Openness.EXEMPT
        if self.public:
            return Openness.PUBLIC
        if self.passes_unidentified:
            return Openness.PASSES_UNIDENTIFIED
        if self.anonymous is not None:
            return Openness.ALLOWS_ANONYMOUS
        return Openness.NEEDS_CREDENTIALS

    @property
    def is_only_open(self) -> bool:
        """Whether the route is public, has no limit or body rule, and is answered by the application."""
        return self.public and not (self.limits or self.cases or self.body or self.serves)
