"""Says what creating, changing, rotating or ending an API key will do."""

from collections.abc import Iterator

from comporta.accounts.model import ApiKey
from comporta.management.effects.wording import counted, until
from comporta.management.review import Caution, instant_text


def title_of(api_key: ApiKey) -> str:
    name = f" (“{api_key.name}”)" if api_key.name else ""
    return f"The API key {api_key.id}{name} of “{api_key.account}”"


def of_creating(new: ApiKey, known_scopes: list[str]) -> Iterator[str]:
    environment = "sandbox" if new.sandbox else "live"
    yield f"“{new.account}” will get a {environment} API key that works {until(new.expires_at)}."
    scopes = f"the scopes {' '.join(new.scopes)}" if new.scopes else "no scopes"
    yield f"It will have {scopes}, and {_caps(new)}."
    # A scope that no route asks for is probably misspelt.
    if unused := [scope for scope in new.scopes if scope not in known_scopes]:
        known = ", ".join(known_scopes) or "none"
        yield Caution(f"No route asks for {' or '.join(unused)}. The policy's scopes are: {known}.")


def of_setting(old: ApiKey, new: ApiKey, sharing: list[ApiKey], now: float) -> Iterator[str]:
    """`sharing` has the other active API keys of the same rotation, which get the change too."""
    yield f"{title_of(new)} will have {_caps(new)}."
    for other in sharing:
        yield f"So will {other.id}, because the API keys of a rotation share their name and caps."
    if old.expires_at != new.expires_at:
        yield from of_expiring(old, new, now)


def _caps(api_key: ApiKey) -> str:
    caps = [f"{api_key.limit} on requests"] if api_key.limit else []
    caps += [f"{rate} on {quota}" for quota, rate in api_key.quotas.items()]
    return "a cap of " + " and of ".join(caps) if caps else "no caps"


def of_expiring(old: ApiKey, new: ApiKey, now: float) -> Iterator[str]:
    outcome = f"work {until(new.expires_at)}" if new.state(now) == "active" else "stop working at once"
    yield f"{title_of(new)} will {outcome}."
    if old.replaced_by and new.state(now) == "active":
        yield Caution(f"It was replaced by {old.replaced_by}, and both will work.")


def of_revoking(api_key: ApiKey, all_of_account: list[ApiKey], now: float) -> Iterator[str]:
    yield f"{title_of(api_key)} will stop working at once. This cannot be undone."
    if api_key.last_used_at:
        yield f"It was last seen in use {instant_text(api_key.last_used_at)}."
    others = [each for each in all_of_account if each.id != api_key.id and each.sandbox == api_key.sandbox]
    active = sum(each.state(now) == "active" for each in others)
    noun = "active sandbox API key" if api_key.sandbox else "active live API key"
    yield f"The account will be left with {counted(active, noun)}."


def of_rotating(old: ApiKey, ending: ApiKey, new: ApiKey, overlap: float, now: float) -> Iterator[str]:
    """`ending` is the old API key as it will be. `overlap` is what the operator asked for, in seconds."""
    outcome = f"work {until(ending.expires_at)}" if ending.state(now) == "active" else "stop working at once"
    yield f"{title_of(old)} will {outcome}."
    yield f"Its replacement will have the same rights and caps, and work {until(new.expires_at)}."
    if old.replaced_by:
        yield Caution(f"It was already replaced by {old.replaced_by}, which this rotation leaves as it is.")
    if ending.expires_at != now + overlap:
        ends_at = instant_text(ending.expires_at)
        yield Caution(f"The overlap is shorter than you chose, because this API key already ends {ends_at}.")
