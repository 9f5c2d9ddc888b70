"""The one table, how entries are kept in it, and every statement that is sent.

Statements go as text, several to a message, and leave nothing in the session. That suits any pooler, and
the server never holds a lock while half of a message is on its way. Names and values travel as hexadecimal.
"""

import os
from collections.abc import Iterable
from hashlib import sha256
from zlib import crc32

from comporta.stores.base import FORMAT_VERSION, TIMEOUT
from comporta.stores.lease_rows import AFTER_ROW_MARK

# An entry's id is its kind and then its name.
COUNTER, LEASE, RECORD, _SYNC = "c", "l", "r", "s"

OUR_TABLES = {"format": "version", "entries": "id expires_at content long_id"}  # with their columns

_MAX_ID = 1024  # bytes; an index takes no more than 2,700
_ROOM_FOR_ROW_NUMBER = 16
_SEPARATOR = b"\xff"  # not a byte of UTF-8

# Shorter than TIMEOUT, so that those who wait behind a frozen worker are still served.
IDLE_TIMEOUT = 0.5
_ABANDONED_AFTER = 5
_VACUUM_AFTER = 5

_STATUS = (
    "SELECT extract(epoch FROM clock_timestamp()),"
    " CASE WHEN pg_is_in_recovery() THEN 'standby' ELSE current_setting('transaction_read_only') END"
)
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; SET LOCAL jit = off;"
_BEGIN_WRITING = (
    f"{_BEGIN} SET LOCAL synchronous_commit = off; SET LOCAL lock_timeout = {TIMEOUT * 1000:.0f};"
    f" SET LOCAL idle_in_transaction_session_timeout = {IDLE_TIMEOUT * 1000:.0f};"
)

Row = tuple[str, int, bytes]  # kind and name, expires_at, content


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(stored: bytes) -> str:
    return stored.decode("utf-8", "surrogatepass")


def id_of(entry: str) -> bytes:
    whole = entry.encode("utf-8", "surrogatepass")
    return whole if len(whole) <= _MAX_ID else whole[:_MAX_ID] + sha256(whole).digest()


def lease_entry(name: str) -> str:
    """A lease's further rows are found by how their ids start, so a long name is not cut as `id_of` does."""
    if len(to_bytes(name)) < _MAX_ID - _ROOM_FOR_ROW_NUMBER:
        return LEASE + name
    return LEASE + sha256(to_bytes(name)).hexdigest()


def pack_record(tag: str, value: str) -> bytes:
    return to_bytes(tag) + _SEPARATOR + to_bytes(value)


def unpack_record(content: bytes) -> list[str]:
    return [to_text(part) for part in content.split(_SEPARATOR)]


def _bytes(value: bytes) -> str:
    return f"decode('{value.hex()}', 'hex')"


def _byte_array(values: Iterable[bytes]) -> str:
    # Dollar quotes, because what a backslash means between plain ones depends on a setting.
    joined = r",\\x".join([value.hex() for value in values])
    return rf"$${{\\x{joined}}}$$::bytea[]"


def _number_array(numbers: Iterable[int]) -> str:
    return f"'{{{','.join(map(str, numbers))}}}'::bigint[]"


