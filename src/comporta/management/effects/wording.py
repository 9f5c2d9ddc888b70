"""Words that the previews of several changes share."""

from collections.abc import Iterable
from datetime import date

from comporta.management.review import instant_text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def day_text(day: date) -> str:
    return f"{day.day} {day:%b %Y}"


def quoted(names: Iterable[str]) -> str:
    return " and ".join(f"“{name}”" for name in names)


def until(ends_at: float | None) -> str:
    return "with no end" if ends_at is None else f"until {instant_text(ends_at)}"
