"""What a token or `identify` last said of an account. API keys and jobs go by it."""

from msgspec import Struct, json

from comporta.engine.identity.records import home_of
from comporta.operations import ABSENT, Put

_BY_JOB = "job"


class StatedOverrides(Struct, frozen=True, omit_defaults=True):
    limit: str | None = None
    quotas: dict[str, str] | None = None


class LastStated(Struct, frozen=True):
    plan: str = ""
    overrides: StatedOverrides = StatedOverrides()
    by_job: bool = False  # only jobs have stated a plan so far, so the next job may state another

    @property
    def plan_of_requests(self) -> str:
        return "" if self.by_job else self.plan


NOTHING_STATED = LastStated()


def plan_name(account: str) -> str:
    """A record whose tag is the plan, so that a decision can depend on it."""
    return home_of(account) + "stated:plan"


def overrides_name(account: str) -> str:
    return home_of(account) + "stated:overrides"


def last_stated_in(plan: list[str] | bool, overrides: list[str] | bool) -> LastStated:
    """Takes what a `Get` saw of each of the two records."""
    if not (plan or overrides):
        return NOTHING_STATED
    found = (
        json.decode(overrides[1], type=StatedOverrides) if isinstance(overrides, list) else StatedOverrides()
    )
    name, source = plan if isinstance(plan, list) else ("", "")
    return LastStated(name, found, source == _BY_JOB)


def stating_plan(account: str, plan: str, by_job: bool = False) -> Put:
    """An empty plan removes the record."""
    return Put(plan_name(account), None, plan, _BY_JOB if by_job else "")


def stating_overrides(account: str, overrides: StatedOverrides) -> Put:
    if overrides == StatedOverrides():
        return Put(overrides_name(account), None, ABSENT)
    return Put(overrides_name(account), None, "stated", json.encode(overrides).decode())


def stating(account: str, last: LastStated) -> list[Put]:
    return [stating_plan(account, last.plan, last.by_job), stating_overrides(account, last.overrides)]
