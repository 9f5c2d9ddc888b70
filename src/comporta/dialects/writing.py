"""Writes a dialect: limit headers and error bodies."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from comporta.dialects.causes import CAUSES, PARTLY_SPENT, UNAUTHENTICATED_WITH_IDENTIFY
from comporta.dialects.styles import STYLES
from comporta.dialects.styles.ietf import Ietf
from comporta.dialects.styles.style import Header as Header
from comporta.dialects.styles.style import HeaderWriter
from comporta.dialects.styles.style import ShownLimit as ShownLimit
from comporta.dialects.styles.style import shown_limit as shown_limit

DIGEST_HEADERS = (b"content-md5", b"content-digest", b"repr-digest", b"digest")
# These headers describe a body's exact bytes, so they are dropped when Comporta decodes or filters it.
EXACT_BYTES_HEADERS = (b"content-encoding", b"etag", *DIGEST_HEADERS)

DIALECTS = tuple(STYLES)
# An application sends these headers to report to Comporta, which removes them from the answer.
REPORT_HEADERS = frozenset((b"comporta-outcome", b"comporta-cost"))
PLACEHOLDER = re.compile(r"\{(\w+)\}")  # a place for a figure in a message, such as {limit}

_UNITS_PT = {"second": "segundo", "minute": "minuto", "hour": "hora", "day": "dia", "month": "mês"}


class Span(NamedTuple):
    """A period as it is spoken: 1 minute, 10 seconds."""

    amount: int
    unit: str

    def spoken(self, language: str = "en") -> str:
        """The words that follow "per", such as "minute" or "10 seconds"."""
        unit = _UNITS_PT[self.unit] if language == "pt" else self.unit
        return unit if self.amount == 1 else f"{self.amount} {unit}s"


class Dialect:
    """The style in which one policy states its limits and words its refusals. `name` is one of DIALECTS."""

    def __init__(self, name: str, base_url: str = "", draft_12: bool = False) -> None:
        self.name = name
        self.style = style = STYLES[name](base_url, draft_12)
        self.language = style.language
        self.is_ietf = isinstance(style, Ietf)  # Only there does an error link to its documentation.
        self.errors_url = style.errors_url
        self.content_type = style.content_type

        self.limit_header_names = tuple(header.lower().encode() for header in style.headers)
        # Where an application sends these headers too, Comporta's take their place.
        self.replaced_headers = REPORT_HEADERS.union(self.limit_header_names)
        # These headers are the exception, because they hold lists. If the application's value is a list of
        # named limits too, it is kept, after Comporta's.
        self.list_headers = self.limit_header_names if style.headers_hold_lists else ()
        self.hides_sellers_headers = style.hides_sellers_headers
        # These are the dialect's headers that a browser's scripts are allowed to read.
        on_refusals = (header.encode() for header in style.refusal_header_descriptions)
        self.exposed_headers = (*self.limit_header_names, *on_refusals)

        # The wording of each cause. The policy's `[errors]` table changes entries while it loads.
        self.wordings = {cause: style.wording(cause) for cause in CAUSES}

        self.limit_headers = lru_cache(4096)(self._limit_headers)
        # A flood of requests is refused in the same words, so the bodies are cached too.
        self.error_body = lru_cache(256)(self._error_body)

    def _limit_headers(self, allowances: tuple[ShownLimit | None, ...]) -> HeaderWriter | None:
        """The writer for these limits, or None if no limit is shown. An item of None is a hidden limit."""
        shown = {position: limit for position, limit in enumerate(allowances) if limit}
        return self.style.header_writer(shown)

    def refusal_headers(self, cause: str, retry_after: int | None) -> dict[bytes, bytes]:
        """The headers that only this dialect adds to a refusal."""
        return self.style.refusal_headers(cause, retry_after)

    def codes_of(self, cause: str) -> set[str]:
        """Every code by which a policy may mean this cause, in lower case."""
        spellings = self.wordings[cause], self.style.wording(cause), CAUSES[cause].en, CAUSES[cause].pt
        return {wording.code.lower() for wording in spellings}

    def message(self, cause: str, figures: Mapping[str, Any]) -> str:
        """The cause's message with its figures filled in. A placeholder with no figure stays as it is."""

        def fill(placeholder: re.Match[str]) -> str:
            figure = figures.get(placeholder[1], placeholder[0])
            return figure.spoken(self.language) if isinstance(figure, Span) else str(figure)

        if "message" in figures:  # The application's `identify` has worded this refusal itself.
            return str(figures["message"])
        template = self.wordings[cause].message
        # Two figures call for a message of their own. But if the policy has reworded the cause's message,
        # the policy's words are kept.
        if template == self.style.wording(cause).message:
            if "left" in figures:  # Part of the allowance is left.
                template = PARTLY_SPENT[cause][self.language]
            elif "with_identify" in figures:
                template = UNAUTHENTICATED_WITH_IDENTIFY[self.language]
        return PLACEHOLDER.sub(fill, template)

    def _error_body(self, cause: str, figures: tuple[tuple[str, Any], ...], status: int = 0) -> bytes:
        """The JSON of a refusal. A `status` of 0 means the cause's own status.

        `figures` are (name, value) pairs, because a dict could not be a key of the cache.
        """
        wording = self.wordings[cause]._replace(message=self.message(cause, dict(figures)))
        document = self.style.error(cause, status or CAUSES[cause].status, wording)
        return json.dumps(document, ensure_ascii=False).encode(errors="replace")
