"""Writes a dialect: limit headers and error bodies."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from comporta.dialects.causes import CAUSES
from comporta.dialects.wording import Wording

Header = tuple[bytes, bytes]

DIALECTS = ("ietf", "ietf-pt-br", "x-ratelimit")
# What an application reports to Comporta. No caller gets them.
REPORT_HEADERS = (b"comporta-outcome", b"comporta-cost")
PLACEHOLDER = re.compile(r"\{(\w+)\}")

_UNITS_PT = {"second": "segundo", "minute": "minuto", "hour": "hora", "day": "dia", "month": "mês"}


class Span(NamedTuple):
    """A period as it is spoken: 1 minute, 10 seconds."""

    amount: int
    unit: str

    def spoken(self, language: str = "en") -> str:
        unit = _UNITS_PT[self.unit] if language == "pt" else self.unit
        return unit if self.amount == 1 else f"{self.amount} {unit}s"


class Figures(Protocol):
    """Where one allowance stands."""

    label: bytes
    count: int
    window: int
    reset_after: int


HeaderWriter = Callable[[tuple[int, ...]], list[Header]]
"""Given what remains of each allowance. All else is written beforehand, and serves many requests."""


def _ietf_policy(allowance: Figures) -> bytes:
    unit = getattr(allowance, "unit", None)
    counted = b';qu="%b"' % unit.encode() if unit else b""
    return b'"%b";q=%d%b;w=%d' % (allowance.label, allowance.count, counted, allowance.window)


def ietf_headers(allowances: Sequence[Figures]) -> HeaderWriter:
    policy = b", ".join([_ietf_policy(each) for each in allowances])
    state = b", ".join([b'"%b";r=%%d;t=%d' % (each.label, each.reset_after) for each in allowances])
    return lambda remaining: [(b"ratelimit-policy", policy), (b"ratelimit", state % remaining)]


def ietf_headers_with_draft_12(allowances: Sequence[Figures]) -> HeaderWriter:
    """Draft 12 calls `r` and `t` `a` and `w`. A reader ignores the parameters that it does not know."""
    policy = b", ".join([_ietf_policy(each) for each in allowances])
    state = b", ".join(
        [
            b'"%b";r=%%d;t=%d;a=%%d;w=%d' % (each.label, each.reset_after, each.reset_after)
            for each in allowances
        ]
    )
    return lambda remaining: [
        (b"ratelimit-policy", policy),
        (b"ratelimit", state % tuple([left for left in remaining for _ in range(2)])),
    ]


def x_ratelimit_headers(allowances: Sequence[Figures]) -> HeaderWriter:
    def write(remaining: tuple[int, ...]) -> list[Header]:
        shown = 0
        if allowances[0].label != b"default":  # there is no account, and room for one limit: the tightest
            shown = min(
                range(len(remaining)), key=lambda each: (remaining[each], -allowances[each].reset_after)
            )
        return [
            (b"x-ratelimit-limit", b"%d" % allowances[shown].count),
            (b"x-ratelimit-remaining", b"%d" % remaining[shown]),
            (b"x-ratelimit-reset", b"%d" % allowances[shown].reset_after),
        ]

    return write


class Dialect:
    def __init__(self, name: str, base_url: str = "", draft_12: bool = False) -> None:
        self.name = name
        self.language = "pt" if name == "ietf-pt-br" else "en"
        self.problems = name != "x-ratelimit"
        self.errors_url = base_url.rstrip("/") + ("/erros/" if self.language == "pt" else "/errors/")
        self.content_type = b"application/problem+json" if self.problems else b"application/json"
        ietf = ietf_headers_with_draft_12 if draft_12 else ietf_headers
        self.limit_headers = ietf if self.problems else x_ratelimit_headers
        self.limit_header_names = (
            (b"ratelimit-policy", b"ratelimit")
            if self.problems
            else (b"x-ratelimit-limit", b"x-ratelimit-remaining", b"x-ratelimit-reset")
        )
        self.replaced_headers: tuple[bytes, ...] = (*self.limit_header_names, *REPORT_HEADERS)
        self.error_body = lru_cache(256)(self._error_body)  # a flood is refused in the same words
        self.wordings: dict[str, Wording] = {}
        for cause_name, cause in CAUSES.items():
            wording = cause.pt if self.language == "pt" else cause.en
            self.wordings[cause_name] = (
                wording if self.problems else wording._replace(code=wording.code.upper())
            )

    def codes_of(self, cause: str) -> set[str]:
        """Every code by which a policy may mean this cause, in lower case."""
        return {self.wordings[cause].code.lower(), CAUSES[cause].en.code, CAUSES[cause].pt.code}

    def message(self, cause: str, figures: Mapping[str, Any]) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            figure = figures.get(placeholder[1], placeholder[0])
            return figure.spoken(self.language) if isinstance(figure, Span) else str(figure)

        return PLACEHOLDER.sub(fill, self.wordings[cause].message)

    def _error_body(self, cause: str, figures: tuple[tuple[str, Any], ...]) -> bytes:
        code, title, _ = self.wordings[cause]
        message = self.message(cause, dict(figures))
        document: dict[str, Any] = {"error": {"code": code, "message": message}}
        if self.problems:
            document = {
                "type": self.errors_url + code,
                "title": title,
                "status": CAUSES[cause].status,
                "detail": message,
                "codigo" if self.language == "pt" else "code": code,
            }
        return json.dumps(document, ensure_ascii=False).encode(errors="replace")
