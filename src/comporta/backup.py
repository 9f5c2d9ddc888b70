"""A store's counters and records as a file: JSON lines between a header and a checksum."""

import hashlib
import shutil
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from typing import IO, Annotated, Literal

from msgspec import DecodeError, Meta, Struct, json

from comporta.accounts import blocks, deletion, merging
from comporta.accounts.formats import format_mark
from comporta.accounts.ledger_merging import LedgerMerge, is_ledger, is_receipt
from comporta.accounts.registry import logged, new_tag
from comporta.engine.identity.records import (
    ACCOUNT_INDEX,
    DELETED_ACCOUNTS,
    Account,
    AuditEntry,
    record_name,
    revised,
    split_name,
)
from comporta.errors import ComportaError, StoreUnavailable
from comporta.operations import ABSENT, FOREVER, UNBOUNDED, Advance, Change, Get, Operation, Put
from comporta.stores import Store
from comporta.stores.base import FORMAT_RECORD, FORMAT_VERSION, PING, require_known_format

# One write must end well within the store's timeout.
_BATCH_ENTRIES = 200
_BATCH_BYTES = 1_000_000
_AUDITED = (
    "suspended",
    "expires_at",
    "revoked_at",
    "plan",
    "limit",
    "limits",
    "quotas",
    "timezone",
    "billing_day",
)

_Name = Annotated[str, Meta(pattern=r"^\{[0-9a-f]{3}\}")]
_Whole = Annotated[int, Meta(ge=0, le=UNBOUNDED)]


class BackupError(ComportaError):
    """A backup cannot be written or loaded."""


class Contents(Struct):
    accounts: int = 0
    counters: int = 0
    records: int = 0


class _Header(Struct):
    backup: Literal["comporta"]
    format: Annotated[int, Meta(ge=1)]


class _Counter(Struct, tag="counter"):
    name: _Name
    value: _Whole
    expires_at: _Whole


class _Record(Struct, tag="record"):
    name: _Name
    tag: Annotated[str, Meta(min_length=1)]
    value: str
    expires_at: _Whole


class _End(Struct, tag="end"):
    sha256: str  # of every line before this one


_Entry = _Counter | _Record
_decode_line = json.Decoder(_Counter | _Record | _End).decode


def write_backup(store: Store, file: IO[bytes]) -> Contents:
    digest, contents = hashlib.sha256(), Contents()

    def write(item: Struct) -> None:
        line = json.encode(item) + b"\n"
        digest.update(line)
        file.write(line)

    write(_Header("comporta", FORMAT_VERSION))
    entries = (_as_entry(each) for each in store.dump() if each.name != FORMAT_RECORD)
    for entry in _unexpired(entries, store, contents):
        write(entry)
    write(_End(digest.hexdigest()))
    return contents


def load_backup(store: Store, file: IO[bytes], *, merge: bool = False) -> Contents:
    """Add a backup to a store. A counter keeps the higher value.

    A record that is there stays, but for what `merging` gives it of the backup's.
    """
    store.require_durability()
    if not merge and next(store.names(ACCOUNT_INDEX, page=1), None):
        raise BackupError("The store already has accounts. To add the backup to them, use --merge.")
    contents = Contents()
    with tempfile.TemporaryFile() as copy:  # a pipe cannot be read twice, and a file could change
        shutil.copyfileobj(file, copy)
        for _ in _read(copy):  # all of it is checked before any is believed
            pass
        try:
            _load(store, copy, merge, contents)
            store.apply(Change(PING.operations, durable=True))  # one sync for all
        except StoreUnavailable as error:
            raise BackupError(
                f"The import stopped part of the way. Run it again with --merge. {error}"
            ) from error
    return contents


def _load(store: Store, file: IO[bytes], merge: bool, contents: Contents) -> None:
    """Accounts go first, since ledgers follow their calendars. The order of the rest is `LedgerMerge`'s."""
    receipts: set[str] = set()
    deletions, ledgers, lifted = _Deletions(store), LedgerMerge(store, receipts), blocks.lifted(store)
    for entry in _read(file):
        deletions.notice(entry)
        if is_receipt(entry.name):
            receipts.add(entry.name)
        elif isinstance(entry, _Record) and is_ledger(entry.name):
            ledgers.notice_ledger(entry.name, entry.value, in_backup=True)
            contents.records += 1
    for stored in store.dump() if merge else ():
        if isinstance(stored, Put) and is_ledger(stored.name):
            ledgers.notice_ledger(stored.name, stored.value, in_backup=False)
    deletions.carry_out()

    def accounts() -> Iterator[_Entry]:
        for entry in _read(file):
            if isinstance(entry, _Counter):
                ledgers.notice_counter(_raising(entry))
            elif _is_account(entry.name):
                yield entry

    def add(entries: Iterable[_Entry]) -> None:
        kept = (each for each in entries if deletions.spares(each) and each.name not in lifted)
        for batch in _batches(_unexpired(kept, store, contents)):
            _add(store, batch, merge)

    add(accounts())
    ledgers.carry_out()
    add(each for each in _read(file) if not (_is_account(each.name) or is_ledger(each.name)))


def _is_account(name: str) -> bool:
    return name.endswith(":record") and split_name(name)[1] == "record"


def _raising(counter: _Counter) -> Advance:
    return Advance(counter.name, counter.value, 0, UNBOUNDED, counter.expires_at)


