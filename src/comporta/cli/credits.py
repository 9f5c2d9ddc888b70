"""`comporta credits`."""

from argparse import Namespace
from collections.abc import Iterable

from comporta.accounts.terms import calendar_of
from comporta.cli.common import (
    members_of,
    open_gate,
    print_document,
    print_documents,
    print_json,
    print_table,
    tell,
)
from comporta.cli.option_values import read_timestamp
from comporta.documents.credits import CreditDocument, credit_document


def add_credits(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        expires_at = None
        if arguments.expires is not None:
            # Use is billed by days in the account's time zone, so the expiry is read in that zone too.
            zone = calendar_of(gate.policy, gate.accounts.get(arguments.account)).zone
            expires_at = read_timestamp("--expires", arguments.expires, gate, zone)
        credit, is_new = gate.credits.add(
            arguments.account,
            arguments.quota,
            arguments.amount,
            expires_at=expires_at,
            id=arguments.id,
            reason=arguments.reason,
        )
        for look_alike in gate.credits.look_alikes(arguments.account, credit.id):
            tell(f"{credit.id!r} looks like {look_alike!r}, which is another credit of this account.")
    if not is_new:
        tell(f"{credit.id} was added before, so nothing has changed.")
    document = credit_document(credit)
    if arguments.json:
        print_json(members_of(document) | {"new": is_new})
    else:
        _print_credit_table([document])


def void_credit(arguments: Namespace) -> None:
    with open_gate(arguments) as gate:
        credit = gate.credits.void(arguments.account, arguments.id, reason=arguments.reason)
    document = credit_document(credit)
    if arguments.json:
        print_document(document)
    else:
        _print_credit_table([document])


def list_credits(arguments: Namespace) -> None:
    with open_gate(arguments, only_reads=True) as gate:
        documents = [credit_document(credit) for credit in gate.credits.list(arguments.account)]
        account = gate.accounts.get(arguments.account)
        for quota in gate.usage(account.name).quotas:
            # Credits below zero are a debt. The list of credits does not show it, so it is pointed out.
            if quota.credits is not None and quota.credits < 0:
                tell(f"The account owes {-quota.credits} of {quota.name}. Its next credit repays that first.")
    if arguments.json:
        print_documents(documents)
    else:
        _print_credit_table(documents)


def _print_credit_table(credits: Iterable[CreditDocument]) -> None:
    titles = ["id", "quota", "amount", "left", "added", "expires", "state", "lost", "reason"]
    print_table(titles, map(_credit_row, credits))


def _credit_row(credit: CreditDocument) -> list[object]:
    reasons = [reason for reason in (credit.reason, credit.void_reason) if reason]
    return [
        credit.id,
        credit.quota,
        credit.amount,
        credit.left,
        credit.added_at,
        credit.expires_at,
        credit.state,
        credit.lost,
        "; ".join(reasons),
    ]
