"""`comporta usage`."""

import csv
import io
import sys
import unicodedata
from argparse import Namespace
from datetime import date, datetime, timedelta

from comporta.billing import daily_use, days_of_month
from comporta.cli.common import open_gate, print_json, print_table
from comporta.engine.meters import USAGE_KEPT
from comporta.engine.principals import principal_of
from comporta.errors import ComportaError

_HEADER = "account,plan,environment,quota,date,timezone,used\r\n"
_KEPT_DAYS = USAGE_KEPT // 86400
_DAY = timedelta(days=1)


def usage(arguments: Namespace) -> None:
    if arguments.csv:
        if arguments.json:
            raise ComportaError("Choose --csv or --json, not both.")
        return _export(arguments)
    if (arguments.month, arguments.first, arguments.last) != (None, None, None):
        raise ComportaError("--month, --from and --to go with --csv.")
    if arguments.account is None:
        raise ComportaError("Name an account, or add --csv for all of them.")
    with open_gate(arguments) as gate:
        found = gate.usage(arguments.account, sandbox=arguments.sandbox)
    if arguments.json:
        return print_json(found.document())
    print(f"{found.account}: plan {found.plan}, {found.environment}, {found.timezone}")
    rows = (
        [
            each.name,
            f"{each.limit}/{each.period}",
            each.remaining,
            each.day,
            each.month,
            each.resets_at.isoformat(),
        ]
        for each in found.quotas
    )
    return print_table(["quota", "limit", "remaining", "today", "this month", "resets"], rows)


def _export(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        policy, now = gate.policy, gate.store.now()
        today = datetime.fromtimestamp(now, policy.timezone).date()
        first, last = _chosen_days(arguments, today)
        accounts = (
            gate.accounts.find() if arguments.account is None else [gate.accounts.get(arguments.account)]
        )
        principals = (principal_of(policy, account, now, arguments.sandbox) for account in accounts)

        assert isinstance(sys.stdout, io.TextIOWrapper)
        sys.stdout.reconfigure(encoding="utf-8", newline="")
        sys.stdout.write("\N{BYTE ORDER MARK}" + _HEADER)  # without the mark, Excel garbles accents
        # The name comes first and in quotes, so it stays whole where cells are split at semicolons.
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
        for principal, quota, day, used in daily_use(gate.store, principals, first, last, today):
            caller = principal.caller
            texts = caller.account, caller.plan, caller.environment, quota, str(day), str(principal.zone)
            writer.writerow([*map(_never_a_formula, texts), used])


def _never_a_formula(text: str) -> str:
    """An apostrophe gets one too, so that removing the first always gives the text back."""
    start = unicodedata.normalize("NFKC", text).lstrip()  # some spreadsheets take full-width signs too
    return f"'{text}" if start.startswith(("=", "+", "-", "@", "'")) else text


def _chosen_days(arguments: Namespace, today: date) -> tuple[date, date]:
    if arguments.first is None and arguments.last is None:
        first = today.replace(day=1)
        if arguments.month is not None:
            first = _read_date("--month", arguments.month, "%Y-%m", "a month as 2030-01")
        last = days_of_month(first)[-1]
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
    if first > today + _DAY:
        raise ComportaError(f"{first} is in the future.")
    if first < (oldest := today - _KEPT_DAYS * _DAY):  # the file would pass for a whole one
        raise ComportaError(f"Usage is kept for {_KEPT_DAYS} days. Start from {oldest} or later.")
    return first, last


def _read_date(option: str, text: str, form: str, example: str) -> date:
    try:
        return datetime.strptime(text.strip(), form).date()
    except ValueError:
        raise ComportaError(f"{option}: {text!r} is not in the calendar. Write {example}.") from None
