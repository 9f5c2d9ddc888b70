"""The shape of a cause of refusal: its status, and its code and wording in each language."""

from typing import NamedTuple


class Wording(NamedTuple):
    code: str
    title: str
    message: str  # a `str.format` template, filled with the refusal's figures


class Cause(NamedTuple):
    status: int
    en: Wording
    pt: Wording


_RATE = "rate_limit_exceeded", "Rate limit exceeded"
_RATE_PT = "limite_excedido", "Limite excedido"
_INVALID = "invalid_request", "Invalid request"
_INVALID_PT = "requisicao_invalida", "Requisição inválida"


def rate(message: str, message_pt: str) -> Cause:
    return Cause(429, Wording(*_RATE, message), Wording(*_RATE_PT, message_pt))


def invalid(message: str, message_pt: str) -> Cause:
    return Cause(400, Wording(*_INVALID, message), Wording(*_INVALID_PT, message_pt))


def cause(status: int, en: str, pt: str) -> Cause:
    """Each language is written as `code | title | message`."""
    return Cause(status, Wording(*en.split(" | ")), Wording(*pt.split(" | ")))
