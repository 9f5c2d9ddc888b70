"""Declares the commands and their options.

This module imports nothing else of Comporta, so that `--help` is fast.
"""

import json
import os
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path
from typing import Any


class _PrintVersion(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        # This import is slow, so only --version pays for it.
        from importlib.metadata import version

        print(f"comporta {version('comporta')}")
        parser.exit()


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="comporta", description="Enforces an API's usage contract.", allow_abbrev=False
    )
    _add_global_options(parser)
    parser.set_defaults(
        policy=Path(os.environ.get("COMPORTA_POLICY") or "comporta.toml"),
        store=None,
        json=False,
        preview=False,
        if_unchanged={},
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_policy_commands(commands)
    _add_serving_commands(commands)
    _add_account_commands(commands)
    _add_api_key_commands(commands)
    _add_admin_token_commands(commands)
    _add_history_commands(commands)
    _add_block_commands(commands)
    _add_idempotency_commands(commands)
    _add_usage_commands(commands)
    _add_credit_commands(commands)
    _add_store_commands(commands)
    _add_alert_commands(commands)
    return parser


def _add_global_options(parser: ArgumentParser) -> None:
    """Add the options that every command takes.

    Every parser gets them, so that they work both before and after the command's name. Only the top parser
    has defaults for them. Otherwise, in `comporta --policy a.toml check`, the default of `check` would
    overwrite a.toml.
    """
    parser.add_argument(
        "--policy",
        type=Path,
        default=SUPPRESS,
        metavar="FILE",
        help="or COMPORTA_POLICY; default comporta.toml",
    )
    parser.add_argument(
        "--store", default=SUPPRESS, metavar="URL", help="or COMPORTA_STORE; beats the policy's store"
    )
    parser.add_argument("--json", action="store_true", default=SUPPRESS, help="print JSON, for scripts")


def _group(commands: Any, name: str, summary: str) -> Any:
    """Add a command that only holds others, such as `accounts`. Pass the result to `_command` to add them."""
    parser = commands.add_parser(name, help=summary, description=summary)
    _add_global_options(parser)
    return parser.add_subparsers(required=True, metavar="COMMAND")


def _command(commands: Any, name: str, run: str, summary: str) -> Callable[..., object]:
    """Add a command, and return the `add_argument` function that declares its options.

    `run` names the function that runs the command, as "module:function". The module is in this package.
    """
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    _add_global_options(parser)
    return parser.add_argument


def _change(commands: Any, name: str, run: str, summary: str) -> Callable[..., object]:
    """Add a command that changes something, as `_command` does. `open_gate` reads these two options."""
    option = _command(commands, name, run, summary)
    option("--preview", action="store_true", help="say what this would do, and change nothing")
    option(
        "--if-unchanged",
        type=_json_object,
        default={},
        metavar="JSON",
        help="refuse unless the state is still this one, as --preview --json prints it",
    )
    return option


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError('write a JSON object, such as {"plan": "default"}')
    return value


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"write a whole number with no separators, not {text!r}") from None


def _between(least: int, most: int) -> Callable[[str], int]:
    """Return an argparse `type` for a whole number from `least` to `most`."""

    def number(text: str) -> int:
        if not least <= _whole_number(text) <= most:
            raise ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return number


def _add_policy_commands(commands: Any) -> None:
    _command(commands, "init", "init:init", "Write a policy to start from.")
    option = _command(commands, "check", "check:check", "Show what the policy enforces and what looks wrong.")
    option("--app", metavar="MODULE:APP", help="also list the rules that match no route of this app")
    option = _command(commands, "explain", "explain:explain", "Show each rule that a request would meet.")
    option("account", nargs="?", help="leave it out for a caller with no credentials")
    option("request", metavar='"POST /path"', help='a request, or an action as in "action NAME"')
    option("rest_of_request", nargs="?", help=SUPPRESS)  # Without quotes, the request is two words.
    option("--api-key", metavar="ID", help="also show the caps of this API key, in its account")
    option("--case", metavar="VALUE", help="the value that chooses the route's case, such as a model's name")
    option("--sandbox", action="store_true")
    option = _command(commands, "docs", "docs:docs", "Print the limits page for the API's callers.")
    option("--format", choices=["markdown", "html"], help="default: by --output's ending, else markdown")
    option("--output", "-o", type=Path, metavar="FILE")


