"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

# A spreadsheet runs a cell that starts with one of these signs as a formula.
_FORMULA_SIGNS = ("=", "+", "-", "@")
_CHUNK_SIZE = 65_536  # characters


def csv_chunks(titles: list[str], rows: Iterable[list[object]]) -> Iterator[str]:
    """Yield the text of a CSV file, a piece at a time. Encode it as UTF-8, and keep its line endings."""
    chunk = io.StringIO(newline="")
    # Without the byte order mark, Excel does not read the file as UTF-8, and garbles accents.
    chunk.write("\N{BYTE ORDER MARK}" + ",".join(titles) + "\r\n")
    # Some spreadsheets split cells at semicolons. All text is quoted and an account's name starts its row,
    # so even those spreadsheets keep a name such as "a;b" in one cell.
    writer = csv.writer(chunk, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow([_escape_formula(cell) if isinstance(cell, str) else cell for cell in row])
        if chunk.tell() >= _CHUNK_SIZE:
            yield chunk.getvalue()
            chunk.seek(0)
            chunk.truncate()
    yield chunk.getvalue()


def cells_of(row: Mapping[str, object]) -> list[object]:
    """Return the row's values, with booleans spelt `true` and `false` as in JSON."""
    return [str(value).lower() if isinstance(value, bool) else value for value in row.values()]


def _escape_formula(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run as a formula, such as `=1+1`.

    A text that already starts with an apostrophe gets another one. So a program that removes one leading
    apostrophe always gets the original text back.
    """
    # Most cells start with a letter or a digit. For speed, they skip the normalization below.
    if text[:1].isascii() and text[:1].isalnum():
        return text
    # Some spreadsheets also accept the full-width forms of the signs, which NFKC turns into ASCII.
    normalized = unicodedata.normalize("NFKC", text).lstrip()
    return f"'{text}" if normalized.startswith((*_FORMULA_SIGNS, "'")) else text
