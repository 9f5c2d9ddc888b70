"""Reads the secrets for `comporta keys import`, as a person or a spreadsheet saves them."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from comporta.errors import ComportaError

_DELIMITERS = ",;\t"
_TITLES_WITHIN = 20  # rows
_PLAIN_ORDER = ["account", "secret", "scopes"]
_SPELLINGS = {"scope": "scopes", "expires_at": "expires", "expiry": "expires"}
# To pass over one of these would give an API key more than the table does.
_UNREAD = re.compile("revoked.*|expir.*|state|status|active|enabled|disabled|sandbox")

_Cells = tuple[int, list[str]]  # with the number of their line


class Row(NamedTuple):
    line: int
    account: str
    secret: str
    scopes: tuple[str, ...] = ()
    environment: str = ""
    expires: str = ""


def read_secrets(data: bytes, account: str | None) -> list[Row]:
    """With an account each line is a secret, and without one the input is a table."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ComportaError("The input's encoding is not UTF-8. Save it as UTF-8.") from None
    text = re.sub(r'\A"?sep=.?"?[,;\t]*(?=[\r\n])', "", text, flags=re.IGNORECASE)  # Excel's hint
    rows = list(_read_table(text) if account is None else _read_list(text, account))
    if not rows:
        raise ComportaError("There are no secrets in the input.")
    return rows


def _read_list(text: str, account: str) -> Iterator[Row]:
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip(" " + _DELIMITERS).lower() not in ("", "secret", "secrets"):
            yield Row(number, account, line.strip())


def _read_table(text: str) -> Iterator[Row]:
    columns, table = _columns_and_rows(text)
    for number, cells in table:
        if _titles(cells) == columns:
            continue
        row = dict(zip(columns, cells, strict=False))
        if missing := [column for column in ("account", "secret") if not row.get(column)]:
            raise ComportaError(f"line {number} has no {missing[0]}. If it is a title or a note, remove it.")
        if any(cells[len(columns) :]):
            raise ComportaError(
                f"line {number} has more columns than {', '.join(filter(None, columns))}. Put spaces between"
                " scopes, and name any other columns in a line above."
            )
        scopes = tuple(row.get("scopes", "").replace(",", " ").split())
        yield Row(
            number, row["account"], row["secret"], scopes, row.get("environment", ""), row.get("expires", "")
        )


def _columns_and_rows(text: str) -> tuple[list[str], Iterator[_Cells]]:
    """Whatever stands above the line that names the columns is a title."""
    for delimiter in _DELIMITERS:
        table = _cells(text, delimiter)
        for _, (number, cells) in zip(range(_TITLES_WITHIN), table, strict=False):
            if {"account", "secret"} <= set(titles := _titles(cells)):
                for title in titles:
                    if title != "expires" and _UNREAD.fullmatch(title):
                        raise ComportaError(
                            f"line {number}: the column {title!r} cannot be imported. Remove it, with any"
                            " rows that must not work. The columns are account, secret, scopes,"
                            " environment and expires."
                        )
                return titles, table
    return _PLAIN_ORDER, _cells(text, max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count))


def _cells(text: str, delimiter: str) -> Iterator[_Cells]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ComportaError(f"line {reader.line_num}: {error}. Is a quote left open above it?") from None


def _titles(cells: list[str]) -> list[str]:
    titles = (cell.lower().replace(" ", "_") for cell in cells)
    return [_SPELLINGS.get(title, title) for title in titles]
