"""Prints the rows of `comporta usage` and `comporta statement`, which may be opened in a spreadsheet."""

import io
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping

from comporta.cli.common import print_json, print_table
from comporta.documents.spreadsheets import cells_of, csv_chunks
from comporta.errors import ComportaError


def require_one_format(arguments: Namespace) -> None:
    if arguments.csv and arguments.json:
        raise ComportaError("Choose --csv or --json, not both.")


def print_rows(titles: list[str], rows: Iterator[Mapping[str, object]], arguments: Namespace) -> None:
    """Print rows as JSON, as CSV or as a table. The members of each row must be in the order of `titles`."""
    if arguments.json:
        print_json(rows)
    elif arguments.csv:
        print_csv(csv_chunks(titles, map(cells_of, rows)))
    else:
        print_table(titles, map(cells_of, rows))


def print_csv(chunks: Iterable[str]) -> None:
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(encoding="utf-8", newline="")
    sys.stdout.writelines(chunks)
