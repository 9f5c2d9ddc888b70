"""Counting the months of a period."""

import calendar
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date

from comporta.bodies.errors import BodyRefused
from comporta.bodies.fields import path_of
from comporta.bodies.json_outline import Path
from comporta.bodies.rules import PeriodRule

# The day counts as written, in any zone. An unescaped + in a query arrives as a space.
_ZONE = r"(?:[Zz]| UTC| ?[-+ ]\d\d(?::?\d\d)?)?(?:\[[\w/+:-]{1,40}\])?"  # RFC 9557 adds its name
_TIME = rf"(?:[Tt ](?:[01]\d|2[0-3]):[0-5]\d(?::[0-6]\d(?:[.,]\d{{1,9}})?)?{_ZONE})?"
_ISO = re.compile(rf"(?P<year>\d{{4}})([-/])(?P<month>\d\d)(?:\2(?P<day>\d\d){_TIME})?", re.ASCII)
_DAY_FIRST = re.compile(rf"(?:(?P<day>\d\d)[/.])?(?P<month>\d\d)[/.](?P<year>\d{{4}}){_TIME}", re.ASCII)


def limit_period(sources: Iterable[Mapping[Path, set[str]]], rule: PeriodRule) -> None:
    """An application may take each end from any source, so all that give a period must give the same."""
    given = [dates for dates in sources if dates]
    if not any(text for dates in given for texts in dates.values() for text in texts):  # a form left blank
        return
    ends = []
    for field in (rule.start, rule.end):
        path = path_of(field)
        if not all(path in dates for dates in given):
            raise BodyRefused("period_incomplete", start=rule.start, end=rule.end)
        text, *others = {text for dates in given for text in dates[path]}
        if others:
            raise BodyRefused("field_repeated", field=field)
        ends.append(text)
    if not all(ends):
        raise BodyRefused("period_incomplete", start=rule.start, end=rule.end)
    count_months(ends[0], ends[1], rule)


def count_months(start: str, end: str, rule: PeriodRule) -> int:
    first, last = _days(start, rule.start)[0], _days(end, rule.end)[1]
    if last < first:
        raise BodyRefused("period_reversed", start=rule.start, end=rule.end)
    months = (last.year - first.year) * 12 + last.month - first.month + 1
    if months > rule.max_months:
        raise BodyRefused("period_too_long", months=months, limit=rule.max_months)
    return months


def _days(text: str, field: str) -> tuple[date, date]:
    """The first and the last day that `text` covers."""
    if match := _ISO.fullmatch(text) or _DAY_FIRST.fullmatch(text):
        year, month = int(match["year"]), int(match["month"])
        with suppress(ValueError):
            first = date(year, month, int(match["day"] or 1))
            return first, first if match["day"] else first.replace(day=calendar.monthrange(year, month)[1])
    raise BodyRefused("period_unreadable", field=field)
