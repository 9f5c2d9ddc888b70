"""Reads a PostgreSQL URL. It is libpq's, with `schema` added."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

import psycopg
from psycopg.abc import ConnDict
from psycopg.conninfo import conninfo_to_dict

from comporta.errors import StoreUnfit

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

    @property
    def where(self) -> str:
        host, port = self.parameters.get("host"), self.parameters.get("port")
        return "PostgreSQL" + (f" at {host}" if host else "") + (f":{port}" if host and port else "")


def read_url(rest: str) -> PostgresSettings:
    """`rest` is what follows the scheme."""
    address, _, query = rest.partition("?")
    schema, options = "comporta", []
    for option in filter(None, query.split("&")):
        if option.startswith("schema="):
            schema = unquote(option.removeprefix("schema="))
        else:
            options.append(option)
    try:
        given = conninfo_to_dict(f"postgresql://{address}?{'&'.join(options)}")
    except (psycopg.Error, UnicodeError):
        raise StoreUnfit(_UNREADABLE) from None
    # With a bare @ or / in a password, part of it would be taken for the host, and shown in messages.
    misread = address.count("@") > 1 or "@" in address.partition("/")[2]
    if misread or not _PORTS.fullmatch(str(given.get("port", ""))):
        raise StoreUnfit(_UNREADABLE)
    if not _SCHEMA.fullmatch(schema):
        raise StoreUnfit(
            "The `schema` in the store's URL must be 1 to 63 letters, digits, _ or -, and not start with pg_."
        )
    defaults: ConnDict = {"fallback_application_name": "comporta"}
    if "," in str(given.get("host", "")):
        defaults["target_session_attrs"] = "read-write"
    return PostgresSettings(schema, defaults | given | {"client_encoding": "UTF8"})
