"""Writes phrases, numbers, sizes and limits in the language of the policy's dialect.

The phrases are in `en.toml` and `pt.toml`, except for the advice about refusals, which comes from `CAUSES` in
`dialects/causes.py`. A phrase may hold three kinds of markup:

- `text` in backticks is shown as code.
- {name} is replaced by the figure of that name.
- [cause] becomes a link to the entry of that cause's error code.

A phrase may have a version for one kind of `Setup`. For example, `quotas.about_only_deciding` takes the place
of `quotas.about` under `comporta serve --decide`.
"""

import re
import tomllib
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from comporta.describe.page.document import Bullets, Code, ErrorLink, Heading, PageTable, Paragraph, Text
from comporta.describe.setup import PLAIN_SETUP, Setup
from comporta.dialects.causes import CAUSES
from comporta.policy import Policy, values
from comporta.policy.limits import EVERY_STATUS, Limit

# A figure is any value that can fill a blank in a phrase or a cell in a table.
Figure = str | float | Code | ErrorLink | Text

_PIECES = re.compile(r"`([^`]+)`|\{(\w+)\}|\[(\w+)\]|([^`{\[]+)")
_BYTES_IN = {
    "TB": 10**12,
    "TiB": 2**40,
    "GB": 10**9,
    "GiB": 2**30,
    "MB": 10**6,
    "MiB": 2**20,
    "kB": 10**3,
    "KiB": 2**10,
}


class EnvironmentRow(NamedTuple):
    """A row of a table that compares a live figure with the sandbox's."""

    labels: Sequence[Figure]
    live: Figure
    sandbox: Figure


@cache
def phrases_in(language: str) -> dict[str, Any]:
    """A language's phrases, by section and then by name."""
    phrases = tomllib.loads(files(__package__).joinpath(f"{language}.toml").read_text("utf-8"))
    phrases["advice"] = {cause.en.code: getattr(cause.advice, language) for cause in CAUSES.values()}
    phrases["causes"] = {name: getattr(cause.tip, language) for name, cause in CAUSES.items() if cause.tip}
    return phrases


