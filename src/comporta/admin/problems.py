"""Turns an error of the admin API into a problem document (RFC 9457)."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from msgspec import Struct, ValidationError, json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from comporta.admin.access import TokenRevoked
from comporta.errors import AccountError, AccountExists, NotFound, StoreUnavailable
from comporta.management.review import BadValue, StateChanged
from comporta.monitoring import prometheus
from comporta.policy import Policy

PROBLEM_MEDIA_TYPE = "application/problem+json"

# The HTTP status for each class of error. The first match wins, so a subclass must come before its base.
_STATUSES = {StateChanged: 409, AccountExists: 409, NotFound: 404, AccountError: 422, StoreUnavailable: 503}
_CODES = {StateChanged: "state_changed", TokenRevoked: "token_revoked"}

# msgspec's words for a date or a time that it cannot read, each with plainer ones.
_TIME_ADVICE = "write a date, a time and a timezone offset, such as 2030-12-31T18:00:00Z."
_ADVICE = {
    "Invalid RFC3339 encoded datetime": _TIME_ADVICE,
    "Expected `datetime` with a timezone component": _TIME_ADVICE,
    "Invalid RFC3339 encoded date": "write a day of the calendar, such as 2030-12-31.",
}

EXPECTED_ERRORS = [HTTPException, *_STATUSES]


class AdminProblem(Struct, omit_defaults=True):
    """The body of every error.

    `field` names the member of the request that is at fault, if there is one.
    `code` is `state_changed` if `if_unchanged` refused the change, and `token_revoked` for a revoked token.
    """

    title: str
    status: int
    detail: str
    field: str | None = None
    code: str | None = None


def bad_input(place: str, error: ValidationError) -> BadValue:
    """Return the error for a "query" or a "body" whose members are not those that its endpoint takes."""
    located = re.fullmatch(r"(?P<problem>.*) - at `\$\.(?P<field>\w+).*`", str(error), re.DOTALL)
    if not located:
        named = re.fullmatch(r"Object (?:missing required|contains unknown) field `(.*)`", str(error))
        return BadValue(f"In the {place}: {error}", named[1] if named else None)
    if advice := _ADVICE.get(located["problem"]):
        return BadValue(f"{located['field']}: {advice}", located["field"])
    return BadValue(f"In the {place}: {error}", located["field"])


def problem_response(error: Exception, policy: Policy) -> Response:
    """Return the answer for one of the `EXPECTED_ERRORS`."""
    if isinstance(error, HTTPException):
        return _response(error, error.status_code, error.detail, error.headers)
    status = next(status for error_class, status in _STATUSES.items() if isinstance(error, error_class))
    detail = str(error)
    if status != HTTPStatus.SERVICE_UNAVAILABLE:
        return _response(error, status, detail)
    # A driver's message may lack a full stop, and the console writes more sentences after it.
    if not detail.endswith((".", "?")):
        detail += "."
    # The store is down. Tell the operator if the policy has workers go on serving requests without it.
    if prometheus.local_routes(policy):
        detail = f"Local limits are in force: workers count requests in their own memory. {detail}"
    return _response(error, status, detail, {"retry-after": "1"})


def _response(
    error: Exception, status: int, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    problem = AdminProblem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    problem.field = error.field if isinstance(error, BadValue) else None
    problem.code = _CODES.get(type(error))
    return Response(json.encode(problem), status, headers, PROBLEM_MEDIA_TYPE)
