"""`comporta alerts`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from comporta.alerts.outbox import Event, Outbox
from comporta.cli.common import iso, open_gate, print_json, print_table, tell
from comporta.errors import ComportaError

_ABOUT = ("account", "environment", "quota", "period")


def list_alerts(arguments: Namespace) -> None:
    with open_gate(arguments, only_reads=True) as gate:
        documents = [_document(event) for event in Outbox(gate.store).recent()]
    if arguments.json:
        print_json(documents)
    else:
        titles = ["id", *_ABOUT, "at", "endpoint", "state", "attempts", "last result", "next attempt"]
        print_table(titles, (row for document in documents for row in _rows(document)))


def resend_alert(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        if gate.policy.alerts is None:
            raise ComportaError("The policy has no [alerts] table, so there is nowhere to send it.")
        endpoints = [endpoint.name for endpoint in gate.policy.alerts.endpoints]
        Outbox(gate.store).resend(arguments.id.strip(), endpoints)
    tell(f"Queued {arguments.id} for {', '.join(endpoints)}. A running gate sends it.")


def _document(event: Event) -> dict[str, Any]:
    deliveries = {
        endpoint: structs.asdict(delivery) | {"due_at": iso(delivery.due_at)}
        for endpoint, delivery in event.deliveries.items()
    }
    return {"id": event.id, **json.loads(event.body), "deliveries": deliveries}


def _rows(document: dict[str, Any]) -> Iterator[list[object]]:
    data = document["data"]
    about = [data[name] for name in _ABOUT]
    reached = "refusal" if data["threshold"] is None else f"{data['threshold']}%"
    for endpoint, delivery in document["deliveries"].items():
        progress = [delivery[name] for name in ("state", "attempts", "result", "due_at")]
        yield [document["id"], *about, reached, endpoint, *progress]
