"""The endpoints that list, add and void an account's credits."""

from msgspec import Struct

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import AccountQuery, StrictInput, ZonedInstant, timestamp_of
from comporta.admin.operator import Operator
from comporta.documents.credits import CreditDocument, credit_document
from comporta.gate import Gate

endpoints = EndpointGroup()


class NewCreditBody(StrictInput):
    """Pass your invoice number as `id`. If you send the same `id` twice, the credit is added only once."""

    quota: str
    amount: int
    expires_at: ZonedInstant | None = None
    id: str | None = None
    reason: str | None = None


class VoidCreditBody(StrictInput):
    """The account loses what is left of the credit. What the credit has already paid for stays paid."""

    id: str
    reason: str | None = None


class AddedCredit(Struct):
    """`new` is false if a credit with this id had been added before."""

    credit: CreditDocument
    new: bool


class CreditList(Struct):
    credits: list[CreditDocument]


@endpoints.route("GET /api/account/credits")
def list_credits(gate: Gate, query: AccountQuery) -> CreditList:
    """List an account's credits: the active ones in the order that they are spent, and then the rest."""
    return CreditList([credit_document(credit) for credit in gate.credits.list(query.name)])


@endpoints.route("POST /api/account/credits")
def add_credits(gate: Gate, operator: Operator, query: AccountQuery, body: NewCreditBody) -> AddedCredit:
    """Let an account spend more of a quota."""
    credit, is_new = operator.using(gate.credits).add(
        query.name,
        body.quota,
        body.amount,
        expires_at=timestamp_of(body.expires_at),
        id=body.id,
        reason=body.reason,
    )
    return AddedCredit(credit=credit_document(credit), new=is_new)


@endpoints.route("POST /api/account/credits/void")
def void_credit(gate: Gate, operator: Operator, query: AccountQuery, body: VoidCreditBody) -> CreditDocument:
    """End what is left of a credit."""
    credit = operator.using(gate.credits).void(query.name, body.id, reason=body.reason)
    return credit_document(credit)
