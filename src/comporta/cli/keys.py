"""`comporta keys`."""

import csv
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from comporta.accounts.keys import NewApiKey, check_secret
from comporta.accounts.registry import checked
from comporta.cli.common import instant, iso, open_gate, print_json, print_table, tell
from comporta.engine.records import ApiKey
from comporta.errors import AccountError, ComportaError
from comporta.gate import Gate
from comporta.policy import values

_Line = tuple[int, str, str, list[str]]  # its number, the account, the secret and the scopes


def create_key(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        _show_secret(
            gate, gate.keys.create(arguments.account, arguments.scope, **_options(arguments, gate)), arguments
        )


def rotate_key(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        overlap = checked("--overlap", values.duration, arguments.overlap)
        _show_secret(gate, gate.keys.rotate(arguments.id_or_secret, overlap), arguments)


def import_keys(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        lines, options, imported = _read_lines(arguments), _options(arguments, gate), []
        if not lines:
            raise ComportaError("There are no secrets in the input.")
        number = 0
        try:
            for number, account, secret, _ in lines:  # noqa: B007 (a typo stops it before any is written)
                check_secret(secret)
                gate.accounts.get(account)
            for number, account, secret, scopes in lines:  # noqa: B007
                imported.append(
                    gate.keys.import_secret(account, secret, [*arguments.scope, *scopes], **options)
                )
        except AccountError as error:
            raise ComportaError(
                f"line {number}: {error} {len(imported)} were imported; it is safe to run again."
            ) from None
        _show(gate, imported, arguments)


def _read_lines(arguments: Namespace) -> list[_Line]:
    try:
        text = (arguments.file.read_bytes() if arguments.file else sys.stdin.buffer.read()).decode(
            "utf-8-sig"
        )
    except UnicodeDecodeError:
        raise ComportaError("The input's encoding is not UTF-8. Save it as UTF-8.") from None
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip(" \t,;")]
    if arguments.account:
        return [(number, arguments.account, line.strip(), []) for number, line in lines]
    return list(_read_table(lines)) if lines else []


def _read_table(lines: list[tuple[int, str]]) -> Iterator[_Line]:
    delimiter, columns = max(",;\t", key=lines[0][1].count), ["account", "secret", "scopes"]
    for number, line in lines:
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
        if {"account", "secret"} <= set(titles := [cell.lower() for cell in cells]):
            columns = titles
            continue
        row = dict(zip(columns, cells, strict=False))
        if not (row.get("account") and row.get("secret")) or any(cells[len(columns) :]):
            raise ComportaError(
                f"line {number}: write ACCOUNT,SECRET,SCOPES with spaces between scopes, or name those"
                " columns in a first line, or name the account in the command."
            )
        yield number, row["account"], row["secret"], row.get("scopes", "").replace(",", " ").split()


def list_keys(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        _show(gate, gate.keys.find(arguments.account), arguments)


def revoke_key(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        _show(gate, [gate.keys.revoke(arguments.id_or_secret)], arguments)


def _options(arguments: Namespace, gate: Gate) -> dict[str, Any]:
    expires_at = instant("--expires", arguments.expires, gate) if arguments.expires else None
    return {"sandbox": arguments.sandbox, "expires_at": expires_at}


def _document(api_key: ApiKey, now: float) -> dict[str, Any]:
    return {
        "id": api_key.id,
        "account": api_key.account,
        "environment": "sandbox" if api_key.sandbox else "live",
        "scopes": api_key.scopes,
        "state": api_key.state(now),
        "created_at": iso(api_key.created_at),
        "expires_at": iso(api_key.expires_at),
    }


def _show_secret(gate: Gate, new: NewApiKey, arguments: Namespace) -> None:
    if arguments.json:
        print_json({**_document(new.api_key, gate.store.now()), "secret": new.secret})
    else:
        tell(f"Created {new.api_key.id} for {new.api_key.account}. Its secret is shown this once.")
        print(new.secret)


def _show(gate: Gate, api_keys: Iterable[ApiKey], arguments: Namespace) -> None:
    documents = [_document(api_key, gate.store.now()) for api_key in api_keys]
    if arguments.json:
        print_json(documents)
    else:
        rows = (list((each | {"scopes": " ".join(each["scopes"])}).values()) for each in documents)
        print_table(["id", "account", "environment", "scopes", "state", "created", "expires"], rows)
