"""`comporta usage`, which shows an account's quotas, its usage records, or every account's use by the day."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from datetime import date, datetime

from msgspec import to_builtins

from comporta.accounts.terms import principal_of
from comporta.billing.days import KEPT_DAYS
from comporta.billing.quota_index import read_units
from comporta.billing.record_reading import UsageRecord
from comporta.cli.common import open_gate, print_json, print_table, tell
from comporta.cli.option_values import read_day, read_month
from comporta.cli.spreadsheets import print_csv, print_rows, require_one_format
from comporta.documents.spreadsheets import csv_chunks
from comporta.errors import ComportaError
from comporta.management import lookup, usage_reports
from comporta.management.accounts import with_last_stated
from comporta.management.statements import last_day_of
from comporta.policy.calendar import DAY
from comporta.stores.flows import run

_QUOTA_COLUMNS = [
    "quota",
    "limit",
    "unit",
    "remaining",
    "today",
    "this month",
    "credits",
    "overage",
    "resets",
]
_DAILY_COLUMNS = ["account", "plan", "environment", "quota", "date", "timezone", "used"]


def usage(arguments: Namespace) -> None:
    require_one_format(arguments)
    if arguments.records or arguments.by:
        _show_records(arguments)
    elif arguments.csv:
        _export_daily_use(arguments)
    else:
        _show_quotas(arguments)


def _show_quotas(arguments: Namespace) -> None:
    if (arguments.month, arguments.first, arguments.last) != (None, None, None):
        raise ComportaError("--month, --from and --to go with --csv, --records or --by.")
    if arguments.account is None:
        raise ComportaError("Name an account, or add --csv for all of them.")
    with open_gate(arguments, only_reads=True) as gate:
        account = gate.accounts.get(arguments.account)
        report = gate.usage(account.name, sandbox=arguments.sandbox)
    if arguments.json:
        print_json(report.document())
        return
    print(f"{report.account}: plan {report.plan}, {report.environment}, {report.timezone}")
    rows = (
        [
            quota.name,
            "unlimited" if quota.limit is None else f"{quota.limit}/{quota.period}",
            quota.unit or "requests",
            "unlimited" if quota.remaining is None else quota.remaining,
            quota.day,
            quota.month,
            quota.credits,
            quota.overage,
            quota.resets_at,
        ]
        for quota in report.quotas
    )
    print_table(_QUOTA_COLUMNS, rows)


def _show_records(arguments: Namespace) -> None:
    """Print each usage record of an account, or with --by their sums."""
    if arguments.account is None:
        raise ComportaError("Name the account whose records you want.")
    with open_gate(arguments, only_reads=True) as gate:
        first, last = _given_days(arguments)
        rows: Iterator[Mapping[str, object]]
        if arguments.by:
            titles = [arguments.by, "quota", "amount", "estimated", "charges"]
            sums = gate.usage_by(
                arguments.account, arguments.by, first=first, last=last, sandbox=arguments.sandbox
            )
            rows = iter(sums)
        else:
            titles = list(UsageRecord.__struct_fields__)
            records = gate.records(arguments.account, first=first, last=last, sandbox=arguments.sandbox)
            rows = map(to_builtins, records)
        if not gate.policy.keeps_records:
            tell('No quota keeps records now. To keep them, give a metered quota keep_records = "35d".')
        print_rows(titles, rows, arguments)


def _export_daily_use(arguments: Namespace) -> None:
    """Print CSV with a row for each account, quota and day."""
    with open_gate(arguments, only_reads=True) as gate:
        policy = gate.policy
        now = gate.store.now()
        today = datetime.fromtimestamp(now, policy.timezone).date()
        first, last = _days_to_export(arguments, today)
        accounts = lookup.billed_accounts(gate.store, arguments.account)
        principals = (
            principal_of(policy, account, last_stated, now, arguments.sandbox)
            for account, last_stated in with_last_stated(gate.store, accounts)
        )
        # The store also knows the quotas that the policy has dropped. Their use is exported too.
        unit_by_quota, _ = run(read_units(policy.quota_units), gate.store)
        daily_use = usage_reports.daily_use(gate.store, principals, list(unit_by_quota), first, last, today)
        rows = (
            [
                principal.caller.account,
                principal.caller.plan,
                principal.caller.environment,
                quota,
                str(day),
                str(principal.zone),
                used,
            ]
            for principal, quota, day, used in daily_use
        )
        print_csv(csv_chunks(_DAILY_COLUMNS, rows))


def _given_days(arguments: Namespace) -> tuple[date | None, date | None]:
    """Return the first and the last day that the options ask for. A day that they leave open is None."""
    if arguments.month is not None:
        if arguments.first is not None or arguments.last is not None:
            raise ComportaError("Give --month, or --from and --to, not both.")
        return _first_and_last_of_month(read_month("--month", arguments.month))
    first = read_day("--from", arguments.first)
    last = read_day("--to", arguments.last)
    if first and last and first > last:
        raise ComportaError(f"--from ({first}) is after --to ({last}).")
    return first, last


def _days_to_export(arguments: Namespace, today: date) -> tuple[date, date]:
    """Return the first and the last day of an export.

    With no options, the export covers this month. With only --from, it runs until today. With only --to, it
    starts on the first day of the month that --to falls in.
    """
    first, last = _given_days(arguments)
    if last is None:
        if first is None:
            first, last = _first_and_last_of_month(today)
        else:
            # --from may be tomorrow, and the export must not end before it starts.
            last = max(today, first)
    if first is None:
        first = last.replace(day=1)

    # Tomorrow is allowed, because it may have begun already in an account's own time zone.
    if first > today + DAY:
        raise ComportaError(f"{first} is in the future.")
    # Days that are no longer kept would be missing from a file that looks complete.
    oldest_kept = today - KEPT_DAYS * DAY
    if first < oldest_kept:
        raise ComportaError(f"Usage is kept for {KEPT_DAYS} days. Start from {oldest_kept} or later.")
    return first, last


def _first_and_last_of_month(day: date) -> tuple[date, date]:
    return day.replace(day=1), last_day_of(day)
