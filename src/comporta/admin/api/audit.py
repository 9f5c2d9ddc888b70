"""The endpoint that reads the audit log."""

from itertools import islice
from typing import Annotated

from msgspec import Meta, Struct

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import PageQuery
from comporta.documents.audit import AuditEntryDocument, audit_entry_document
from comporta.gate import Gate
from comporta.management.audit_log import search_audit_log

endpoints = EndpointGroup()


class AuditQuery(PageQuery):
    account: (
        Annotated[str, Meta(description="A name or a part of one, whatever its letter case and accents.")]
        | None
    ) = None


class AuditPage(Struct):
    """If the query's `account` is no exact name, `hint` says which accounts were found, or why none was."""

    entries: list[AuditEntryDocument]
    next: str | None
    hint: str | None


@endpoints.route("GET /api/audit")
def read_audit_log(gate: Gate, query: AuditQuery) -> AuditPage:
    """List the changes to accounts, API keys and admin tokens, newest first."""
    search = search_audit_log(gate.store, query.account, query.after)
    # One entry more than the limit is read, to learn whether there is a next page.
    cursors_and_entries = list(islice(search.entries, query.limit + 1))
    page = cursors_and_entries[: query.limit]
    next_cursor = None
    if len(cursors_and_entries) > query.limit:
        next_cursor, _ = page[-1]
    return AuditPage(
        entries=[audit_entry_document(entry) for _, entry in page], next=next_cursor, hint=search.hint
    )
