"""Reads an account with all that decides its allowances, and creates one that is missing."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from zlib import crc32

from msgspec import json, structs

from comporta.accounts import stated
from comporta.accounts.api_key_secrets import is_api_key_id
from comporta.accounts.caller import MAX_ACCOUNT_NAME, Caller
from comporta.accounts.entitlements import with_extras
from comporta.accounts.model import Account, ApiKey
from comporta.accounts.principals import Principal
from comporta.accounts.revisions import revised
from comporta.accounts.stated import NOTHING_STATED, LastStated, StatedOverrides
from comporta.accounts.terms import Via, calendar_of, new_account, principal_for
from comporta.billing import days, quota_index
from comporta.billing.bill import Terms
from comporta.billing.books import Book
from comporta.billing.closing import is_due
from comporta.billing.ledger import Ledger, Ledgers, ledgers_in
from comporta.billing.standing import has_only_its_plan, read_standing
from comporta.errors import AccountError, AccountExists
from comporta.policy import Policy
from comporta.stores.flows import StoreFlow, read_together
from comporta.stores.operations import ABSENT, Advance, Change, Get, Operation, Put, new_tag
from comporta.stores.stored_names import (
    ACCOUNT_INDEX,
    DELETED_ACCOUNTS,
    account_record_name,
    account_subject,
    api_keys_collection,
    last_overage_name,
    last_used_name,
    ledgers_name,
    revision_name,
    stated_overrides_name,
    stated_plan_name,
)

# The daily reloads of accounts are spread over this many seconds after midnight, to avoid a rush of reads.
_RELOADS_SPREAD_OVER = 3600

# A name can be stored unless it holds half of a surrogate pair, which UTF-8 cannot encode.
is_recordable = re.compile(r"[^\ud800-\udfff]+").fullmatch
decode_account = json.Decoder(Account).decode
_decode_api_key = json.Decoder(ApiKey).decode


class StoredAccount(NamedTuple):
    """What the store has for one account name, read in one trip."""

    revision: int
    account: Account | None  # None if the account was never created, or has been deleted.
    tag: str  # The tag of the account's record, which a change to that record must expect.
    last: LastStated  # The plan and the overrides that the application last stated.
    last_overage: int  # The last day, as an ordinal, on which any plan of the account had overage.
    # Each of the next two is a record as `Get` saw it: `[tag, value]`, or False if there is none.
    live_ledgers_record: list[str] | bool
    sandbox_ledgers_record: list[str] | bool

    def ledgers(self, sandbox: bool) -> tuple[str, Ledgers]:
        """Returns the tag that a change to the live or sandbox ledgers must expect, and those ledgers."""
        return ledgers_in(self.sandbox_ledgers_record if sandbox else self.live_ledgers_record)


class NameIsTaken(AccountExists):
    """A deleted account still has use or credits on record, which a new owner of its name would inherit."""

    def __init__(self, deleted: Account) -> None:
        super().__init__(
            f"The deleted account {deleted.name!r} still has use or credits on record, so its name cannot be"
            " used again. To bring it back, run `comporta accounts restore NAME`."
        )
        self.deleted = deleted


def reads_of(account: str) -> list[Operation]:
    """The operations that read an account. Pass their reply to `stored_in`."""
    live = account_subject(account)
    return [
        *_reads_without_books(account),
        Advance(last_overage_name(live)),
        Get(ledgers_name(live)),
        Get(ledgers_name(account_subject(account, sandbox=True))),
    ]


def _reads_without_books(account: str) -> list[Operation]:
    return [
        Advance(revision_name(account)),
        Get(account_record_name(account)),
        Get(stated_plan_name(account)),
        Get(stated_overrides_name(account)),
    ]


# Stands in for the reply to the last three operations of `reads_of`, when they were not sent. It means no
# overage, no live ledgers and no sandbox ledgers.
_NO_BOOKS = (0, False, False)


def stored_in(seen: Sequence[Any]) -> StoredAccount:
    """Decodes the store's reply to `reads_of`."""
    revision, record, plan, overrides, last_overage, live_ledgers, sandbox_ledgers = seen
    return StoredAccount(
        revision=revision,
        account=decode_account(record[1]) if record else None,
        tag=record[0] if record else ABSENT,
        last=stated.last_stated_in(plan, overrides),
        last_overage=last_overage,
        live_ledgers_record=live_ledgers,
        sandbox_ledgers_record=sandbox_ledgers,
    )