class Schema:
    def __init__(self, name: str) -> None:
        self._name, self._entries = name, f'"{name}".entries'
        self._mark = f"/* comporta {name} */"
        self._lock_space = (crc32(self._mark.encode()) >> 1) << 32

    def describe(self) -> str:
        """The time, whether the server is read-only, and whether the schema exists. Then two more columns.

        One is JSON with the columns of whatever has the name of a table or index of ours.
        The last says whether `make_private` is still to be run, and this user may run it.
        """
        # Not `to_regclass`, whose cache misses what was created while this transaction waited for a lock.
        in_schema = (
            f"pg_class c WHERE relnamespace IN (SELECT oid FROM pg_namespace WHERE nspname = '{self._name}')"
        )
        columns = (
            "SELECT string_agg(attname, ' ' ORDER BY attnum) FROM pg_attribute"
            " WHERE attrelid = c.oid AND attnum > 0"
        )
        return (
            f"{_STATUS}, EXISTS (SELECT FROM pg_namespace WHERE nspname = '{self._name}'),"
            f" (SELECT json_object_agg(relname, coalesce(({columns}), '')) FROM {in_schema}"
            " AND relname IN ('format', 'entries', 'entries_expiry')),"
            f" EXISTS (SELECT FROM {in_schema} AND relname = 'entries' AND pg_has_role(relowner, 'USAGE')"
            " AND obj_description(c.oid, 'pg_class') IS NULL)"
        )

    def lock_for_creating(self) -> str:
        return f"{_BEGIN_WRITING} SELECT pg_advisory_xact_lock({self._lock_space})"

    def create(self, with_schema: bool) -> str:
        # Free room in each page lets a counter change with no new index entry.
        return f"""
            {f'CREATE SCHEMA "{self._name}";' if with_schema else ""}
            CREATE TABLE "{self._name}".format AS SELECT {FORMAT_VERSION} AS version;
            CREATE TABLE {self._entries} (
                id bytea PRIMARY KEY, expires_at bigint NOT NULL, content bytea NOT NULL, long_id bytea
            ) WITH (
                fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 500
            );
            CREATE INDEX entries_expiry ON {self._entries} (expires_at) WHERE expires_at > 0;
            {self.make_private()}
        """

    def make_private(self) -> str:
        """Take back what the database's default privileges gave other roles when the tables were created.

        Supabase, for one, opens each new table in `public` to its web API. The comment records that this
        was done, so that a grant that an operator makes later stands.
        """
        return f"""
            DO $$ DECLARE granted record; BEGIN
                FOR granted IN
                    SELECT DISTINCT c.oid::regclass AS relation, given.grantee
                    FROM pg_class c, pg_default_acl defaults, aclexplode(defaults.defaclacl) given
                    WHERE c.oid IN ('{self._entries}'::regclass, '"{self._name}".format'::regclass)
                        AND defaults.defaclrole = c.relowner AND defaults.defaclobjtype = 'r'
                        AND defaults.defaclnamespace IN (0, c.relnamespace) AND given.grantee <> c.relowner
                LOOP
                    EXECUTE format(
                        'REVOKE ALL ON %s FROM %s CASCADE', granted.relation,
                        CASE granted.grantee WHEN 0 THEN 'PUBLIC' ELSE granted.grantee::regrole::text END
                    );
                END LOOP;
            END $$;
            COMMENT ON TABLE {self._entries} IS 'The store of Comporta. Default privileges were revoked.'
        """

    def read_format(self) -> str:
        return f'SELECT version FROM "{self._name}".format'

    def change_format(self, old: int, new: int) -> str:
        return f'UPDATE "{self._name}".format SET version = {new:d} WHERE version = {old:d}'

    def read(self, ids: Iterable[bytes], listings: list[str], written: set[bytes]) -> str:
        """Its last results are the listings, the entries and the status.

        With anything to be written, it locks first and leaves the transaction open.
        """
        ids = list(ids)
        reads = f"{''.join(listings)} {self._select(ids)}; {_STATUS}"
        if not written:
            return f"{self._mark} {_BEGIN} {reads}; COMMIT"
        return f"{self._mark} {_BEGIN_WRITING} {self._lock(ids, written)}; {reads}"

    def _select(self, ids: list[bytes]) -> str:
        select = f"SELECT encode(id, 'hex'), encode(content, 'hex') FROM {self._entries}"
        is_lease = LEASE.encode()
        leases = [each for each in ids if each.startswith(is_lease)]
        others = [each for each in ids if not each.startswith(is_lease)] or [b""]
        # The subquery spares the planner an estimate for each id.
        statement = f"{select} WHERE id = ANY ((SELECT {_byte_array(others)})::bytea[])"
        if leases:  # OFFSET makes the planner search the index for each name
            rows = f"{select} WHERE id >= name AND id < name || {_bytes(AFTER_ROW_MARK.encode())} OFFSET 0"
            statement += f" UNION ALL SELECT r.* FROM unnest({_byte_array(leases)}) name, LATERAL ({rows}) r"
        return statement

    def _lock(self, ids: list[bytes], written: set[bytes]) -> str:
        # Advisory locks cover rows that do not exist yet. All take them in rising order, so none deadlock.
        # A minus sign asks for a shared one.
        locks = {crc32(each): -1 for each in ids} | {crc32(each): 1 for each in written}
        signed = _number_array([sign * (self._lock_space | lock) for lock, sign in sorted(locks.items())])
        return (
            "SELECT count(CASE WHEN n > 0 THEN pg_advisory_xact_lock(n)"
            f" ELSE pg_advisory_xact_lock_shared(-n) END) FROM unnest({signed}) n"
        )

    def list_names(self, collection: str, after: str, limit: int) -> str:
        start, end = id_of(RECORD + collection + after), id_of(RECORD + collection)[:_MAX_ID] + _SEPARATOR
        return (
            f"SELECT encode(coalesce(long_id, id), 'hex') FROM {self._entries}"
            f" WHERE id > {_bytes(start)} AND id < {_bytes(end)} ORDER BY id LIMIT {limit:d};"
        )

    def write(self, rows: list[Row], deleted: list[str], durable: bool) -> str:
        statements = [self._mark]
        if rows:
            entries, expiries, contents = zip(*rows, strict=True)
            ids = list(map(id_of, entries))
            columns = [_byte_array(ids), _number_array(map(int, expiries)), _byte_array(contents)]
            if max(map(len, ids)) > _MAX_ID:
                columns.append(_byte_array(map(to_bytes, entries)))
            statements.append(
                f"INSERT INTO {self._entries} SELECT * FROM unnest({', '.join(columns)}) ON CONFLICT (id)"
                " DO UPDATE SET expires_at = excluded.expires_at, content = excluded.content;"
            )
        if deleted:
            ids_array = _byte_array(map(id_of, deleted))
            statements.append(f"DELETE FROM {self._entries} WHERE id = ANY ({ids_array});")
        statements.append("COMMIT;")
        if durable:
            # The log is flushed in order, so a second commit can wait for the disk and the standby on
            # behalf of the first, with no lock held. Only a commit that wrote something waits.
            unique = _bytes(to_bytes(_SYNC) + os.urandom(8))
            statements.append(
                f"{_BEGIN} SET LOCAL synchronous_commit = on; INSERT INTO {self._entries}"
                f" VALUES ({unique}, 0, ''); DELETE FROM {self._entries} WHERE id = {unique}; COMMIT"
            )
        return " ".join(statements)

    def sweep(self, now: float, limit: int) -> str:
        """Gives a row for each entry that it deleted. It waits for no writer."""
        return (
            f"{self._mark} {_BEGIN_WRITING} DELETE FROM {self._entries} WHERE id = ANY (ARRAY("
            f"SELECT id FROM {self._entries} WHERE expires_at > 0 AND expires_at <= {int(now)}"
            f" ORDER BY expires_at LIMIT {limit} FOR UPDATE SKIP LOCKED)) RETURNING 1; COMMIT"
        )

    def find_abandoned(self) -> str:
        return f"SELECT pid {self._abandoned()}"

    def end_abandoned(self) -> str:
        return f"SELECT pg_terminate_backend(pid) {self._abandoned()}"

    def _abandoned(self) -> str:
        """A backend that waits for a dead standby, or sends to a dead machine, has no timeout of its own."""
        return (
            "FROM pg_stat_activity WHERE usename = current_user"
            f" AND datname = current_database() AND starts_with(query, '{self._mark}')"
            f" AND xact_start < now() - interval '{_ABANDONED_AFTER} seconds'"
        )

    def needs_vacuum(self) -> str:
        """Gives a row if a tenth of the table is dead, and no worker has vacuumed it just now."""
        return (
            f"SELECT FROM pg_stat_user_tables WHERE relid = '{self._entries}'::regclass"
            " AND n_dead_tup > 1000 + n_live_tup / 10"
            f" AND coalesce(last_vacuum < now() - interval '{_VACUUM_AFTER} seconds', true)"
        )

    def vacuum(self) -> str:
        return f"VACUUM (SKIP_LOCKED) {self._entries}"

    def page(self, after: bytes, rows: int, size: int) -> str:
        """The next counters and records: at most so many rows, and about so many bytes."""
        return f"""
            SELECT encode(coalesce(long_id, id), 'hex'), expires_at, encode(content, 'hex') FROM (
                SELECT *, sum(length(content)) OVER (ORDER BY id) - length(content) AS earlier
                FROM (SELECT * FROM {self._entries} WHERE id > {_bytes(after)} ORDER BY id LIMIT {rows}) a
            ) b WHERE earlier < {size} ORDER BY id
        """