class _Deletions:
    """Accounts that were deleted on one side, and that the other side still has."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_store = {each.name: each.deleted_at or 0 for each in deletion.deleted_accounts(store)}
        self._in_backup: dict[str, float] = {}

    def notice(self, entry: _Entry) -> None:
        if not isinstance(entry, _Record):
            return
        if entry.name.startswith(DELETED_ACCOUNTS):
            deleted = json.decode(entry.value, type=Account)
            self._in_backup[deleted.name] = deleted.deleted_at or 0
        elif self._in_store and split_name(entry.name)[1] == "record":
            account = json.decode(entry.value, type=Account)
            if account.name in self._in_store and account.created_at > self._in_store[account.name]:
                self._in_backup.setdefault(account.name, self._in_store[account.name])  # it was made again

    def carry_out(self) -> None:
        """Delete from the store what the backup knows to be deleted."""
        store, now = self._store, self._store.now()
        names = {
            name
            for name, deleted_at in self._in_backup.items()
            if deleted_at > self._in_store.get(name, 0)
            for value in store.values([record_name(name)])
            if json.decode(value, type=Account).created_at <= deleted_at
        }
        if names:
            deletion.empty_accounts(store, names)
        for name in names:
            entry = logged(AuditEntry(now, "import", "account.delete", name, {}))
            store.apply(Change([*deletion.unlisting(name), revised(name, now), entry], replicated=True))

    def spares(self, entry: _Entry) -> bool:
        """False for a record that would undo a deletion in the store."""
        if not self._in_store or not isinstance(entry, _Record):
            return True
        account, record = split_name(entry.name)
        if entry.tag == "pointer":
            account = entry.value
        elif entry.name.startswith(ACCOUNT_INDEX):
            account = entry.name.removeprefix(ACCOUNT_INDEX)
        if account is None or deletion.outlives_account(record):
            return True
        return self._in_store.get(account, 0) <= self._in_backup.get(account, 0)


def _as_entry(dumped: Advance | Put) -> _Entry:
    if isinstance(dumped, Advance):
        return _Counter(dumped.name, dumped.floor, dumped.expires_at)
    return _Record(dumped.name, dumped.tag, dumped.value, dumped.expires_at)


def _unexpired(entries: Iterable[_Entry], store: Store, contents: Contents) -> Iterator[_Entry]:
    """Those that have not expired, counted in `contents` as they pass."""
    for entry in entries:
        if not FOREVER < entry.expires_at <= store.now():
            contents.accounts += entry.name.startswith(ACCOUNT_INDEX)
            contents.counters += isinstance(entry, _Counter)
            contents.records += isinstance(entry, _Record)
            yield entry


def _read(file: IO[bytes]) -> Iterator[_Entry]:
    file.seek(0)
    first = _as_exported(file.readline(4096).removeprefix(BOM_UTF8))
    try:
        header = json.decode(first, type=_Header)
    except (DecodeError, UnicodeDecodeError):
        raise BackupError("This is not a backup from `comporta export`. Nothing was imported.") from None
    require_known_format(header.format, "This backup")
    digest = hashlib.sha256(first)
    for number, line in enumerate(map(_as_exported, file), 2):
        if line.isspace():
            continue
        try:
            entry = _decode_line(line)
        except (DecodeError, UnicodeDecodeError):
            raise BackupError(
                f"The backup is damaged or cut short at line {number}. Nothing was imported."
            ) from None
        if isinstance(entry, _End):
            if entry.sha256 != digest.hexdigest() or not all(rest.isspace() for rest in file):
                raise BackupError("The backup does not match its checksum. Nothing was imported.")
            return
        digest.update(line)
        yield entry
    raise BackupError("The backup is cut short: it has no last line. Nothing was imported.")


def _as_exported(line: bytes) -> bytes:
    """Windows, Git and editors change line ends. JSON never has white space at the end of a line."""
    return line.rstrip() + b"\n"


def _batches(entries: Iterable[_Entry]) -> Iterator[list[Operation]]:
    batch: dict[str, Operation] = {}  # by name, since a scan of Redis may give one twice
    size = 0
    for entry in entries:
        if isinstance(entry, _Counter):
            batch[entry.name] = _raising(entry)
        else:
            batch[entry.name] = Put(entry.name, ABSENT, entry.tag, entry.value, entry.expires_at)
            size += len(entry.value)
        if len(batch) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
            yield list(batch.values())
            batch, size = {}, 0
    yield list(batch.values())


def _add(store: Store, operations: list[Operation], merge: bool) -> None:
    puts = [each for each in operations if isinstance(each, Put)]
    backed_up = {put.name: put.value for put in puts}
    while True:
        seen = store.apply(Change([Get(put.name) for put in puts])).seen if puts and merge else []
        stored = {put.name: record for put, record in zip(puts, seen, strict=False) if record}
        changes = [each for each in operations if each.name not in stored]
        notices: list[Operation] = []
        for name, (tag, value) in stored.items():
            if (result := merging.merged(name, value, backed_up[name])) is not None:
                changes.append(Put(name, tag, new_tag(), result))
                notices.append(_logged_merge(name, value, result, store.now()))
        if merge:  # workers may remember these accounts as they were
            accounts = {split_name(each.name)[0] for each in changes if merging.decides_access(each.name)}
            revisions = {
                each.name: each for each in (revised(name, store.now()) for name in accounts if name)
            }
            changes = [*(each for each in changes if each.name not in revisions), *revisions.values()]
        changes += format_mark(changes)
        if not changes or store.apply(Change([*changes, *notices], replicated=bool(notices))).applied:
            return
        merge = True  # something is there after all


def _logged_merge(name: str, old: str, new: str, now: float) -> Put:
    before, after = json.decode(old), json.decode(new)
    changed = [each for each in _AUDITED if before.get(each) != after.get(each)]
    account = split_name(name)[0]
    details = {each: after[each] for each in ("id" if account else "name", *changed) if each in after}
    return logged(
        AuditEntry(
            now,
            "import",
            "backup.merge",
            account or "",
            details,
            {each: before.get(each) for each in changed},
        )
    )