def _add_serving_commands(commands: Any) -> None:
    option = _command(commands, "serve", "serve:serve", "Run the gateway in front of an API.")
    option(
        "--upstream", action="append", default=[], metavar="URL", help="the API; repeat it to share the load"
    )
    option(
        "--decide",
        action="store_true",
        help="answer a front proxy's forward-auth questions and carry no traffic",
    )
    option("--host", default="127.0.0.1")
    option("--port", type=_between(1, 65535), default=8080)
    option("--workers", type=_between(1, 1024), default=1)
    option("--admin-port", type=_between(1, 65535), help="serve the console, admin API and metrics here")
    option("--admin-host", default="127.0.0.1")

    option = _command(commands, "demo", "demo:demo", "Run a sample API behind the gateway.")
    option("contract", nargs="?", choices=["signatures", "fiscal", "llm"], default="signatures")
    option("--port", type=_between(1, 65535), help="default 8080, or a free one")
    option("--admin-port", type=_between(1, 65535), help="default 8081, or a free one")
    option("--traffic", action="store_true", help="send sample traffic, to see in the console")


def _add_account_commands(commands: Any) -> None:
    accounts = _group(commands, "accounts", "Create, change, list, delete and restore accounts.")
    create_option = _change(accounts, "create", "accounts:create_account", "Create an account.")
    set_option = _change(accounts, "set", "accounts:set_account", "Change an account.")
    for option in (create_option, set_option):
        option("name")
        option("--plan", help="`none` leaves it to the application")
        option(
            "--limit",
            action="append",
            default=[],
            metavar="[NAME=]120/minute",
            help="overrides the plan's limit, or one of its named limits; `none` removes the override",
        )
        option("--quota", action="append", default=[], metavar="NAME=200/day", help="likewise, for a quota")
        option("--until", metavar="WHEN", help="when these overrides end: a date, a time, `7d` or `none`")
        option("--timezone", metavar="ZONE", help="for its days and months; `none` for the policy's")
        option("--billing-day", type=_between(1, 31), metavar="DAY", help="the day on which its months start")
        option("--suspended", action=BooleanOptionalAction)
    set_option(
        "--replacing",
        metavar="END",
        help="replace or remove only the override that has this end; `none` is the one with no end",
    )

    option = _command(accounts, "list", "accounts:list_accounts", "List the accounts.")
    option("--search", default="", metavar="TEXT")

    option = _change(
        accounts, "reset", "accounts:reset_account", "Give back what an account used of its limits."
    )
    option("name")
    option("--quotas", action="store_true", help="and of its quotas in the current period")
    option("--sandbox", action="store_true")

    summary = "Remove an account, its API keys and its stored answers. Its recorded use stays."
    option = _change(accounts, "delete", "accounts:delete_account", summary)
    option("name")

    summary = "Bring a deleted account back, with its use and credits and with no API keys."
    option = _change(accounts, "restore", "accounts:restore_account", summary)
    option("name")


def _add_api_key_commands(commands: Any) -> None:
    api_keys = _group(commands, "keys", "Create, import, cap, list and end API keys.")
    create_option = _change(
        api_keys, "create", "api_keys:create_key", "Create an API key and print its secret, once."
    )
    create_option("account")
    import_option = _command(
        api_keys, "import", "api_keys:import_keys", "Accept secrets that callers already hold."
    )
    import_option(
        "account", nargs="?", help="each line is then a secret; without it, ACCOUNT,SECRET[,SCOPES]"
    )
    import_option("--file", type=Path, help="default: standard input")
    for option in (create_option, import_option):
        option("--scope", action="append", default=[])
        option("--sandbox", action="store_true")
        option("--expires", metavar="WHEN", help="a date, a time, or a duration such as `90d`")

    set_option = _change(api_keys, "set", "api_keys:set_key", "Rename an API key, or change its caps.")
    set_option("id_or_secret")
    for option in (create_option, set_option):
        option("--name", help="for people to read; `none` removes it")
        option("--limit", metavar="10/minute", help="caps this API key's requests; `none` removes the cap")
        option("--quota", action="append", default=[], metavar="NAME=200/day", help="likewise, for a quota")

    option = _command(api_keys, "list", "api_keys:list_keys", "List API keys.")
    option("account", nargs="?")

    option = _change(api_keys, "revoke", "api_keys:revoke_key", "End an API key now.")
    option("id_or_secret")

    option = _change(
        api_keys, "rotate", "api_keys:rotate_key", "Replace an API key, and print the new secret."
    )
    option("id_or_secret")
    option("--overlap", default="24h", help="how long the old one still works; default 24h")
    option("--expires", metavar="WHEN", help="the new one's end, or `none`; default: that of the old one")


def _add_admin_token_commands(commands: Any) -> None:
    tokens = _group(commands, "tokens", "Create, list and revoke named admin tokens.")
    option = _change(
        tokens, "create", "admin_tokens:create_token", "Create an admin token and print it, once."
    )
    option("name")
    option("--role", required=True, type=str.lower, choices=["metrics", "viewer", "operator"])
    _command(tokens, "list", "admin_tokens:list_tokens", "List the admin tokens.")
    option = _change(tokens, "revoke", "admin_tokens:revoke_token", "End an admin token now.")
    option("name")


