"""`comporta audit`."""

from argparse import Namespace
from datetime import datetime
from itertools import islice

from comporta.cli.common import open_gate, print_documents, print_table, tell
from comporta.documents.audit import AuditEntryDocument, audit_entry_document
from comporta.management.audit_log import search_audit_log


def show_audit_log(arguments: Namespace) -> None:
    with open_gate(arguments, only_reads=True) as gate:
        search = search_audit_log(gate.store, arguments.account)
        if search.hint:
            tell(search.hint)
        newest = islice(search.entries, arguments.last)
        documents = (audit_entry_document(entry) for _, entry in newest)
        if arguments.json:
            print_documents(documents)
        else:
            print_table(["when", "who", "account", "change", "details"], map(_entry_row, documents))
        if next(search.entries, None):
            tell(f"There are older changes. To see them, give --last a number above {arguments.last}.")


def _entry_row(entry: AuditEntryDocument) -> list[object]:
    who = f"{entry.who} ({entry.actor})" if entry.who else entry.actor
    # The union has the name of every value that is new, old or both.
    changes = [_describe_change(entry, name) for name in entry.details | entry.before]
    return [entry.at, who, entry.account, entry.action, "; ".join(changes)]


def _describe_change(entry: AuditEntryDocument, name: str) -> str:
    """Return a text such as `plan: default -> business`, or `plan: business` if there was no old value."""
    new_value = _as_text(entry.details.get(name))
    if name not in entry.before:
        return f"{name}: {new_value}"
    return f"{name}: {_as_text(entry.before[name])} -> {new_value}"


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list):
        return " ".join(value) or "none"
    return str(value or "none")
