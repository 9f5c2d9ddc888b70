"""The `[quotas]` table. A quota is a `Limit` over a day or a month of the account's calendar."""

from dataclasses import replace
from math import ceil

from comporta.policy import values
from comporta.policy.limits import Limit, check_limit_name, divided, limit_table
from comporta.policy.table import Table

_SETTINGS = "limit counts unit all_routes overage keep_records low_balance"


def read_quotas(root: Table) -> dict[str, Limit]:
    listed = root.table("quotas", None)
    quotas = {}
    for name in listed:
        check_limit_name(listed, name)
        quotas[name] = _read_quota(limit_table(listed, name, _SETTINGS), name)
    return quotas


def _read_quota(table: Table, name: str) -> Limit:
    """Reads one quota. It counts requests, or a `unit`, or the rejections whose codes are in `counts`."""
    error_codes = frozenset(code.lower() for code in table.get("counts", values.each(values.text), ()))
    if "counts" in table and not error_codes:
        table.fail("counts", "is empty. List the error codes that count, or remove it.")
    if error_codes:
        table.refuse("unit low_balance", "cannot go with `counts`, which counts rejected requests.")

    unit = table.get("unit", values.name, None)
    if unit:
        table.refuse("all_routes", f"cannot go with `unit`: each route with a cost in {unit} spends it.")
    else:
        table.refuse("keep_records", "needs `unit`, since only a metered quota has charges to record.")

    # Even the sandbox's quota starts from the live rate, which `with_stated_terms` then replaces. That way,
    # `{ live = "50/day", sandbox = "unlimited" }` is counted by the day in the sandbox too.
    live_rate = table.as_live().for_environment("limit", values.calendar_rate)
    quota = Limit(
        name,
        live_rate,
        # Only a quota with `counts` uses this cause. Any other refuses with "daily_quota" or "monthly_quota".
        cause="rejection_quota",
        algorithm="quota",
        shadow=table.shadow,
        counts=error_codes,
        unit=unit,
        all_routes=table.get("all_routes", values.flag, False),
        keep_records=ceil(table.get("keep_records", values.duration, 0)),
        low_balance=table.get("low_balance", values.whole(), None),
        holder="sandbox" if table.is_sandbox else "account",
    )
    return with_stated_terms(quota, table)


def with_stated_terms(quota: Limit, table: Table) -> Limit:
    """The quota with the `limit` and the `overage` of a table, where the table states them."""
    if "limit" in table:
        quota = quota.overridden(table.for_environment("limit", values.calendar_rate, divided))
    if quota.counts:
        table.refuse("overage", "cannot go with `counts`: rejections are not sold.")
    if table.is_sandbox:
        return quota  # sandbox use is not billed, so it has no overage
    overage = table.get("overage", values.whole_or_unlimited, quota.overage)
    # `extra` is all that may be spent beyond the count. An account's credits are added to it later.
    return replace(quota, overage=overage, extra=overage)
