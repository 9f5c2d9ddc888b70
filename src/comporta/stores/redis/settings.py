"""What a Redis URL says."""

from dataclasses import dataclass
from os.path import isfile
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from comporta.errors import StoreUnfit

Address = tuple[str, int]
Credentials = tuple[str, str]  # a user's name and password; either may be empty

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_CHOICES = {
    "volatile": ("true", "false"),
    "ssl_check_hostname": ("true", "false"),
    "ssl_cert_reqs": ("required", "none"),
}
_OPTIONS = ("volatile", "prefix", "sentinel_username", "sentinel_password", *_TLS_OPTIONS)


class Tls(NamedTuple):
    ca_certs: str | None
    certfile: str | None
    keyfile: str | None
    verify: bool
    check_hostname: bool


@dataclass(frozen=True, repr=False)
class RedisSettings:
    addresses: list[Address]
    service: str  # the name that the sentinels know
    db: int
    cluster: bool
    credentials: Credentials
    sentinel_credentials: Credentials
    tls: Tls | None
    prefix: str
    volatile: bool
    any_format: bool = False  # for a migration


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
        *(
            (
                options.get(name, choices[0]) not in choices,
                f"takes {name}={choices[0]} or {name}={choices[1]}",
            )
            for name, choices in _CHOICES.items()
        ),
        (tls and not scheme.startswith("rediss"), "has TLS options, so it must start with rediss"),
        *(
            (name in tls and not isfile(tls[name]), f"has an {name} that is not a file")
            for name in _TLS_FILES
        ),
        ("ssl_keyfile" in tls and "ssl_certfile" not in tls, "needs ssl_certfile beside ssl_keyfile"),
        (database and scheme.endswith("+cluster"), "cannot name a database: a Cluster has only one"),
        (sentinel and not service, "needs the primary's name: redis+sentinel://host:port/name"),
        ("+" not in scheme and len(addresses) > 1, "has several hosts: use redis+cluster or redis+sentinel"),
        (set(prefix) & set("{}*?[]\\"), "cannot have braces or wildcards in its prefix"),
    ):
        if wrong:
            raise StoreUnfit(f"The Redis URL {message}.")
    security = Tls(
        ca_certs=tls.get("ssl_ca_certs"),
        certfile=tls.get("ssl_certfile"),
        keyfile=tls.get("ssl_keyfile"),
        verify=tls.get("ssl_cert_reqs") != "none",
        check_hostname=tls.get("ssl_check_hostname") != "false",
    )
    return RedisSettings(
        addresses=addresses,
        service=unquote(service),
        db=database,
        cluster=scheme.endswith("+cluster"),
        credentials=(unquote(username), unquote(password)),
        sentinel_credentials=(options.get("sentinel_username", ""), options.get("sentinel_password", "")),
        tls=security if scheme.startswith("rediss") else None,
        prefix=prefix,
        volatile=options.get("volatile") == "true",
    )
