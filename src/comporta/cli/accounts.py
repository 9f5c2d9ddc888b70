"""`comporta accounts`."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from msgspec import structs

from comporta.cli.common import instant, iso, open_gate, print_json, print_table, tell
from comporta.engine.principals import principal_of
from comporta.engine.records import Account
from comporta.errors import ComportaError
from comporta.gate import Gate


def create_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        _show_one(gate, gate.accounts.create(arguments.name, **_settings(arguments, gate)), arguments)


def set_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        if not (settings := _settings(arguments, gate)):
            raise ComportaError("Say what to change, such as --plan, --limit or --quota.")
        _show_one(gate, gate.accounts.set(arguments.name, **settings), arguments)


def list_accounts(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        accounts = gate.accounts.find(arguments.search)
        if arguments.json:
            print_json([_document(account) for account in accounts])
        else:
            _print_accounts(gate, accounts)


def reset_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        gate.accounts.reset(arguments.name, sandbox=arguments.sandbox, quotas=arguments.quotas)
    tell(f"Reset the limits{' and quotas' * arguments.quotas} of {arguments.name}.")


def _settings(arguments: Namespace, gate: Gate) -> dict[str, Any]:
    def unless_none(text: str) -> str | None:
        return None if text.strip().lower() == "none" else text

    settings = {
        name: getattr(arguments, name)
        for name in ("plan", "suspended")
        if getattr(arguments, name) is not None
    }
    for name in ("limit", "timezone"):
        if getattr(arguments, name) is not None:
            settings[name] = unless_none(getattr(arguments, name))
    for quota in arguments.quota:
        name, equals, rate = quota.partition("=")
        if not equals:
            raise ComportaError(f"--quota: write NAME=200/day, not {quota!r}.")
        settings.setdefault("quotas", {})[name] = unless_none(rate)
    if arguments.until is not None:
        settings["overrides_end_at"] = unless_none(arguments.until) and instant(
            "--until", arguments.until, gate
        )
    return settings


def _document(account: Account) -> dict[str, Any]:
    return structs.asdict(account) | {
        name: iso(getattr(account, name)) for name in ("created_at", "overrides_end_at")
    }


def _show_one(gate: Gate, account: Account, arguments: Namespace) -> None:
    if arguments.json:
        print_json(_document(account))
    else:
        _print_accounts(gate, [account])


def _print_accounts(gate: Gate, accounts: Iterable[Account]) -> None:
    now = gate.store.now()

    def row(account: Account) -> list[object]:
        principal = principal_of(gate.policy, account, now, sandbox=False)
        plan = account.plan if account.plan in gate.policy.plans else f"default ({account.plan} is gone)"
        limit = f"{principal.limits[0]}{' (override)' * bool(principal.caller.limit)}"
        quotas = ", ".join(f"{name}={quota}" for name, quota in principal.overrides.items())
        until = iso(account.overrides_end_at) if account.is_overridden(now) else None
        return [account.name, plan, limit, quotas, until, "suspended" if account.suspended else "active"]

    print_table(["account", "plan", "limit", "quota overrides", "until", "state"], map(row, accounts))
