"""What every dialect must be able to write, and the figures that it writes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Protocol

from comporta.dialects.causes import CAUSES
from comporta.dialects.wording import Wording

Header = tuple[bytes, bytes]


@dataclass(frozen=True, slots=True, eq=False)
class ShownLimit:
    """A limit as the headers state it."""

    name: str
    count: int
    window: int  # seconds
    unit: str | None  # None means requests


# Use this to make a ShownLimit. It returns one object for equal values, so caches can compare by identity.
shown_limit = lru_cache(maxsize=8192)(ShownLimit)


class Figures(Protocol):
    """Where a caller stands with one limit."""

    @property
    def remaining(self) -> int: ...

    @property
    def resets_at(self) -> int: ...


HeaderWriter = Callable[[Sequence[Figures], int], list[Header]]
"""Writes the limit headers of one response, given each limit's figures and the current time in seconds.

A writer is built for one list of limits and serves many requests. All text that does not depend on the
figures is prepared when it is built.
"""


class LimitHeader(NamedTuple):
    """One limit header, as an OpenAPI document describes it."""

    kind: str  # "string" or "integer"
    description: str


class Style(ABC):
    """How one dialect spells its limit headers and its errors."""

    family: ClassVar[str]  # The callers' page explains the headers with the phrase `headers.<family>`.
    language: ClassVar[str] = "en"
    content_type: ClassVar[bytes] = b"application/json"
    code_path: ClassVar[tuple[str, ...]]  # the members that lead to the code in an error's body
    headers: ClassVar[Mapping[str, LimitHeader]]  # by name, with the capitals that documents show
    headers_hold_lists: ClassVar[bool] = False  # An application's own limits can then follow Comporta's.
    hides_sellers_headers: ClassVar[bool] = False  # `SELLERS_HEADERS` are then hidden on every route.
    # The headers that only this dialect adds to a refusal, each with its description.
    refusal_header_descriptions: ClassVar[Mapping[str, str]] = {}
    request_id_header: ClassVar[bytes | None] = None  # A refusal repeats its X-Request-Id in this header.

    def __init__(self, base_url: str, draft_12: bool) -> None:
        self.errors_url = base_url.rstrip("/") + ("/erros/" if self.language == "pt" else "/errors/")
        self.draft_12 = draft_12

    def wording(self, cause: str) -> Wording:
        """The cause's code, title and message, before the policy rewords them."""
        return CAUSES[cause].pt if self.language == "pt" else CAUSES[cause].en

    @abstractmethod
    def header_writer(self, shown: dict[int, ShownLimit]) -> HeaderWriter | None:
        """The writer for these limits, or None if the headers can show none of them.

        The writer is called with a list of figures. `shown` maps an index in that list to the limit there.
        """

    @abstractmethod
    def error(self, cause: str, status: int, wording: Wording) -> dict[str, Any]:
        """The JSON of a refusal. The figures are already in the wording's message."""

    def refusal_headers(self, cause: str, retry_after: int | None) -> dict[bytes, bytes]:
        return {}


def limit_chooser(shown: dict[int, ShownLimit]) -> Callable[[Sequence[Figures]], int]:
    """A function that gives the index of the limit to show, for headers that have room for only one.

    It picks the account's limit, or the API key's cap on it if that has less remaining. With neither, it
    picks the limit with the least remaining. In a tie, it picks the limit that resets last.
    """
    main = [position for position, limit in shown.items() if limit.name in ("default", "cap:default")]
    if len(main) == 1:
        (position,) = main
        return lambda _figures: position
    among = main or shown
    return lambda figures: min(among, key=lambda each: (figures[each].remaining, -figures[each].resets_at))
