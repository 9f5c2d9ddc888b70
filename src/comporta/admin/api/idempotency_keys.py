"""The endpoints that show an idempotency key and forget it."""

from typing import Annotated, Literal

from msgspec import Meta

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import AccountEnvironmentQuery
from comporta.admin.operator import Operator
from comporta.documents.idempotency_keys import IdempotencyKeyDocument, idempotency_key_document
from comporta.gate import Gate

endpoints = EndpointGroup()


class IdempotencyKeyQuery(AccountEnvironmentQuery, kw_only=True):
    idempotency_key: str
    user: str | None = None


class ForgetIdempotencyKeyQuery(IdempotencyKeyQuery, kw_only=True):
    state: Annotated[
        Literal["finished", "outcome_unknown"] | None,
        Meta(description="The state in which you saw it. If it has another by now, nothing is forgotten."),
    ] = None


@endpoints.route("GET /api/account/idempotency")
def show_idempotency_key(gate: Gate, query: IdempotencyKeyQuery) -> IdempotencyKeyDocument:
    """Read what became of the request with an idempotency key."""
    idempotency_key = gate.idempotency.show(
        query.name, query.idempotency_key, user=query.user, sandbox=query.is_sandbox
    )
    return idempotency_key_document(idempotency_key)


@endpoints.route("DELETE /api/account/idempotency")
def forget_idempotency_key(
    gate: Gate, operator: Operator, query: ForgetIdempotencyKeyQuery
) -> IdempotencyKeyDocument:
    """Let the next request with an idempotency key run, unless its first request is still running."""
    forgotten = operator.using(gate.idempotency).forget(
        query.name, query.idempotency_key, user=query.user, sandbox=query.is_sandbox, state=query.state
    )
    return idempotency_key_document(forgotten)