class Translator:
    """Builds the page's text and blocks from the names of phrases, such as "limits.account"."""

    def __init__(self, policy: Policy, setup: Setup = PLAIN_SETUP) -> None:
        self._dialect = policy.dialect
        self._has_sandbox = policy.sandbox is not None
        self.phrases = phrases_in(policy.dialect.language)
        self._endings = [f"_{kind}" for kind, applies in setup._asdict().items() if applies]
        # Any phrase may use the figure {credentials} without being given it.
        credentials = "api_key_or_token" if policy.jwt else "api_key"
        self._credentials = self.phrases["units"]["own_credentials" if setup.with_identify else credentials]

    def _words_of(self, phrase: str) -> str:
        """The phrase's version for this setup, or else the phrase itself."""
        version = next((phrase + ending for ending in self._endings if self.has(phrase + ending)), phrase)
        section, name = version.split(".")
        words: str = self.phrases[section][name]
        return words

    def __call__(self, phrase: str, /, **figures: Figure) -> Text:
        """Fill in a phrase. Only the phrase is read for markup, so a figure may hold any characters."""
        text: list[str | Code | ErrorLink] = []
        # Each piece sets one of the four: `code`, {figure_name}, [cause], or plain words.
        for code, figure_name, cause, words in _PIECES.findall(self._words_of(phrase)):
            if figure_name == "credentials":
                text.append(self._credentials)
            elif figure_name:
                text += self._as_text(figures[figure_name])
            elif cause:
                text.append(ErrorLink(self._dialect.wordings[cause].code))
            elif code:
                text.append(Code(code))
            else:
                text.append(words)
        return text

    def has(self, phrase: str) -> bool:
        section, name = phrase.split(".")
        return name in self.phrases[section]

    def _as_text(self, figure: Figure) -> Text:
        if isinstance(figure, int | float):
            # Portuguese swaps the separators, so that 1,234.5 is written 1.234,5.
            return [f"{figure:,}".translate(str.maketrans(",.", self.phrases["separators"]))]
        if isinstance(figure, str | Code | ErrorLink):
            return [figure]
        return figure

    def decimal(self, digits: str) -> str:
        """Write an exact decimal, such as "1234.0000001", with the language's separators."""
        return f"{Decimal(digits):,f}".translate(str.maketrans(",.", self.phrases["separators"]))

    def heading(self, section: str) -> Heading:
        return Heading(self.phrases[section]["heading"], anchor=section)

    def paragraph(self, *phrases: str, **figures: Figure) -> Paragraph:
        return Paragraph(self.joined([self(phrase, **figures) for phrase in phrases], " "))

    def bullets(self, section: str, names: Iterable[str], **figures: Figure) -> Bullets:
        return Bullets([self(f"{section}.{name}", **figures) for name in names])

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[Figure]]) -> PageTable:
        """Build a table. The title of a column such as "plan" is the phrase "columns.plan"."""
        cells = [[self._as_text(cell) for cell in row] for row in rows]
        return PageTable([self(f"columns.{column}") for column in columns], cells)

    def table_by_environment(self, label_columns: Sequence[str], rows: Iterable[EnvironmentRow]) -> PageTable:
        """Build a table with a live column, and a sandbox column too if the policy has a sandbox."""
        if self._has_sandbox:
            cells = [[*row.labels, row.live, row.sandbox] for row in rows]
            return self.table([*label_columns, "live", "sandbox"], cells)
        return self.table([*label_columns, "limit"], [[*row.labels, row.live] for row in rows])

    def joined(self, figures: Iterable[Figure], separator: str = ", ") -> Text:
        text: list[str | Code | ErrorLink] = []
        for position, figure in enumerate(figures):
            if position > 0:
                text.append(separator)
            text += self._as_text(figure)
        return text

    def size(self, size: int) -> Text:
        """Write a size in the largest unit that states it exactly, as in "1.5 MB (1,500,000 bytes)".

        A decimal unit such as MB may take one decimal place. A binary unit such as MiB must come out whole.
        """
        for unit, length in _BYTES_IN.items():
            if size < length:
                continue
            if size % length == 0:
                return self("units.size", amount=size // length, unit=unit, bytes=size)
            is_decimal_unit = not unit.endswith("iB")
            if is_decimal_unit and size * 10 % length == 0:
                return self("units.size", amount=size / length, unit=unit, bytes=size)
        return self("units.bytes", bytes=size)

    def duration(self, seconds: int) -> str:
        span = values.span_of(seconds)
        spoken = span.spoken(self._dialect.language)
        # `spoken` gives "hour" for one hour, to suit "per hour". A duration needs the number: "1 hour".
        return f"1 {spoken}" if span.amount == 1 else spoken

    def limit(self, limit: Limit) -> Text:
        """State a limit or a quota, as in "100 per minute, over a sliding window"."""
        if limit.is_concurrency:
            return self("units.at_a_time", count=limit.count)
        if limit.count == values.UNLIMITED:
            return self("units.unlimited")
        if limit.capacity == 0:
            return self("units.none")
        # Each phrase below wraps the plain rate in what is special about the limit.
        rate = self._rate(limit)
        if limit.is_smoothed:
            # An algorithm such as "sliding" has its own phrase. One that has none is only named.
            if self.has(f"algorithms.{limit.algorithm}"):
                return self(f"algorithms.{limit.algorithm}", rate=rate, burst=limit.capacity)
            return self("units.by_algorithm", rate=rate, algorithm=limit.algorithm)
        if limit.overage:
            phrase = "units.any_overage" if limit.overage == values.UNLIMITED else "units.overage"
            return self(phrase, rate=rate, overage=limit.overage)
        # A limit may count only some statuses, such as failed logins, and may also lock once it is spent.
        if limit.statuses and limit.statuses != EVERY_STATUS:
            rate = self("units.guard", rate=rate, statuses=self.joined(sorted(limit.statuses)))
        if limit.clear_on:
            rate = self("units.clears", rate=rate, statuses=self.joined(sorted(limit.clear_on)))
        if limit.lock_for:
            return self("units.locks", rate=rate, time=self.duration(limit.lock_for))
        return rate

    def _rate(self, limit: Limit) -> Text:
        """State a rate, as in "100 per minute" or "500 tokens every 10 seconds"."""
        count: Figure = self.joined([limit.count, limit.unit], " ") if limit.unit else limit.count
        span = limit.rate.span
        phrase = "units.per" if span.amount == 1 else "units.every"
        return self(phrase, count=count, span=span.spoken(self._dialect.language))

    def counted_per(self, limit: Limit, policy: Policy) -> Text:
        """Name what a limit keeps a count for, as in "account + `id` in the path"."""
        subjects = []
        for per in limit.per or ():
            if isinstance(per, str):
                kind, _, name = per.partition(".")
                subjects.append(self(f"per.{kind}", name=Code(name)))
            else:
                subjects.append(self("per.function"))
        counted = self.joined(subjects, " + ") if subjects else self("per.everyone")
        # A route's own limit may have the name of a shared limit. `Limit.owner` tells the two apart.
        is_shared = limit.name in policy.limits and policy.limits[limit.name].owner == limit.owner
        return self("per.shared", counted=counted) if is_shared else counted