def read_stored(account: str) -> StoreFlow[StoredAccount]:
    return stored_in((yield Change(reads_of(account))).seen)


def reads_of_api_key(account: str, api_key_id: str) -> list[Operation]:
    """The two operations that read an API key. Pass their reply to `api_key_in`."""
    return [Get(api_keys_collection(account) + api_key_id), Get(last_used_name(account, api_key_id))]


def api_key_in(record: list[str] | bool, last_use: list[str] | bool) -> ApiKey | None:
    if not isinstance(record, list):
        return None
    api_key = _decode_api_key(record[1])
    if isinstance(last_use, list):
        api_key.last_used_at = int(last_use[1])
    return api_key


def read_with_api_key(account: str, api_key_id: str | None) -> StoreFlow[tuple[StoredAccount, ApiKey | None]]:
    """Reads an account, and in the same trip its API key with this id, if it has one."""
    if not is_api_key_id(str(api_key_id)):  # An application may put an id of its own in a `Caller`.
        return (yield from read_stored(account)), None
    reads = [*reads_of(account), *reads_of_api_key(account, str(api_key_id))]
    *of_account, record, last_use = (yield Change(reads)).seen
    return stored_in(of_account), api_key_in(record, last_use)


def read_without_books(
    account: str, counters: Sequence[str]
) -> StoreFlow[tuple[StoredAccount, dict[str, int]]]:
    """Reads an account without its ledgers, and the values of `counters` in the same trip.

    Ledgers can be large, and after an outage a worker reads thousands of accounts.
    """
    reads = _reads_without_books(account)
    seen = (yield Change([*reads, *map(Advance, counters)], peek=True)).seen
    of_account, of_counters = seen[: len(reads)], seen[len(reads) :]
    return stored_in([*of_account, *_NO_BOOKS]), dict(zip(counters, of_counters, strict=True))


def read_deleted(account: str) -> StoreFlow[Account | None]:
    """The account as it was when it was last deleted, or None if it never was."""
    (record,) = (yield Change([Get(DELETED_ACCOUNTS + account)])).seen
    return decode_account(record[1]) if record else None


def account_or_deleted(name: str, stored: StoredAccount) -> StoreFlow[Account | None]:
    """The account in `stored`, or else its deleted record. A deleted account is still billed for its use."""
    # A name that cannot be stored has no deleted record, so we do not look for one.
    if stored.account or not is_recordable(name):
        return stored.account
    return (yield from read_deleted(name))


def require_free_name(policy: Policy, name: str, now: float) -> StoreFlow[None]:
    """Raises NameIsTaken if a deleted account of this name still has use or credits on record."""
    deleted = yield from read_deleted(name)
    if deleted is None:
        return
    calendar = calendar_of(policy, deleted)
    quotas, _ = yield from quota_index.read_units(policy.quota_units)
    for sandbox in (False, True):
        subject = account_subject(name, sandbox)
        if (yield from quota_index.has_facts(subject, calendar, quotas, now)):
            raise NameIsTaken(deleted)


def creating(account: Account, last: LastStated = NOTHING_STATED) -> list[Operation]:
    """The operations that create an account. They fail if it exists."""
    # The index and the record may be on different shards, so a failure can leave just one of them written.
    # The index comes first, because a listed name that has no record does no harm.
    return [
        Put(ACCOUNT_INDEX + account.name, None, "listed"),
        Put(account_record_name(account.name), ABSENT, new_tag(), json.encode(account).decode()),
        *stated.stating(account.name, last),
    ]


def read_or_create(
    policy: Policy, caller: Caller, via: Via, now: float
) -> StoreFlow[tuple[StoredAccount, Account]]:
    """Reads the caller's account, and first creates it if it is missing. It may raise NameIsTaken.

    This is the only way in which a request or a job writes an account's own record.
    """
    name = str(caller.account)
    while True:  # After our write we read again, because another worker may have created the account first.
        stored = yield from read_stored(name)
        if stored.account:
            return stored, stored.account
        if len(name) > MAX_ACCOUNT_NAME or not is_recordable(name):
            raise AccountError(f"An account's name is text of up to {MAX_ACCOUNT_NAME} characters.")
        yield from require_free_name(policy, name, now)
        account = new_account(policy, caller, now)
        last = as_stated_by(policy, caller, via)
        # We call this only as a check. It raises if the caller states a bad rate, before we store that rate.
        principal_for(policy, account, last, caller, via, now)
        yield Change([*creating(account, last), revised(name, now)])


