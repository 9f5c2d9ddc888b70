"""Whose count a route's limit is: the account's, an origin's, or that of a value in the request."""

from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from hashlib import blake2b
from uuid import UUID

from comporta.engine.admission import Admission
from comporta.operations import partition_of
from comporta.policy.limits import Limit, Per


def subject_of(limit: Limit, admission: Admission) -> str | None:
    """The start of the counter's name. None if a function says that the limit does not apply."""
    principal, per = admission.principal, limit.per or ()
    if principal is None:
        if per == ("origin",):
            return admission.origin.subject
    elif per == ("account",):
        return principal.subject
    found = [_value(each, admission) for each in per]
    if None in found:
        return None
    digest = digest_of(ascii(found))
    if principal is not None and ("account" in per or "api_key" in per):
        return f"{principal.subject}{digest}:"
    return f"{partition_of(digest)}{principal.caller.environment if principal else 'live'}:{digest}:"


def digest_of(text: str) -> str:
    """Callers choose these values, so a name holds none of their text and has a fixed length."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def _value(per: Per, admission: Admission) -> str | None:
    if not isinstance(per, str):
        found = per(admission.info())
        return None if found is None else str(found)
    if per == "origin":
        return admission.origin.subject
    if per.startswith("header."):
        return (admission.request.single(per[7:].encode()) or b"").strip().decode("latin-1")
    if per.startswith("path."):
        return _as_read(admission.path_parameters.get(per[5:], ""))
    assert admission.principal
    return (admission.principal.caller.api_key_id or "") if per == "api_key" else ""


def _as_read(text: str) -> str:
    """One spelling for all that an application may take for the same number, UUID or name."""
    text = text.strip().casefold()
    with suppress(ArithmeticError):
        if len(text) < 100 and (number := Decimal(text)).is_finite() and abs(number.adjusted()) < 100:
            return str(Fraction(number))
    with suppress(ValueError):
        return UUID(text).hex
    return text
