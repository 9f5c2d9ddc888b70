"""What OpenAI's and Anthropic's dialects share: which limits they show, and when their clients may retry."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from comporta.dialects.styles.style import (
    Figures,
    Header,
    HeaderWriter,
    LimitHeader,
    ShownLimit,
    Style,
    limit_chooser,
)

# The causes that mean that the account has used all that it has paid for, or an API key all that it may.
_OF_ACCOUNT = ("daily_quota", "monthly_quota", "balance_empty", "balance_too_low")
OUT_OF_QUOTA = frozenset((*_OF_ACCOUNT, "api_key_daily_cap", "api_key_monthly_cap"))
# The vendors' clients retry every 429 and 5xx unless they are told not to. A retry cannot help with these.
_NEVER_RETRIED = OUT_OF_QUOTA | {"rejection_quota", "outcome_unknown"}
# Every version of those clients obeys a Retry-After of up to this many seconds. Given a longer one, some
# versions retry within a second, and others sleep through all of it, even for hours.
_LONGEST_OBEYED_WAIT = 60

# The vendors have headers for these two things. Each is given with its unit in a policy.
_UNITS = {"requests": None, "tokens": "tokens"}


def described_headers(template: str, reset: str) -> dict[str, LimitHeader]:
    """The six headers whose names follow `template`. `reset` describes the two that give a time."""
    headers = {}
    for counted in _UNITS:
        figures = {
            "limit": LimitHeader("integer", f"The {counted} allowed in one window."),
            "remaining": LimitHeader("integer", f"The {counted} left in this window."),
            "reset": LimitHeader("string", reset.format(counted=counted)),
        }
        for figure, header in figures.items():
            headers[template.format(counted=counted, figure=figure)] = header
    return headers


class ModelVendor(Style):
    header_template: ClassVar[str]  # a header's name, with places for {counted} and {figure}

    hides_sellers_headers = True  # Any route of such an API may relay a real vendor's answer.
    refusal_header_descriptions: ClassVar[Mapping[str, str]] = {
        "x-should-retry": "`false` if a retry within a minute cannot help."
    }

    @abstractmethod
    def reset(self, resets_at: int, now: int) -> bytes:
        """The value of a header that says when a limit resets."""

    def header_writer(self, shown: dict[int, ShownLimit]) -> HeaderWriter | None:
        groups = []
        for counted, unit in _UNITS.items():
            if in_unit := {position: limit for position, limit in shown.items() if limit.unit == unit}:
                names = [
                    self.header_template.format(counted=counted, figure=figure).encode()
                    for figure in ("limit", "remaining", "reset")
                ]
                groups.append((limit_chooser(in_unit), names))
        if not groups:
            return None

        def write(figures: Sequence[Figures], second: int) -> list[Header]:
            headers: list[Header] = []
            for choose, (limit_name, remaining_name, reset_name) in groups:
                position = choose(figures)
                resets_at = max(figures[position].resets_at, second + 1)
                headers += (
                    (limit_name, b"%d" % shown[position].count),
                    (remaining_name, b"%d" % figures[position].remaining),
                    (reset_name, self.reset(resets_at, second)),
                )
            return headers

        return write

    def refusal_headers(self, cause: str, retry_after: int | None) -> dict[bytes, bytes]:
        if cause in _NEVER_RETRIED or (retry_after or 0) > _LONGEST_OBEYED_WAIT:
            return {b"x-should-retry": b"false"}
        return {}
