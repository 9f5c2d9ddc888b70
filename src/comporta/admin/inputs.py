"""The parts of queries and bodies that several endpoints share."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from comporta.accounts.principals import Principal
from comporta.gate import Gate
from comporta.management.review import BadValue
from comporta.stores.flows import run

ZonedInstant = Annotated[datetime, Meta(tz=True)]
PageSize = Annotated[int, Meta(ge=1, le=500)]
Cursor = Annotated[str, Meta(description="The `next` of the page before.")]
EnvironmentName = Literal["live", "sandbox"]

_FIRST_YEAR = 2000
_LAST_YEAR = 9000


class StrictInput(Struct, forbid_unknown_fields=True):
    """A query or a body. An unknown member is an error, because a misspelt one would silently do nothing."""


class PageQuery(StrictInput):
    """Asks for one page of a list.

    An endpoint reads one item more than `limit`. If that extra item exists, there is a next page.
    """

    after: Cursor = ""
    limit: PageSize = 50


class AccountQuery(StrictInput):
    # The account's name is in the query and not in the path, because browsers and proxies would rewrite a
    # path that held a name such as ".." or "a/b".
    name: Annotated[str, Meta(description="The account's name.")]


class AccountEnvironmentQuery(AccountQuery):
    environment: EnvironmentName = "live"

    @property
    def is_sandbox(self) -> bool:
        return self.environment == "sandbox"


def queried_principal(gate: Gate, query: AccountEnvironmentQuery) -> Principal:
    """Read the account that the query names, with its limits and quotas in that environment."""
    return run(gate.principal(query.name, query.is_sandbox), gate.store)


def timestamp_of(instant: datetime | None, field: str = "expires_at") -> float | None:
    """Return the seconds since 1970 of an instant that a caller sent. Refuse an implausible year."""
    if instant is None:
        return None
    if not _FIRST_YEAR <= instant.year <= _LAST_YEAR:
        raise BadValue(
            f"The year in {instant.isoformat()} must be from {_FIRST_YEAR} to {_LAST_YEAR}.", field
        )
    return instant.timestamp()
