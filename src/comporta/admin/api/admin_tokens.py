"""The endpoints that list, create and revoke named admin tokens."""

from typing import Literal

from msgspec import Struct

from comporta.admin.access import Bearer
from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import StrictInput
from comporta.admin.operator import Operator
from comporta.documents.admin_tokens import (
    AdminTokenDocument,
    AdminTokenWithSecret,
    admin_token_document,
    admin_token_documents,
    admin_token_with_secret,
)
from comporta.gate import Gate

endpoints = EndpointGroup()


class NewAdminTokenBody(StrictInput):
    name: str
    role: Literal["metrics", "viewer", "operator"]


class RevokeAdminTokenBody(StrictInput):
    name: str


class AdminTokenList(Struct):
    tokens: list[AdminTokenDocument]


@endpoints.route("GET /api/me")
def read_bearer(gate: Gate, bearer: Bearer) -> Bearer:
    """Read the name and the role of the token that was sent."""
    return bearer


@endpoints.route("GET /api/tokens", role="operator")
def list_tokens(gate: Gate) -> AdminTokenList:
    """List the named admin tokens, oldest first."""
    return AdminTokenList(admin_token_documents(gate.tokens.find()))


@endpoints.route("POST /api/tokens", status=201)
def create_token(gate: Gate, operator: Operator, body: NewAdminTokenBody) -> AdminTokenWithSecret:
    """Create a named admin token."""
    secret, token = operator.using(gate.tokens).create(body.name, body.role)
    return admin_token_with_secret(token, secret)


@endpoints.route("POST /api/tokens/revoke")
def revoke_token(gate: Gate, operator: Operator, body: RevokeAdminTokenBody) -> AdminTokenDocument:
    """End a named admin token now."""
    return admin_token_document(operator.using(gate.tokens).revoke(body.name))
