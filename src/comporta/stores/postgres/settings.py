"""Reads a PostgreSQL URL. It is libpq's, with `schema` added."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

import psycopg
from psycopg import pq
from psycopg.abc import ConnDict
from psycopg.conninfo import conninfo_to_dict

from comporta.errors import StoreUnfit

CONNECT_TIMEOUT = 2.0  # for each address, unless the URL or the environment says otherwise
_LONGEST_CONNECT = 130.0  # for 0, which asks for no limit. Linux gives up at about this time.

# An application's URL may have these for its own driver's pool and caches. They say nothing of the server.
_OF_OTHER_DRIVERS = (
    *("pgbouncer", "connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size"),  # Prisma
    *("prepared_statement_cache_size", "prepare_threshold"),  # SQLAlchemy
    *("conn_max_age", "conn_health_checks"),  # dj-database-url
    "supa",  # Supabase
)
_SCHEMA = re.compile(r"(?!pg_)[A-Za-z0-9_-]{1,63}")
_PORTS = re.compile(r"[0-9,]*")
# libpq's own message is not passed on, because it quotes the URL.
_UNREADABLE = (
    "The store's URL must read postgresql://user:password@host:5432/database, and its options must be"
    " `schema` or libpq's, such as `sslmode`. Percent-encode a password's special characters."
)


@dataclass(frozen=True)
class PostgresSettings:
    schema: str
    parameters: ConnDict = field(repr=False)
    connect_timeout: float  # for each address
    hosts: int

    @property
    def where(self) -> str:
        host, port = self.parameters.get("host"), self.parameters.get("port")
        return "PostgreSQL" + (f" at {host}" if host else "") + (f":{port}" if host and port else "")


def read_url(rest: str) -> PostgresSettings:
    """`rest` is what follows the scheme."""
    address, _, query = rest.partition("?")
    schema, options = "comporta", []
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name == "schema":
            schema = unquote(value)
        elif name == "ssl" and value != "true":  # asyncpg's name for it
            options.append(f"sslmode={value}")
        elif name not in _OF_OTHER_DRIVERS:
            options.append(option)
    # libpq's own, with what the PG* variables and a service file give them.
    known = {each.keyword.decode(): each.val for each in pq.Conninfo.get_defaults()}
    try:
        given = conninfo_to_dict(f"postgresql://{address}?{'&'.join(options)}")
    except (psycopg.Error, UnicodeError):
        # An @ after the ? means that the ? is part of a password, which must not be shown.
        for name in re.findall(r"(?:^|&)(\w{1,64})=", "" if "@" in query else "&".join(options)):
            if name not in (*known, "ssl"):
                raise StoreUnfit(
                    f"The store's URL has the option `{name}`, but its options must be `schema` or libpq's."
                    " Remove it."
                ) from None
        raise StoreUnfit(_UNREADABLE) from None
    # With a bare @ or / in a password, part of it would be taken for the host, and shown in messages.
    misread = address.count("@") > 1 or "@" in address.partition("/")[2]
    if misread or not _PORTS.fullmatch(str(given.get("port", ""))):
        raise StoreUnfit(_UNREADABLE)
    if not _SCHEMA.fullmatch(schema):
        raise StoreUnfit(
            "The `schema` in the store's URL must be 1 to 63 letters, digits, _ or -, and not start with pg_."
        )
    in_force = {name: os.fsdecode(value) for name, value in known.items() if value} | given
    hosts = 1 + max(str(in_force.get(name, "")).count(",") for name in ("host", "hostaddr"))
    defaults: ConnDict = {"fallback_application_name": "comporta"}
    if hosts > 1 and in_force.get("target_session_attrs", "any") == "any":
        defaults["target_session_attrs"] = "read-write"
    timeout = _connect_timeout(str(in_force.get("connect_timeout", "")))
    return PostgresSettings(schema, defaults | given | {"client_encoding": "UTF8"}, timeout, hosts)


def _connect_timeout(stated: str) -> float:
    """libpq ignores it on a connection that does not block, so it is kept here."""
    try:
        seconds = float(stated or CONNECT_TIMEOUT)
    except ValueError:
        raise StoreUnfit("`connect_timeout`, or PGCONNECT_TIMEOUT, must be a number of seconds.") from None
    return seconds if 0 < seconds < _LONGEST_CONNECT else _LONGEST_CONNECT
