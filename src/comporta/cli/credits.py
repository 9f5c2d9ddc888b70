"""`comporta credits`."""

from argparse import Namespace
from typing import Any

from msgspec import structs

from comporta.accounts.credits import Credit
from comporta.cli.common import instant, iso, open_gate, print_json, print_table, tell


def add_credits(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        expires_at = None if arguments.expires is None else instant("--expires", arguments.expires, gate)
        credit, new = gate.credits.add(
            arguments.account, arguments.quota, arguments.amount, expires_at=expires_at, id=arguments.id
        )
    if not new:
        tell(f"{credit.id} was added before, so nothing has changed.")
    if arguments.json:
        print_json(_document(credit) | {"new": new})
    else:
        _print_credits([credit])


def list_credits(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        credits = gate.credits.list(arguments.account)
    if arguments.json:
        print_json(map(_document, credits))
    else:
        _print_credits(credits)


def _document(credit: Credit) -> dict[str, Any]:
    return structs.asdict(credit) | {"added_at": iso(credit.added_at), "expires_at": iso(credit.expires_at)}


def _print_credits(credits: list[Credit]) -> None:
    rows = (list(_document(each).values()) for each in credits)
    print_table(["id", "quota", "amount", "left", "added", "expires"], rows)
