"""The endpoints that list the guards on failures, and end the lock that one has put on someone."""

from typing import Annotated

from msgspec import Meta, Struct

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import StrictInput
from comporta.admin.operator import Operator
from comporta.gate import Gate

endpoints = EndpointGroup()


class GuardDocument(Struct):
    """A route's guard on failures. `values` says what you give to end a lock, such as `body.email`."""

    route: str
    values: list[str]


class GuardList(Struct):
    guards: list[GuardDocument]


class EndLockBody(StrictInput):
    # The values may be personal, so they travel in the body. Proxies and servers log URLs.
    route: Annotated[str, Meta(examples=["POST /login"])]
    values: Annotated[list[str], Meta(description="In the order in which `GET /api/guards` names them.")]


class EndedLock(Struct):
    """`unlocked` is false if there was no lock and no failed attempt to clear."""

    unlocked: bool


@endpoints.route("GET /api/guards")
def list_guards(gate: Gate) -> GuardList:
    """List the routes that have a guard on failures, with the values that each guard counts by."""
    routes = gate.locks.guarded_routes()
    return GuardList([GuardDocument(each.route, list(names)) for each in routes for names in each.values])


@endpoints.route("POST /api/locks/end")
def end_lock(gate: Gate, operator: Operator, body: EndLockBody) -> EndedLock:
    """End someone's lock on a route, and clear their failed attempts."""
    return EndedLock(operator.using(gate.locks).end(body.route, body.values))
