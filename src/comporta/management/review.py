"""Lets an operator see what a change will do, and refuses a change whose target has moved since it was seen.

A change reads its target, works out the result, and writes on the condition that the target is still as it
was read. If that condition fails, the change starts again. Both features are steps of that same loop:

- After the read, the change compares the target's *state* with what the operator saw.
- Just before the write, a *preview* stops the change and describes the result.

A state holds only what a change depends on, under the names that the admin API gives those members. It never
holds a count of use, so serving a request does not move it.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, json

from comporta.errors import AccountError

State = dict[str, Any]

# What a message calls the members whose own names would read badly.
_LABELS = {
    "created_at": "time of creation",
    "ends_at": "end",
    "expires_at": "expiry",
    "number_of_api_keys": "number of API keys",
    "replaced_by": "replacement",
    "suspended": "suspension",
    "timezone": "time zone",
}


class Preview(Struct):
    """What a change would do. Nothing has been changed.

    `effects` says what will be true afterwards, and `warnings` says what you may not expect.
    Pass `state` as `if_unchanged` when you make the change. It is then refused if that state has moved.
    """

    effects: list[str]
    warnings: list[str]
    state: State


class Caution(str):
    """A sentence that a preview lists among its warnings."""


class Previewed(Exception):
    """Stops a change just before it would write, and carries its preview."""

    def __init__(self, sentences: Iterable[str], state: State) -> None:
        self.preview = Preview(effects=[], warnings=[], state=state)
        for sentence in sentences:
            kind = self.preview.warnings if isinstance(sentence, Caution) else self.preview.effects
            kind.append(str(sentence))


class StateChanged(AccountError):
    """The target of a change is no longer as you saw it, so nothing was changed."""


class BadValue(AccountError):
    """One value of a change is not valid. `field` names it as the admin API does, such as `quotas.tokens`."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def require_unchanged(target: str, seen: Mapping[str, Any], present: State) -> None:
    """Raises StateChanged if a member of `seen` differs. `target` is such as "The account “acme”"."""
    if unknown := [member for member in seen if member not in present]:
        choices = ", ".join(present) or "none"
        raise AccountError(f"if_unchanged: this change cannot check {unknown[0]!r}. It can check: {choices}.")
    moved = [member for member, value in seen.items() if _spelt(value) != _spelt(present[member])]
    if moved:
        news = " ".join(_news_of(member, present[member]) for member in moved)
        raise StateChanged(f"{target} has changed since you saw it, so nothing was done. {news}")


def instant_text(at: float | None) -> str | None:
    """An instant as the admin API spells it. The console shows such text in the browser's time zone."""
    return None if at is None else f"{datetime.fromtimestamp(int(at), UTC):%Y-%m-%dT%H:%M:%SZ}"


def _spelt(value: Any) -> bytes:
    # The commands end an instant with `+00:00`, and the admin API ends it with `Z`.
    return json.encode(value, order="sorted").replace(b'+00:00"', b'Z"')


def _news_of(member: str, value: Any) -> str:
    group, _, name = member.partition(".")  # An example of a member with a dot is `quotas.tokens`.
    label = _LABELS.get(member, member.replace("_", " "))
    if name:
        label = f"own rate for the {group.removesuffix('s')} {name}"
    if isinstance(value, list):
        return f"Its {label} has changed."
    if isinstance(value, bool):
        return f"Its {label} is now {'on' if value else 'off'}."
    return f"Its {label} is now {'unset' if value is None else value}."
