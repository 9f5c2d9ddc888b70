"""Whose count a limit is: the account's, a user's, an origin's, or that of a value in the request."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from urllib.parse import parse_qsl
from uuid import UUID

from comporta.engine.context import Context
from comporta.engine.counters import digest_of
from comporta.engine.deciding.plans import RoutePlan
from comporta.engine.identity.principals import Caller, Principal
from comporta.engine.origin.addresses import Origin
from comporta.engine.request import Headers, Refusal
from comporta.operations import partition_of
from comporta.policy.limits import Limit, Per

_could_be_a_number = re.compile(r"[\d_.e+-]{1,99}").fullmatch


@dataclass(frozen=True, slots=True)
class RequestInfo:
    """What a function in a limit's `per` is given."""

    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    path_parameters: Mapping[str, str]
    origin: str
    caller: Caller | None


def own_subject(plan: RoutePlan, principal: Principal | None, origin: Origin) -> str:
    """The start of the names of the caller's own counters."""
    if principal:
        return principal.subject
    return origin.subject + "anonymous:" if plan.entitlements else origin.subject


def subject_of(limit: Limit, context: Context, own: str, fields: Mapping[str, object] = {}) -> str | None:
    """The start of a counter's name. None if the limit does not apply to this request."""
    return subject_with(limit, [value_of(each, context, fields) for each in limit.per or ()], context, own)


def subject_with(limit: Limit, found: list[str | None], context: Context, own: str) -> str | None:
    """`found` has a value for each of the limit's `per`."""
    if None in found:
        return None
    per = limit.per or ()
    if "account" in per or "api_key" in per or "user" in per or limit.owner == "plan.":
        return _within(own, found)
    digest = digest_of(ascii(found))
    environment = context.principal.caller.environment if context.principal else "live"
    return f"{partition_of(digest)}{environment}:{digest}:"


def users_subject(limit: Limit, own: str, user: str) -> str | None:
    """Outside a request. None unless the limit has one count for each user."""
    per = limit.per or ()
    if set(per) - {"account"} != {"user"}:
        return None
    return _within(own, [user if each == "user" else "" for each in per])


def _within(own: str, found: Sequence[str | None]) -> str:
    return f"{own}{digest_of(ascii(found))}:"


def value_of(per: Per, context: Context, fields: Mapping[str, object]) -> str | None:
    request, caller = context.request, context.principal.caller if context.principal else None
    if per == "account":
        return ""
    if not isinstance(per, str):
        query = request.query.decode("latin-1")
        headers = Headers(request.headers)
        address = context.origin.address
        found = per(
            RequestInfo(
                request.method, request.path, query, headers, context.path_parameters, address, caller
            )
        )
        return None if found is None else str(found)
    match per.partition("."):
        case "api_key", _, _:
            return (caller.api_key_id if caller else None) or ""
        case "path", _, name:
            return as_read(context.path_parameters.get(name, ""))
        case "user", _, _:
            return None if caller is None or caller.user is None else str(caller.user)
        case "header", _, name:
            return (request.single(name.encode()) or b"").strip().decode("latin-1")
        case "query", _, name:
            return _as_typed(_parameter(request.query, name))
        case "body", _, name:
            return _as_typed(str(fields.get(name, "")))
    return context.origin.subject


def _parameter(query: bytes, name: str) -> str:
    pairs = parse_qsl(query.decode(errors="replace"), keep_blank_values=True)
    found = {value for each, value in pairs if each.partition("[")[0] == name or each == name}
    if len(found) > 1:  # some frameworks take the first, and some the last
        raise Refusal("repeated_parameter", parameter=name)
    return found.pop() if found else ""


def _as_typed(text: str) -> str:
    """Django, for one, finds a user by the NFKC form of the name."""
    return as_read(unicodedata.normalize("NFKC", text))


def as_read(text: str) -> str:
    """One spelling for all that an application may take for the same number, UUID or name."""
    if text.isdecimal() and len(text) < 100:
        return str(int(text))
    text = text.strip().casefold()
    if _could_be_a_number(text):
        with suppress(ArithmeticError):
            if abs((number := Decimal(text)).adjusted()) < 100:
                return str(Fraction(number))
    if len(text) >= 32:
        with suppress(ValueError):
            return UUID(text).hex
    return text
