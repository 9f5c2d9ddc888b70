"""What the commands share: opening the gate, reading times, and printing."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from msgspec import json

from comporta.accounts.registry import checked
from comporta.errors import ComportaError
from comporta.gate import Gate
from comporta.policy import values


def open_gate(arguments: Namespace) -> Gate:
    gate = Gate.from_file(arguments.policy, store=arguments.store, reload=False, serving=False)
    if not gate.store.shared:
        raise ComportaError(
            "memory:// lives inside one process, so a command cannot reach it. Use SQLite or Redis."
        )
    gate.accounts, gate.keys = gate.accounts.acting_as("command"), gate.keys.acting_as("command")
    return gate


def instant(option: str, text: str, gate: Gate) -> float:
    """A duration from now, or an ISO date or time, in the policy's time zone unless it has an offset."""
    if text.strip()[-1:].isalpha() and "-" not in text:
        return gate.store.now() + checked(option, values.duration, text)
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ComportaError(
            f"{option}: write 2030-12-31, 2030-12-31T18:00 or a duration such as 7d."
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=gate.policy.timezone)).timestamp()


def iso(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")


def tell(message: str) -> None:
    """For the person, so that standard output stays the script's."""
    print(message, file=sys.stderr)


def print_json(document: object) -> None:
    print(json.format(json.encode(document)).decode())


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [
        [title.upper() for title in titles],
        *(["-" if cell in (None, "") else str(cell) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
