"""`comporta accounts`."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from comporta.accounts.model import Account
from comporta.accounts.stated import LastStated
from comporta.accounts.terms import calendar_of, principal_of
from comporta.cli.common import open_gate, print_document, print_documents, print_table, tell
from comporta.cli.option_values import read_end, read_rates, unless_none
from comporta.describe.other_limits import other_limits
from comporta.documents.accounts import account_document, account_documents
from comporta.engine.usage import account_limits
from comporta.errors import ComportaError
from comporta.gate import Gate
from comporta.management.accounts import overrides_in_words, plan_of, with_last_stated
from comporta.policy import Policy
from comporta.stores.flows import run


def create_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        account = gate.accounts.create(arguments.name, **_given_settings(arguments, gate))
        _show_account(gate, account, arguments)
        # A name that differs from another only in letter case, accents or spacing is probably a mistake.
        look_alikes = gate.accounts.look_alikes(account.name)
        if look_alikes:
            names = ", ".join(map(repr, look_alikes))
            tell(f"{account.name!r} looks like {names}, which is another account.")


def set_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        settings = _given_settings(arguments, gate)
        if not settings:
            raise ComportaError("Say what to change, such as --plan, --limit or --quota.")
        if arguments.replacing is not None:
            settings["replacing"] = read_end("--replacing", arguments.replacing, gate)
        account = gate.accounts.set(arguments.name, **settings)
        _show_account(gate, account, arguments)

        # A plan that a JWT or `identify` states can beat the one just set, so the operator is warned.
        # An account is `external` if the application's request or job created it, and no operator did.
        tokens_state_a_plan = gate.policy.jwt and gate.policy.jwt.plan
        if settings.get("plan") and (account.external or tokens_state_a_plan):
            tell("This plan holds for its API keys and jobs. A token or `identify` may state another.")
        if arguments.billing_day:
            calendar = calendar_of(gate.policy, account)
            _, next_month_starts_on = calendar.month_of(calendar.date_at(gate.store.now()))
            tell(f"Its next month starts on {next_month_starts_on}.")


def list_accounts(arguments: Namespace) -> None:
    with open_gate(arguments, only_reads=True) as gate:
        accounts = gate.accounts.find(arguments.search)
        if arguments.json:
            print_documents(account_documents(gate.store, gate.policy, accounts))
        else:
            _print_account_table(gate, accounts)


def reset_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        gate.accounts.reset(arguments.name, sandbox=arguments.sandbox, quotas=arguments.quotas)
        principal = run(gate.principal(arguments.name, arguments.sandbox), gate.store)
    # A reset covers only the account's own limits. Its other limits, such as those of routes, are
    # named too, so that the operator does not expect them to be empty. `fromkeys` drops repeated names.
    reset_names = ", ".join(limit.name for limit in account_limits(principal))
    and_quotas = " and the quotas" if arguments.quotas else ""
    tell(f"Reset the limits ({reset_names}){and_quotas} of {arguments.name}.")
    kept_names = dict.fromkeys(limit.name for limit, _ in other_limits(principal))
    if kept_names:
        tell(f"Its other limits keep their counts: {', '.join(kept_names)}.")


def delete_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        account = gate.accounts.delete(arguments.name)
    tell(f"Deleted {account.name!r} with its API keys and stored answers. Its recorded use stays.")
    tell("While it has use or credits on record, only `comporta accounts restore` brings the name back.")


def restore_account(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        _show_account(gate, gate.accounts.restore(arguments.name), arguments)
    tell("It has no API keys. Make one with `comporta keys create`.")


def _given_settings(arguments: Namespace, gate: Gate) -> dict[str, Any]:
    """Return the options that the user gave, as keyword arguments for `gate.accounts`."""
    settings: dict[str, Any] = {}
    if arguments.plan is not None:
        # The word `none` removes the plan, unless the policy has a plan with that very name.
        is_in_policy = arguments.plan in gate.policy.plans
        settings["plan"] = arguments.plan if is_in_policy else unless_none(arguments.plan)
    if arguments.suspended is not None:
        settings["suspended"] = arguments.suspended
    if arguments.billing_day is not None:
        settings["billing_day"] = arguments.billing_day
    if arguments.timezone is not None:
        settings["timezone"] = unless_none(arguments.timezone)
    if arguments.limit:
        # A rate with no name overrides the plan's own limit, which is named "default".
        named_rates = [text if "=" in text else f"default={text}" for text in arguments.limit]
        settings["limits"] = read_rates("--limit", named_rates)
    if arguments.quota:
        settings["quotas"] = read_rates("--quota", arguments.quota)
    if arguments.until is not None:
        settings["overrides_end_at"] = read_end("--until", arguments.until, gate)
    return settings


def _show_account(gate: Gate, account: Account, arguments: Namespace) -> None:
    if arguments.json:
        print_document(account_document(gate.store, gate.policy, account))
    else:
        _print_account_table(gate, [account])


def _print_account_table(gate: Gate, accounts: Iterable[Account]) -> None:
    now = gate.store.now()
    rows = (
        _account_row(gate.policy, account, last_stated, now)
        for account, last_stated in with_last_stated(gate.store, accounts)
    )
    print_table(["account", "plan", "limit", "other overrides", "state"], rows)


def _account_row(policy: Policy, account: Account, last_stated: LastStated, now: float) -> list[object]:
    principal = principal_of(policy, account, last_stated, now)
    plan, plan_source = plan_of(account, last_stated)
    if plan not in policy.plans:
        # The policy has dropped the account's plan, so the default plan applies.
        plan = f"default ({plan} is gone)"
    elif plan_source == "application":
        plan += " (stated)"

    overrides = overrides_in_words(account, now)
    # The plan's main limit is named "default", and comes first in `limits`. It has a column of its own.
    own_limit = overrides.pop(("limit", "default"), None)
    limit = f"{own_limit} (override)" if own_limit else str(principal.limits[0])
    other_overrides = "; ".join(f"{name}={text}" for (_, name), text in overrides.items())
    state = "suspended" if account.suspended else "active"
    return [account.name, plan, limit, other_overrides, state]
