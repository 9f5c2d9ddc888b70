"""What a Redis URL says."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from comporta.errors import StoreUnfit

Address = tuple[str, int]

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_OPTIONS = ("volatile", "prefix", "sentinel_username", "sentinel_password", *_TLS_OPTIONS)


@dataclass(frozen=True, repr=False)
class RedisSettings:
    addresses: list[Address]
    service: str  # the name that the sentinels know
    db: int
    credentials: dict[str, Any]
    sentinel_credentials: dict[str, Any]
    tls: dict[str, Any] | None
    prefix: str
    volatile: bool


def parse_url(scheme: str, rest: str) -> RedisSettings:
    rest, _, query = rest.partition("?")
    userinfo, _, rest = rest.rpartition("@")
    hosts, _, path = rest.partition("/")
    username, _, password = userinfo.partition(":")
    options = dict(parse_qsl(query, keep_blank_values=True))
    sentinel = scheme.endswith("+sentinel")
    service, _, db = path.partition("/") if sentinel else ("", "", path)
    tls = {name: options[name] for name in _TLS_OPTIONS if name in options}
    prefix = options.get("prefix", "comporta:")

    # No message repeats a part of the URL: a misplaced character can put the password anywhere.
    try:
        parts = [urlsplit("//" + host.strip()) for host in hosts.split(",")]
        addresses = [
            (part.hostname or "localhost", part.port or (26379 if sentinel else 6379)) for part in parts
        ]
        database = int(db or 0)
    except ValueError:
        raise StoreUnfit(
            "The Redis URL has a bad port or database number. Percent-encode any ? or / in the password."
        ) from None
    for wrong, message in (
        (options.keys() - _OPTIONS, f"takes only these options: {', '.join(_OPTIONS)}"),
        (options.get("volatile", "true") not in ("true", "false"), "takes volatile=true or volatile=false"),
        (tls and not scheme.startswith("rediss"), "has TLS options, so it must start with rediss"),
        (sentinel and not service, "needs the primary's name: redis+sentinel://host:port/name"),
        ("+" not in scheme and len(addresses) > 1, "has several hosts: use redis+cluster or redis+sentinel"),
        (set(prefix) & set("{}*?[]\\"), "cannot have braces or wildcards in its prefix"),
    ):
        if wrong:
            raise StoreUnfit(f"The Redis URL {message}.")
    return RedisSettings(
        addresses=addresses,
        service=unquote(service),
        db=database,
        credentials={"username": unquote(username) or None, "password": unquote(password) or None},
        sentinel_credentials={name: options.get(f"sentinel_{name}") for name in ("username", "password")},
        tls=tls if scheme.startswith("rediss") else None,
        prefix=prefix,
        volatile=options.get("volatile") == "true",
    )