def _add_history_commands(commands: Any) -> None:
    option = _command(commands, "audit", "audit:show_audit_log", "Show who changed what, newest first.")
    option("account", nargs="?")
    option("--last", type=_between(1, 10**9), default=100, metavar="COUNT", help="default 100")

    option = _command(commands, "why", "why:why", "Show a caller's refusals of the last seven days.")
    option("asked", nargs="?", metavar="ACCOUNT|ADDRESS|REQUEST_ID", help="default: the most refused callers")
    option(
        "--span",
        help="1h, 24h, 7d, today, yesterday or a date; default 1h, or 7d if that hour has none",
    )


def _add_block_commands(commands: Any) -> None:
    option = _change(commands, "block", "ip_blocks:block", "Refuse an address or a network for a time.")
    option("address", metavar="ADDRESS_OR_NETWORK")
    option("--for", dest="duration", default="1h", metavar="DURATION", help="up to a year; default 1h")
    option = _change(commands, "unblock", "ip_blocks:unblock", "End a block.")
    option("address", metavar="ADDRESS_OR_NETWORK")
    _command(commands, "blocks", "ip_blocks:list_blocks", "List the blocks in force.")
    option = _change(commands, "unlock", "locks:unlock", "End a lock after too many failed attempts.")
    option("route", metavar="ROUTE", help='as in the policy, such as "POST /login"')
    option("values", nargs="*", metavar="VALUE", help="what the guard counts by, such as an email address")


def _add_idempotency_commands(commands: Any) -> None:
    idempotency = _group(commands, "idempotency", "Look at an idempotency key, and forget it.")
    summary = "Show what became of the request with an idempotency key."
    show_option = _command(idempotency, "show", "idempotency_keys:show_idempotency_key", summary)
    summary = "Let the next request with an idempotency key run."
    forget_option = _change(idempotency, "forget", "idempotency_keys:forget_idempotency_key", summary)
    for option in (show_option, forget_option):
        option("account")
        option("idempotency_key", metavar="IDEMPOTENCY_KEY")
        option("--user", help="if the request had one")
        option("--sandbox", action="store_true")
    forget_option(
        "--state", choices=["finished", "outcome_unknown"], help="refuse unless it is still in this state"
    )


def _add_usage_commands(commands: Any) -> None:
    option = _command(commands, "usage", "usage:usage", "Show what an account has used of its quotas.")
    option("account", nargs="?", help="with --csv, all accounts if left out")
    option("--sandbox", action="store_true")
    option("--csv", action="store_true", help="a row for each account, quota and day, for billing")
    option("--records", action="store_true", help="list each charge of a quota that has keep_records")
    option("--by", choices=("api_key", "user", "route", "case", "day"), help="sum those records")
    option("--month", metavar="2030-01", help="with --csv, --records or --by")
    option("--from", dest="first", metavar="DATE", help="with those: the first day")
    option("--to", dest="last", metavar="DATE", help="with those: the last day")

    option = _command(
        commands, "statement", "statement:statement", "Show each account's month, and what paid for it."
    )
    option("account", nargs="?", help="default: all")
    option("--previous", action="store_true", help="the month before")
    option("--on", metavar="DATE", help="the month that holds this day; default today")
    option("--month", metavar="2030-01", help="each account's months that end in this calendar month")
    option("--csv", action="store_true")


def _add_credit_commands(commands: Any) -> None:
    credits = _group(commands, "credits", "Add, void and list an account's credits.")
    option = _change(credits, "add", "credits:add_credits", "Let an account spend more of a quota.")
    option("account")
    option("quota")
    option("amount", type=_whole_number)
    option("--expires", metavar="WHEN", help="a date, a time, or a duration such as `90d`")
    option("--id", help="such as an invoice's number; it is added once, however often this is run")
    option("--reason", metavar="TEXT", help="kept with the credit and in the audit log")
    option = _change(credits, "void", "credits:void_credit", "End what is left of a credit.")
    option("account")
    option("id")
    option("--reason", metavar="TEXT", help="kept with the credit and in the audit log")
    option = _command(credits, "list", "credits:list_credits", "List an account's credits.")
    option("account")


def _add_store_commands(commands: Any) -> None:
    option = _command(commands, "export", "backup:export_store", "Write the whole store to a backup.")
    option("file", nargs="?", type=Path, help="default: standard output")
    option = _command(commands, "import", "backup:import_store", "Load a backup into the store.")
    option("file", nargs="?", type=Path, help="default: standard input")
    option("--merge", action="store_true", help="into a store that already has accounts")
    summary = "Bring a store of an earlier version up to date. Its old workers then stop."
    _command(commands, "migrate", "backup:migrate_store", summary)


def _add_alert_commands(commands: Any) -> None:
    alerts = _group(commands, "alerts", "List usage alerts, and send one again.")
    _command(alerts, "list", "alerts:list_alerts", "List recent alerts and how their delivery stands.")
    option = _command(alerts, "resend", "alerts:resend_alert", "Send an alert again.")
    option("id")
