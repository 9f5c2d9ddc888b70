"""What the commands share: opening the gate, and printing."""

import getpass
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, islice
from typing import Any

from msgspec import Struct, json, to_builtins

from comporta.documents.instants import instant_of
from comporta.errors import ComportaError
from comporta.gate import Gate
from comporta.gate.starting import open_store_of
from comporta.management.registry import SomeRegistry
from comporta.management.review import Preview
from comporta.policy import Policy
from comporta.stores import Store

# How many of a table's first rows set the widths of its columns.
_ROWS_MEASURED = 1000


def open_store(arguments: Namespace, policy: Policy) -> Store:
    store = open_store_of(policy, arguments.store, arguments.policy.parent)
    if not store.shared:
        raise ComportaError(
            "memory:// lives inside one process, so a command cannot reach it. Use another store."
        )
    return store


def open_gate(arguments: Namespace, only_reads: bool = False) -> Gate:
    """Open a gate whose changes the audit log attributes to the user who ran the command.

    Opening a gate migrates a store of an older format, which stops the older workers that still use it.
    A command that changes nothing passes `only_reads`, and then reads a migrated copy instead.
    """
    policy = Policy.from_file(arguments.policy)
    only_reads = only_reads or arguments.preview
    gate = Gate(policy, store=open_store(arguments, policy), serving=False, only_reads=only_reads)
    user = _user_name()

    def prepared(registry: SomeRegistry) -> SomeRegistry:
        registry = registry.acting_as("command", user).if_unchanged(arguments.if_unchanged)
        return registry.previewing() if arguments.preview else registry

    gate.accounts = prepared(gate.accounts)
    gate.credits = prepared(gate.credits)
    gate.keys = prepared(gate.keys)
    gate.tokens = prepared(gate.tokens)
    gate.blocks = prepared(gate.blocks)
    gate.locks = prepared(gate.locks)
    gate.idempotency = prepared(gate.idempotency)
    return gate


def _user_name() -> str | None:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        # In a container, the user may have an id but no name.
        return None


def iso(at: float | None) -> str | None:
    """Spell a timestamp as the commands do, such as `2030-01-31T12:00:00+00:00`."""
    return None if at is None else instant_of(at).isoformat()


def members_of(document: Struct) -> dict[str, Any]:
    """Return a document as a dict, with its instants spelt as `iso` spells them.

    msgspec would end an instant with `Z`, as the admin API does. The commands end it with `+00:00`.
    """
    members: dict[str, Any] = _spell_instants(to_builtins(document, builtin_types=[datetime]))
    return members


def _spell_instants(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, dict):
        return {name: _spell_instants(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_spell_instants(item) for item in value]
    return value


def tell(message: str) -> None:
    """Print a message for the user. It goes to standard error, so a script can parse standard output."""
    print(message, file=sys.stderr)


def print_preview(preview: Preview, as_json: bool) -> None:
    if as_json:
        print_document(preview)
        return
    for sentence in preview.effects:
        print(_cell(sentence))
    for sentence in preview.warnings:
        print(f"Warning: {_cell(sentence)}")
    tell("This was a preview, so nothing has changed.")


def print_document(document: Struct) -> None:
    """Print one of `comporta.documents` as a JSON object."""
    print_json(members_of(document))


def print_documents(documents: Iterable[Struct]) -> None:
    """Print any number of `comporta.documents` as a JSON array."""
    print_json(map(members_of, documents))


def print_json(value: object) -> None:
    """Print indented JSON. An iterator becomes an array, and only one item of it is in memory at a time."""
    if not isinstance(value, Iterator):
        print(_indented_json(value))
        return
    is_empty = True
    for item in value:
        # The first item opens the array. Each item's lines are indented one level, to sit inside it.
        separator = "[" if is_empty else ","
        nested = _indented_json(item).replace("\n", "\n  ")
        print(f"{separator}\n  {nested}", end="")
        is_empty = False
    print("[]" if is_empty else "\n]")


def _indented_json(value: object) -> str:
    return json.format(json.encode(value)).decode()


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in aligned columns.

    Only the first rows set the widths of the columns, so a table of any length needs the same memory.
    """
    lines = ([_cell(value) for value in row] for row in rows)
    heading = [title.upper() for title in titles]
    first_lines = [heading, *islice(lines, _ROWS_MEASURED)]
    widths = [max(map(len, column)) for column in zip(*first_lines, strict=True)]
    for line in chain(first_lines, lines):
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    if value in (None, ""):
        return "-"
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    # A name that came from the application may hold escape codes, which a terminal would obey.
    return text if text.isprintable() else ascii(text)
