"""Reads the tables that `refusal_history.py` writes. That module's docstring describes their rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from comporta.dialects.causes import CAUSES
from comporta.engine.origin.addresses import addresses_of
from comporta.monitoring.counts import PLAIN_CALL
from comporta.monitoring.packed import PackedTable
from comporta.monitoring.refusal_history import BEFORE_CASE, SEPARATOR
from comporta.monitoring.refusal_spans import Span
from comporta.policy import Policy
from comporta.stores import Store
from comporta.stores.stored_names import (
    ACTIONS_SUBJECT,
    account_subject,
    call_subject,
    split_name,
)

Kind = Literal["account", "origin", "request", "subject", "all"]


class Target(NamedTuple):
    """Whose refusals to read."""

    kind: Kind
    name: str = ""
    origin_subject: str = ""


class RefusalSummary(Struct, kw_only=True):
    """How often one caller was refused for one reason."""

    limit: str | None
    route: str
    case: str | None  # the policy's name for the request's case, if one had been chosen
    code: str
    count: int
    status: int | None
    cause: str
    shadow: bool  # If true, the requests went through, but a shadow limit would have refused them.
    account: str | None
    environment: str | None
    origin: str | None
    # The starts of the minutes, or of the hours, in which the first and the last of these refusals happened.
    first_at: int
    last_at: int


@dataclass(slots=True)
class RowSum:
    """One row's count over a span, and the first and last bucket in which the row appears."""

    row: str  # Its fields are address, subject, shadow, cause, limit and route. The address may be empty.
    first_at: int
    last_at: int
    count: int = 0

    @property
    def is_shadow(self) -> bool:
        _address, _subject, shadow, _rest = self.row.split(SEPARATOR, 3)
        return bool(shadow)

    @property
    def environment(self) -> str | None:
        _address, subject, _rest = self.row.split(SEPARATOR, 2)
        # An account's subject holds its name, and then "live:" or "sandbox:". Any other gives None and "".
        _account, environment = split_name(subject)
        return environment.removesuffix(":") or None

    def summary(self, policy: Policy) -> RefusalSummary:
        address, subject, shadow, cause, limit_and_case, route = self.row.split(SEPARATOR, 5)
        limit, _, case = limit_and_case.partition(BEFORE_CASE)
        account, _environment = split_name(subject)
        is_origins_subject = account is None and route != PLAIN_CALL and subject != ACTIONS_SUBJECT
        # Only a row of a table of ids has an address. In other rows, an origin's subject gives it.
        if not address and is_origins_subject:
            address = addresses_of(subject)
        # A worker that runs a newer version of Comporta may have stored a cause that is unknown here.
        is_known_cause = cause in CAUSES
        return RefusalSummary(
            limit=limit or None,
            route=route,
            case=case or None,
            code=policy.dialect.wordings[cause].code if is_known_cause else cause,
            count=self.count,
            status=CAUSES[cause].status if is_known_cause else None,
            cause=cause,
            shadow=bool(shadow),
            account=account,
            environment=self.environment,
            origin=address or None,
            first_at=self.first_at,
            last_at=self.last_at,
        )


@dataclass
class FoundRows:
    sums: list[RowSum] = field(default_factory=list)
    complete: bool = True  # If false, a table had to drop rows, and some may have been wanted here.


def find_rows(store: Store, target: Target, span: Span) -> FoundRows:
    """Sum each of the target's rows over the span."""
    found = FoundRows()
    for table, owner in _tables_and_owners(target, span):
        # `table.read` cuts the owner off each row. In a table of ids the owner is the request id, so the
        # rest starts with the address. In other tables it is the subject, which is put back.
        row_start = "" if target.kind == "request" else SEPARATOR + owner
        of_owner = _sum_rows(store, table, owner, span, row_start)
        found.sums += of_owner.sums
        # If an id was found, it does not matter that the ids of other requests were dropped.
        if not of_owner.complete and target.kind != "request":
            found.complete = False

    # A plain call, such as `gate.take`, uses a limit without an HTTP request. Its subject can be any text,
    # even an account's name or an address. So its refusals are read beside those of requests.
    if target.kind != "all":
        owner = call_subject(target.name) + SEPARATOR
        of_calls = _sum_rows(store, span.tables.of_origins, owner, span, SEPARATOR + owner)
        found.sums += of_calls.sums
        # Few names are the subject of a plain call, so a flood of origins casts no doubt on the others.
        if not of_calls.complete and (of_calls.sums or target.kind == "subject"):
            found.complete = False
    return found


def has_rows(store: Store, target: Target, span: Span) -> bool:
    """Whether the target has any refusal in the span. Plain calls count only for the kind "subject"."""
    if target.kind == "subject":
        return bool(find_rows(store, target, span).sums)
    sources = _tables_and_owners(target, span)
    return any(bucket.rows for table, owner in sources for bucket in table.read(store, owner, span.buckets))


def most_refused_accounts(store: Store, span: Span) -> Iterator[str]:
    """The names of the accounts in the span's list of the most refused callers."""
    buckets = span.tables.most_refused.read(store, "", span.buckets)
    subjects = {row.partition(SEPARATOR)[0] for bucket in buckets for row in bucket.rows}
    for subject in subjects:
        account, _environment = split_name(subject)
        if account:
            yield account


def _tables_and_owners(target: Target, span: Span) -> list[tuple[PackedTable, str]]:
    """Where the refusals of the target's requests are. An owner is the text that starts the wanted rows."""
    tables = span.tables
    match target.kind:
        case "all":
            return [(tables.most_refused, "")]
        case "account":
            subjects = account_subject(target.name), account_subject(target.name, sandbox=True)
            return [(tables.of_accounts, subject + SEPARATOR) for subject in subjects]
        case "origin":
            return [(tables.of_origins, target.origin_subject + SEPARATOR)]
        case "request":
            owner = target.name + SEPARATOR
            return [(tables.ids_of_accounts, owner), (tables.ids_of_origins, owner)]
        case "subject":
            return []


def _sum_rows(store: Store, table: PackedTable, owner: str, span: Span, row_start: str) -> FoundRows:
    sums: dict[str, RowSum] = {}
    complete = True
    for bucket in table.read(store, owner, span.buckets):
        if not bucket.complete:
            complete = False
        for row, count in bucket.rows.items():
            # The buckets come oldest first, so the bucket that creates a sum is its first.
            if row not in sums:
                sums[row] = RowSum(row_start + row, first_at=bucket.starts_at, last_at=bucket.starts_at)
            sums[row].count += count
            sums[row].last_at = bucket.starts_at
    return FoundRows(list(sums.values()), complete)
