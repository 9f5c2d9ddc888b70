"""Works out what an operator has typed or pasted: an account, an address, a request id or a subject."""

import re
from contextlib import suppress

from comporta.engine.origin.addresses import Origin, addresses_of
from comporta.errors import NotFound
from comporta.management.lookup import accounts_meant, quoted_names, read_account
from comporta.monitoring.refusal_history import SEPARATOR
from comporta.monitoring.refusal_search import Target, has_rows, most_refused_accounts
from comporta.monitoring.refusal_spans import last_hour, last_week
from comporta.policy import Policy
from comporta.stores import Store

# It finds the id in a header, as in `< X-Request-Id: 5f0c`, and in the log, as in `"request_id": "5f0c",`.
_LABELLED_ID = re.compile(r"""request[-_ ]?id["']?\s*[:=]\s*["']?([^\s"',;}]+)""", re.IGNORECASE)
# These surround an id that was copied from a message or from JSON. No request id holds one.
_QUOTES = "\"'`“”,"

_WHERE_ELSE = (
    "Comporta keeps the ids of refused requests for up to seven days. In a burst it keeps only the first ids,"
    " but still counts every refusal. So look up the caller's account or address."
)


def target_named(store: Store, policy: Policy, asked: str) -> Target:
    """Exact matches come first, and a search among the names of accounts comes last.

    Raises NotFound if nothing matches, or if several accounts do. Its message says what to try next.
    """
    if not asked:
        return Target("all")
    with suppress(NotFound):
        return Target("account", read_account(store, asked).account.name)

    # Encoding and decoding replaces characters that are not valid UTF-8, which a row's name cannot hold.
    name = asked.strip().encode(errors="replace").decode()
    origin = _origin_named(name, policy)
    if origin:
        return Target("origin", addresses_of(origin.subject), origin.subject)

    # These are known only by their refusals. An account has no record once it is deleted, and one that only
    # `identify` names may never have had one.
    guesses = [Target("request", request_id) for request_id in _request_ids_in(name)]
    guesses += [Target("account", name), Target("subject", asked)]
    hour = last_hour(store.now())
    week = last_week(store.now())
    for guess in guesses:
        if has_rows(store, guess, hour) or has_rows(store, guess, week):
            return guess

    accounts = accounts_meant(store, name, other_names=most_refused_accounts(store, week))
    if len(accounts) == 1:
        return Target("account", accounts[0])
    if accounts:
        raise NotFound(f"Several accounts match {name!r}: {quoted_names(accounts)}. Look up one of them.")
    raise NotFound(f"{name!r} is not an account or an address, nor a request id that was kept. {_WHERE_ELSE}")


def _request_ids_in(text: str) -> list[str]:
    """The request ids that this text may stand for. A caller's own id may itself look like a label."""
    labelled = _LABELLED_ID.search(text)
    readings = [text.strip(_QUOTES), labelled[1]] if labelled else [text.strip(_QUOTES)]
    # No request id holds the separator of a row's fields. Text with one could match part of a row.
    return [each for each in readings if SEPARATOR not in each]


def _origin_named(name: str, policy: Policy) -> Origin | None:
    """The origin that an operator means by this text, or None if the text names no single origin.

    The text may be an address, or "unknown" for the callers that had none. It may end in a prefix length in
    two cases: "192.0.2.7/32" is how `blocks` and firewalls write one address, and "2001:db8::/64" is how the
    console writes an IPv6 origin.
    """
    address, slash, prefix_length = name.partition("/")
    origin = Origin(address, policy.origin)
    if not origin.known and name != "unknown":
        return None
    is_one_address = not slash or prefix_length == ("128" if ":" in address else "32")
    is_the_origins_network = addresses_of(origin.subject).endswith(f"/{prefix_length}")
    return origin if is_one_address or is_the_origins_network else None
