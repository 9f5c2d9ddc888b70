"""A store's counters and records as a file: JSON lines between a header and a checksum."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Annotated, Literal

from msgspec import DecodeError, Meta, Struct, json

from comporta.engine.records import ACCOUNT_INDEX
from comporta.errors import ComportaError, StoreUnavailable
from comporta.operations import ABSENT, FOREVER, UNBOUNDED, Advance, Change, Operation, Put
from comporta.stores import Store
from comporta.stores.base import FORMAT_VERSION, PING, require_known_format

# One write must end well within the store's timeout.
_BATCH_ENTRIES = 200
_BATCH_BYTES = 1_000_000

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
    for entry in _living(map(_as_entry, store.dump()), store, contents):
        write(entry)
    write(_End(digest.hexdigest()))
    return contents


def load_backup(store: Store, file: IO[bytes], *, merge: bool = False) -> Contents:
    """Add a backup to a store. A record that is there stays, and a counter keeps the higher value."""
    store.require_durability()
    if not merge and next(store.names(ACCOUNT_INDEX, page=1), None):
        raise BackupError("The store already has accounts. To add the backup to them, use --merge.")
    contents = Contents()
    with tempfile.TemporaryFile() as copy:  # a pipe cannot be read twice, and a file could change
        shutil.copyfileobj(file, copy)
        for _ in _read(copy):  # all of it is checked before any is written
            pass
        try:
            for batch in _batches(_living(_read(copy), store, contents)):
                _add(store, batch)
            store.apply(Change(PING.operations, durable=True))  # one sync for all
        except StoreUnavailable as error:
            raise BackupError(
                f"The import stopped part of the way. Run it again with --merge. {error}"
            ) from error
    return contents


def _as_entry(dumped: Advance | Put) -> _Entry:
    if isinstance(dumped, Advance):
        return _Counter(dumped.name, dumped.floor, dumped.expires_at)
    return _Record(dumped.name, dumped.tag, dumped.value, dumped.expires_at)


def _living(entries: Iterable[_Entry], store: Store, contents: Contents) -> Iterator[_Entry]:
    """Those that have not expired, counted in `contents` as they pass."""
    for entry in entries:
        if not FOREVER < entry.expires_at <= store.now():
            contents.accounts += entry.name.startswith(ACCOUNT_INDEX)
            contents.counters += isinstance(entry, _Counter)
            contents.records += isinstance(entry, _Record)
            yield entry


def _read(file: IO[bytes]) -> Iterator[_Entry]:
    file.seek(0)
    first = file.readline(4096)
    try:
        header = json.decode(first, type=_Header)
    except (DecodeError, UnicodeDecodeError):
        raise BackupError("This is not a backup from `comporta export`. Nothing was imported.") from None
    require_known_format(header.format, "This backup")
    digest = hashlib.sha256(first)
    for number, line in enumerate(file, 2):
        try:
            entry = _decode_line(line)
        except (DecodeError, UnicodeDecodeError):
            raise BackupError(
                f"The backup is damaged or cut short at line {number}. Nothing was imported."
            ) from None
        if isinstance(entry, _End):
            if entry.sha256 != digest.hexdigest() or file.read(1):
                raise BackupError("The backup does not match its checksum. Nothing was imported.")
            return
        digest.update(line)
        yield entry
    raise BackupError("The backup is cut short: it has no last line. Nothing was imported.")


def _batches(entries: Iterable[_Entry]) -> Iterator[list[Operation]]:
    batch: dict[str, Operation] = {}  # by name, since a scan of Redis may give one twice
    size = 0
    for entry in entries:
        if isinstance(entry, _Counter):
            batch[entry.name] = Advance(entry.name, entry.value, 0, UNBOUNDED, entry.expires_at)
        else:
            batch[entry.name] = Put(entry.name, ABSENT, entry.tag, entry.value, entry.expires_at)
            size += len(entry.value)
        if len(batch) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
            yield list(batch.values())
            batch, size = {}, 0
    yield list(batch.values())


def _add(store: Store, operations: list[Operation]) -> None:
    while operations and not (reply := store.apply(Change(operations))).applied:
        looked_at = zip(operations, reply.seen, strict=True)
        operations = [each for each, saw in looked_at if not (isinstance(each, Put) and saw)]
