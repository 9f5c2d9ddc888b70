"""`comporta statement`."""

from argparse import Namespace

from comporta.cli.common import open_gate
from comporta.cli.option_values import read_day, read_month
from comporta.cli.spreadsheets import print_csv, print_rows, require_one_format
from comporta.documents.statements import STATEMENT_COLUMNS, statement_csv, statement_members


def statement(arguments: Namespace) -> None:
    require_one_format(arguments)
    day = read_day("--on", arguments.on)
    month = None if arguments.month is None else read_month("--month", arguments.month)
    with open_gate(arguments, only_reads=True) as gate:
        rows = gate.statement(arguments.account, previous=arguments.previous, on=day, month=month)
        if arguments.csv:
            print_csv(statement_csv(rows))
        else:
            print_rows(STATEMENT_COLUMNS, map(statement_members, rows), arguments)
