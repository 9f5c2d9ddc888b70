"""The endpoints for credits and statements."""

from dataclasses import astuple
from datetime import date, datetime
from itertools import islice
from typing import Annotated

from msgspec import Meta, Struct, field

from comporta import billing
from comporta.accounts import credits
from comporta.admin import documents as docs
from comporta.admin.endpoints import Endpoints
from comporta.admin.managing import seconds_of
from comporta.gate import Gate

endpoint = Endpoints()


class NewCredit(docs.Given):
    """With an `id`, such as an invoice's number, it is added once however often it is sent."""

    quota: str
    amount: int
    expires_at: docs.Instant | None = None
    id: str | None = None


class Credit(Struct):
    id: str
    quota: str
    amount: int
    left: int
    added_at: datetime | None
    expires_at: datetime | None


class AddedCredit(Struct):
    """`new` is false if the id had been added before."""

    credit: Credit
    new: bool


class Credits(Struct):
    credits: list[Credit]


class StatementQuery(docs.Paging):
    """`limit` counts accounts."""

    account: str | None = None
    previous: Annotated[bool, Meta(description="The month before.")] = False
    on: Annotated[date, Meta(description="The month that holds this day; default today.")] | None = None


class StatementRow(Struct):
    """Both days are included. The last three add up to `used`."""

    account: str
    quota: str
    first_day: date = field(name="from")
    last_day: date = field(name="to")
    used: int
    included: int
    credits: int
    overage: int


class Statement(Struct):
    rows: list[StatementRow]
    next: str | None


@endpoint("GET /api/account/credits")
def list_credits(gate: Gate, query: docs.Named) -> Credits:
    """List an account's credits, in the order that they are spent."""
    return Credits([_credit(each) for each in gate.credits.list(query.name)])


@endpoint("POST /api/account/credits")
def add_credits(gate: Gate, bearer: docs.Bearer, query: docs.Named, body: NewCredit) -> AddedCredit:
    """Let an account spend more of a quota."""
    credit, new = gate.credits.acting_as("admin", bearer.name).add(
        query.name, body.quota, body.amount, expires_at=seconds_of(body.expires_at), id=body.id
    )
    return AddedCredit(_credit(credit), new)


@endpoint("GET /api/statement")
def read_statement(gate: Gate, query: StatementQuery) -> Statement:
    """Read what each account used in one of its months, and what paid for it."""
    found = list(islice(billing.billed_accounts(gate.store, query.account, query.after), query.limit + 1))
    page = found[: query.limit]
    rows = billing.statement(gate.store, gate.policy, page, query.previous, query.on)
    return Statement(
        [StatementRow(*astuple(row)) for row in rows], page[-1].name if len(found) > query.limit else None
    )


def _credit(credit: credits.Credit) -> Credit:
    times = docs.instant_of(credit.added_at), docs.instant_of(credit.expires_at)
    return Credit(credit.id, credit.quota, credit.amount, credit.left, *times)
