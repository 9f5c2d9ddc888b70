"""`comporta usage` and `comporta statement`."""

import csv
import io
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Iterable
from datetime import UTC, date, datetime

from comporta.accounts import billed
from comporta.accounts.accounts import with_last_stated
from comporta.billing.days import KEPT_DAYS
from comporta.billing.quotas import read_units
from comporta.cli.common import open_gate, print_json, print_table
from comporta.clock import DAY, Calendar
from comporta.engine.identity.terms import principal_of
from comporta.errors import ComportaError
from comporta.flow import run

_DAILY_COLUMNS = ["account", "plan", "environment", "quota", "date", "timezone", "used"]
_STATEMENT_COLUMNS = ["account", "quota", "from", "to", "used", "included", "credits", "overage"]
_STATEMENT_COLUMNS += ["unit", "estimated", "final", "id"]


def statement(arguments: Namespace) -> None:
    if arguments.csv and arguments.json:
        raise ComportaError("Choose --csv or --json, not both.")
    on = (
        None if arguments.on is None else _read_date("--on", arguments.on, "%Y-%m-%d", "a date as 2030-01-31")
    )
    with open_gate(arguments, only_reads=True) as gate:
        found = gate.statement(arguments.account, previous=arguments.previous, on=on)
        documents = (row.document() for row in found)
        if arguments.json:
            return print_json(documents)
        rows = (list((each | {"final": "true" if each["final"] else "false"}).values()) for each in documents)
        return (_print_csv if arguments.csv else print_table)(_STATEMENT_COLUMNS, rows)


def usage(arguments: Namespace) -> None:
    if arguments.csv:
        if arguments.json:
            raise ComportaError("Choose --csv or --json, not both.")
        return _export(arguments)
    if (arguments.month, arguments.first, arguments.last) != (None, None, None):
        raise ComportaError("--month, --from and --to go with --csv.")
    if arguments.account is None:
        raise ComportaError("Name an account, or add --csv for all of them.")
    with open_gate(arguments, only_reads=True) as gate:
        found = gate.usage(gate.accounts.get(arguments.account).name, sandbox=arguments.sandbox)
    if arguments.json:
        return print_json(found.document())
    print(f"{found.account}: plan {found.plan}, {found.environment}, {found.timezone}")
    rows = (
        [
            each.name,
            "unlimited" if each.limit is None else f"{each.limit}/{each.period}",
            each.unit or "requests",
            "unlimited" if each.remaining is None else each.remaining,
            each.day,
            each.month,
            each.credits,
            each.overage,
            each.resets_at.isoformat(),
        ]
        for each in found.quotas
    )
    titles = ["quota", "limit", "unit", "remaining", "today", "this month", "credits", "overage", "resets"]
    return print_table(titles, rows)


def _export(arguments: Namespace) -> None:
    with open_gate(arguments, only_reads=True) as gate:
        policy, now = gate.policy, gate.store.now()
        today = datetime.fromtimestamp(now, policy.timezone).date()
        first, last = _chosen_days(arguments, today)
        accounts = with_last_stated(gate.store, billed.billed_accounts(gate.store, arguments.account))
        principals = (principal_of(policy, *each, now, arguments.sandbox) for each in accounts)
        quotas = list(run(read_units(policy.quota_units), gate.store)[0])
        days = billed.daily_use(gate.store, principals, quotas, first, last, today)
        rows = (
            [
                each.caller.account,
                each.caller.plan,
                each.caller.environment,
                quota,
                str(day),
                str(each.zone),
                used,
            ]
            for each, quota, day, used in days
        )
        _print_csv(_DAILY_COLUMNS, rows)


def _print_csv(titles: list[str], rows: Iterable[list[object]]) -> None:
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(encoding="utf-8", newline="")
    sys.stdout.write("\N{BYTE ORDER MARK}" + ",".join(titles) + "\r\n")  # or Excel garbles accents
    # The name comes first and in quotes, so it stays whole where cells are split at semicolons.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(
        [_never_a_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )


def _never_a_formula(text: str) -> str:
    """An apostrophe gets one too, so that removing the first always gives the text back."""
    if text[:1].isascii() and text[:1].isalnum():
        return text
    start = unicodedata.normalize("NFKC", text).lstrip()  # some spreadsheets take full-width signs too
    return f"'{text}" if start.startswith(("=", "+", "-", "@", "'")) else text


def _chosen_days(arguments: Namespace, today: date) -> tuple[date, date]:
    if arguments.first is None and arguments.last is None:
        first = today.replace(day=1)
        if arguments.month is not None:
            first = _read_date("--month", arguments.month, "%Y-%m", "a month as 2030-01")
        last = Calendar(UTC).month_of(first)[1] - DAY
    elif arguments.month is not None:
        raise ComportaError("Give --month, or --from and --to, not both.")
    else:
        since, until = (
            None if text is None else _read_date(option, text, "%Y-%m-%d", "a date as 2030-01-31")
            for option, text in (("--from", arguments.first), ("--to", arguments.last))
        )
        last = until or max(today, since or today)
        first = since or last.replace(day=1)
    if first > last:
        raise ComportaError(f"--from ({first}) is after --to ({last}).")
    if first > today + DAY:
        raise ComportaError(f"{first} is in the future.")
    if first < (oldest := today - KEPT_DAYS * DAY):  # the file would pass for a whole one
        raise ComportaError(f"Usage is kept for {KEPT_DAYS} days. Start from {oldest} or later.")
    return first, last


def _read_date(option: str, text: str, form: str, example: str) -> date:
    try:
        return datetime.strptime(text.strip(), form).date()
    except ValueError:
        raise ComportaError(f"{option}: {text!r} is not in the calendar. Write {example}.") from None
