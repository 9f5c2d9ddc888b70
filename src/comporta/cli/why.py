"""`comporta why`."""

from argparse import Namespace

from comporta.cli.common import iso, open_gate, print_documents, print_table, tell
from comporta.documents.refusals import RefusalsDocument, refusals_document
from comporta.monitoring.refusal_search import RefusalSummary
from comporta.monitoring.refusal_spans import span_in_words

# If the user names no caller, the command shows this many rows of real refusals, and as many of shadow ones.
_MOST_REFUSED = 20

_IN_SHADOW = "The policy is in shadow: its limits and quotas refuse nothing, unless one has shadow = false."
_INCOMPLETE = "There were so many refusals that some were left out. These counts may be too low."


def why(arguments: Namespace) -> None:
    asked = arguments.asked or ""
    # The JSON does not name its span, so a script always gets the same one.
    span = arguments.span or ("1h" if arguments.json else "auto")
    with open_gate(arguments, only_reads=True) as gate:
        report = gate.why(asked, span=span)
        # An address may also be blocked. The origin "unknown" stands for the callers that had no address.
        is_address = report.kind == "origin" and report.name != "unknown"
        blocks = gate.blocks.covering(report.name) if is_address else []
        is_in_shadow = gate.policy.shadow

    if is_in_shadow:
        tell(_IN_SHADOW)
    if report.kind == "account" and report.name != asked:
        tell(f"The account that matches is {report.name!r}.")
    if report.refusals and report.span != "1h":
        tell(f"These are the refusals {span_in_words(report.span)}, counted by the hour.")
    shown = report.refusals if asked else _most_refused(report.refusals)
    documents = [refusals_document(each) for each in shown]
    if arguments.json:
        print_documents(documents)
    elif documents:
        _print_refusals(documents)

    if not documents:
        tell(f"No refusals {span_in_words(report.span)}. {report.hint or ''}".strip())
    if report.span == "1h" and report.kind != "request" and not arguments.span:
        tell("This covers the last hour. For earlier refusals, add --span yesterday or --span 7d.")
    if len(shown) < report.total:
        tell(f"These are the {len(shown)} largest of {report.total:,} counts. Name a caller to see its own.")
    if not report.complete:
        tell(_INCOMPLETE)
    for block in blocks:
        tell(f"{block.network} is blocked until {iso(block.ends_at)}.")


def _most_refused(largest_first: list[RefusalSummary]) -> list[RefusalSummary]:
    """Shadow refusals have a share of their own, so that many of them cannot hide the real ones."""
    real = [each for each in largest_first if not each.shadow]
    shadowed = [each for each in largest_first if each.shadow]
    return sorted(real[:_MOST_REFUSED] + shadowed[:_MOST_REFUSED], key=lambda each: -each.count)


def _print_refusals(documents: list[RefusalsDocument]) -> None:
    """Print a table. It has the columns for cases and for shadow refusals only if some row needs them."""
    titles = ["caller", "outcome", "limit", "route", "case", "code", "count", "since", "last"]
    if not any(each.case for each in documents):
        titles.remove("case")
    if not any(each.shadow for each in documents):
        titles.remove("outcome")
    print_table(titles, ([cells[title] for title in titles] for cells in map(_cells_of, documents)))


def _cells_of(refusals: RefusalsDocument) -> dict[str, object]:
    sandbox_mark = "(sandbox)" if refusals.environment == "sandbox" else None
    caller = " ".join(part for part in (refusals.account, sandbox_mark, refusals.origin) if part)
    return {
        "caller": caller,
        "outcome": "would have been refused" if refusals.shadow else "refused",
        "limit": refusals.limit,
        "route": refusals.route,
        "case": refusals.case,
        "code": refusals.code,
        "count": refusals.count,
        "since": refusals.first_at,
        "last": refusals.last_at,
    }