def as_stated_by(policy: Policy, caller: Caller, via: Via) -> LastStated:
    """What the caller states, in the form in which we store it."""
    overrides = StatedOverrides(caller.limit, dict(caller.quotas) if caller.quotas else None)
    if not caller.plan:
        return LastStated("", overrides)
    return LastStated(policy.plan(caller.plan).name, overrides, by_job=via == "job")


def books_of(principal: Principal, ledgers: Ledgers) -> list[Book]:
    """The principal's book for each of the policy's quotas."""
    calendar = principal.entitlements.calendar
    return [
        Book(principal.subject, name, calendar, ledgers.get(name) or Ledger())
        for name in principal.entitlements.quotas
    ]


class WithBooks(NamedTuple):
    """What `with_books` found."""

    principal: Principal  # The principal, with its quotas raised by its credits, overage and resets.
    noting: list[Operation]  # The operations that put today's terms on record.
    closing_is_due: bool  # Whether the account has a final month to close.


def with_books(
    principal: Principal, stored: StoredAccount, other_terms: Sequence[tuple[str, Terms]], now: float
) -> StoreFlow[WithBooks]:
    """Raises each of the principal's quotas to the ceiling that its credits, overage and resets allow.

    A *ceiling* is the most that a quota's counter may reach in this period. `other_terms` are any other terms
    that the account has had today, such as those of an override that ended this morning.

    This writes nothing. For an account with no credits, overage or resets, it reads nothing either.
    """
    entitlements = principal.entitlements
    if not entitlements.quotas:
        return WithBooks(principal, noting=[], closing_is_due=False)
    calendar = entitlements.calendar
    today = calendar.date_at(now)
    _, ledgers = stored.ledgers(entitlements.sandbox)
    todays_terms = [*entitlements.billed_terms, *other_terms]
    # The principal's next decision will carry these operations, which put today's terms on record.
    noting: list[Operation] = [
        *days.raising(principal.subject, days.counters_on(calendar, today), todays_terms)
    ]

    # A quota's *standing* is its bill so far. We read it only if the ceiling may differ from the plan's
    # amount. The sandbox is not billed, so the account's last day with overage does not affect it.
    last_overage = 0 if entitlements.sandbox else stored.last_overage
    reads = [
        read_standing(book, now, principal.quota(book.quota).rate.span.unit)
        for book in books_of(principal, ledgers)
        if not has_only_its_plan(book, principal.quota(book.quota), last_overage, today)
    ]
    standings = yield from read_together(reads)
    extras = []  # Each quota's name, with how far its ceiling is above its included amount.
    for standing in standings:
        quota = principal.quota(standing.book.quota)
        ceiling = standing.ceiling(quota, best_of(other_terms, quota.name))
        extras.append((quota.name, ceiling.amount - quota.count))
        noting += ceiling.noting
        # A cached principal must not outlast any of its ceilings.
        principal = principal.ending_by(ceiling.holds_until)
    if extras:
        principal = structs.replace(principal, entitlements=with_extras(entitlements, tuple(extras)))
    if extras or principal.policy.has_overage:
        principal = principal.ending_by(_daily_reload_at(principal, now))

    closing_is_due = any(is_due(ledger, calendar, now) for ledger in ledgers.values())
    return WithBooks(principal, noting, closing_is_due)


def _daily_reload_at(principal: Principal, now: float) -> float:
    """A time soon after midnight at which to work out the principal's ceilings again.

    If the account also makes requests on another plan today, its ceiling may be higher tomorrow. Such
    requests never lower the ceiling, so it is safe to reload a little after midnight.
    """
    delay = crc32(principal.subject.encode()) % _RELOADS_SPREAD_OVER
    return principal.entitlements.calendar.period_at(now, "day").ends_at + delay


def best_of(terms: Sequence[tuple[str, Terms]], quota: str) -> Terms:
    """The best of the terms that are listed for one quota."""
    best = Terms()
    for name, listed in terms:
        if name == quota:
            best = best.with_better_of(listed)
    return best
