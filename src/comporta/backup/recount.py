"""After an import, works out each month's counters again from the counters of its days.

An import keeps the higher value of each counter, which is right for a day but not for a month. Say the backup
has 10 on the 1st, and the store has 5 on the 2nd. The month's counter would become 10, but must be 15.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, date, timedelta

from msgspec import json, structs

from comporta.accounts import loading
from comporta.accounts.model import Account
from comporta.accounts.revisions import unchanged
from comporta.backup.earlier_months import billing_changes_of
from comporta.backup.file import BackupEntry, BackupError, CounterEntry, RecordEntry
from comporta.backup.merging_books import utc_day
from comporta.billing import quota_index
from comporta.billing.days import KEPT_DAYS, LONGEST_MONTH_DAYS, DaySpans, day_counter_in
from comporta.billing.ledger import decode_ledgers, saving
from comporta.billing.merging import merged, recounting
from comporta.policy.calendar import DAY, Calendar
from comporta.stores import Store
from comporta.stores.flows import StoreFlow, read_together, run, run_in_batches
from comporta.stores.operations import ABSENT, Change, Get, Operation, Put, as_record_value, new_tag
from comporta.stores.stored_names import (
    DELETED_ACCOUNTS,
    account_record_name,
    account_subject,
    is_account_record,
    is_ledgers_record,
    is_quota_counter,
    quota_counters_of,
    recount_mark_name,
    split_name,
    subject_of_ledgers,
)

_ACCOUNTS_AT_ONCE = 20

_SpansByQuota = dict[str, tuple[date, date]]  # The first and the last day to count again, by quota.


def recount_marks(writes: Iterable[Operation]) -> list[Operation]:
    """Returns a *mark* for each account whose bills these writes may change.

    A mark is a record which says that the account's months must be counted again. A merge stores the marks
    together with the writes. So if the import is cut short, the next import still knows which accounts to
    count again.
    """
    accounts = set()
    for write in writes:
        name = write.name
        account, _ = split_name(name)
        changes_bills = is_quota_counter(name) or is_account_record(name) or is_ledgers_record(name)
        if account is not None and changes_bills:
            accounts.add(account)
        elif write.name.startswith(DELETED_ACCOUNTS):
            accounts.add(write.name.removeprefix(DELETED_ACCOUNTS))
    return [Put(recount_mark_name(account), expected=None, tag="recount") for account in sorted(accounts)]


class Recount:
    """Learns from a backup which months to count again, and then counts them.

    An import first passes every entry to `notice`. Once it has stored the entries, it calls `count_again`.
    """

    def __init__(self, store: Store, merge: bool) -> None:
        self._store = store
        self._merge = merge
        self._today = utc_day(store.now())
        self._oldest_kept_day = self._today - KEPT_DAYS * DAY
        self._days_by_subject: defaultdict[str, DaySpans] = defaultdict(DaySpans)
        self._merged_accounts: dict[str, Account] = {}  # The backup's copy of each, by name.
        self._may_bring_other_months: set[str] = set()  # The merge may give these accounts a new billing day.
        self._units_in_backup: quota_index.Units = {}
        self._billed_quotas: set[str] = set()  # The quotas that have live use or credits in the backup.
        self._billed_subjects: set[str] = set()  # The subjects that have live use in the backup.

    def notice(self, entry: BackupEntry) -> None:
        """Learns from one entry of the backup: a day's counter, ledgers, an account, or a quota's unit."""
        if isinstance(entry, CounterEntry):
            self._notice_counter(entry)
        elif is_ledgers_record(entry.name):
            self._notice_ledgers(entry)
        elif self._merge and (entry.name.startswith(DELETED_ACCOUNTS) or is_account_record(entry.name)):
            self._notice_account(json.decode(entry.value, type=Account))
        else:
            self._units_in_backup |= quota_index.unit_in(entry.name, entry.tag, entry.value)

    def _notice_counter(self, entry: CounterEntry) -> None:
        # A day with terms and no use matters too, since the store may have use on that day.
        if counter := day_counter_in(entry.name):
            self._days_by_subject[counter.subject].add(counter.quota, counter.day)
            if entry.value and counter.is_use and counter.subject.endswith(":live:"):
                self._billed_quotas.add(counter.quota)
                self._billed_subjects.add(counter.subject)

    def _notice_ledgers(self, entry: RecordEntry) -> None:
        # The subject is listed even if it has no days, so that `count_again` visits its account.
        self._days_by_subject.setdefault(subject_of_ledgers(entry.name), DaySpans())
        ledgers = decode_ledgers(entry.value)
        self._billed_quotas.update(quota for quota, ledger in ledgers.items() if ledger.grants)

    def _notice_account(self, account: Account) -> None:
        # A name may have both a live account and an earlier, deleted one. The live one has its months.
        if not (account.deleted_at and account.name in self._merged_accounts):
            self._merged_accounts[account.name] = account
        if account.deleted_at or account.billing_day != 1 or account.billing_changes:
            self._may_bring_other_months.add(account.name)

    def require_same_units(self) -> None:
        """Refuses the import if a quota counts, say, tokens in the backup and requests in the store."""
        units_in_store, recorded_quotas = run(quota_index.read_units({}), self._store)
        # A difference matters only if the backup has something to bill, and both sides record the unit.
        for quota in self._billed_quotas & recorded_quotas & self._units_in_backup.keys():
            if units_in_store[quota] != self._units_in_backup[quota]:
                raise BackupError(
                    f"The quota {quota} counts {self._units_in_backup[quota] or 'requests'} in the backup,"
                    f" and {units_in_store[quota] or 'requests'} in the store. Nothing was imported. Give the"
                    " policy's quota a new name, and import into a new store."
                )

    def count_again(self) -> None:
        """Corrects the months of each account that has days or ledgers in the backup, or was merged."""
        units, _ = run(quota_index.read_units({}), self._store)
        all_kept_days = dict.fromkeys(units, (self._oldest_kept_day, self._today + DAY))
        accounts_with_spans = [account or "" for account, _ in map(split_name, self._days_by_subject)]
        names = dict.fromkeys([*accounts_with_spans, *self._merged_accounts])  # This drops repeats.
        flows = (self._recount_account(name, all_kept_days) for name in names if loading.is_recordable(name))
        run_in_batches(flows, self._store.apply_each, _ACCOUNTS_AT_ONCE)

    def _recount_account(self, name: str, all_kept_days: _SpansByQuota) -> StoreFlow[None]:
        """Counts one account's months again and removes its mark. Starts over if the account changes.

        A merge leaves a *mark* on each account whose bills it may have changed.
        """
        while True:
            reply = yield Change([Get(recount_mark_name(name)), *loading.reads_of(name)])
            mark, *account_reads = reply.seen
            if self._merge and not mark:  # The merge changed nothing that this account's bills depend on.
                return
            stored = loading.stored_in(account_reads)
            operations: list[Operation] = []
            account = yield from loading.account_or_deleted(name, stored)
            if account:
                if mark and (continued := self._with_months_of_backup(account)) != account:
                    account = continued
                    operations.append(_saving_account(account, stored.tag))
                # If the merge has moved the account's months, even those with no day in the backup change.
                months_may_move = mark and (account.billing_changes or name in self._may_bring_other_months)
                for sandbox in (False, True):
                    subject = account_subject(name, sandbox)
                    spans: _SpansByQuota = self._days_by_subject.get(subject, {})
                    if months_may_move:
                        spans = spans | all_kept_days
                    operations += yield from self._correct_months(subject, account, spans)
                    if mark:  # The stored bills of closed months may not count what the merge added.
                        operations += self._reopen_closed_months(subject, stored, sandbox)
            if mark:
                operations.append(Put(recount_mark_name(name), expected=None, tag=ABSENT))
            # After a merge, a new revision makes each worker work out the account's ceilings again.
            operations.append(unchanged(name, stored.revision, then_revised=bool(mark)))
            if (yield Change(operations)).applied:
                return

    def _with_months_of_backup(self, account: Account) -> Account:
        """The account, with the months that it had in the backup.

        Merging two live records already does this. But a deleted account has a record under another name,
        so that merge never sees it.
        """
        in_backup = self._merged_accounts.get(account.name)
        # With no use, the backup's account may be a namesake that had nothing to pass on.
        if not (in_backup and account_subject(account.name) in self._billed_subjects):
            return account
        return structs.replace(account, billing_changes=billing_changes_of(account, older=in_backup))

    def _reopen_closed_months(
        self, subject: str, stored: loading.StoredAccount, sandbox: bool
    ) -> list[Operation]:
        """Returns the write that drops the subject's closings, which the merged facts may have made wrong."""
        tag, ledgers = stored.ledgers(sandbox)
        # Merging with an empty side adds no fact. It only drops the closings that can be worked out again.
        reopened = merged(ledgers, {}, self._today)
        return [] if reopened == ledgers else [saving(subject, tag, reopened)]

    def _correct_months(
        self, subject: str, account: Account, spans: _SpansByQuota
    ) -> StoreFlow[list[Operation]]:
        """Returns the writes that make each month in the spans agree with its days."""
        # We only ask which dates a month holds, so the time zone does not matter.
        calendar = Calendar(UTC, account.billing_day, account.billing_changes)
        # If the billing day has changed, the backup may have counted a day in an earlier month than the one
        # that holds the day now. So the count starts a month sooner.
        margin = LONGEST_MONTH_DAYS * DAY if account.billing_changes else timedelta()
        flows = []
        for quota, (first_day, last_day) in spans.items():
            counters = quota_counters_of(subject, quota)
            for month_start, _ in calendar.months(first_day - margin, last_day):
                if month_start >= self._oldest_kept_day:  # An older month may have lost some of its days.
                    flows.append(recounting(counters, calendar, month_start, self._today))
        writes_by_month = yield from read_together(flows)
        return [write for writes in writes_by_month for write in writes]


def _saving_account(account: Account, tag_of_live_record: str) -> Put:
    value = as_record_value(account)
    if account.deleted_at:
        return Put(DELETED_ACCOUNTS + account.name, None, new_tag(), value)
    return Put(account_record_name(account.name), tag_of_live_record, new_tag(), value)
