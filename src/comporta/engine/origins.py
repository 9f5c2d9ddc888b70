"""Where a request comes from."""

import logging
import re
from ipaddress import IPv4Address, IPv6Address, ip_address

from comporta.bounded import BoundedCache
from comporta.engine.meters import Meter
from comporta.engine.request import Request
from comporta.operations import partition_of
from comporta.policy.sections import OriginRules
from comporta.policy.values import Network

_log = logging.getLogger("comporta")

MAX_CACHED_ORIGINS = 32_768
_MAX_HOPS = 32
_WITH_PORT = re.compile(r"\[([^\]]+)\](?::\d+)?|([\d.]+):\d+")


class Origin:
    __slots__ = ("address", "denied", "is_proxy", "known", "spent", "subject", "unlimited")

    def __init__(self, text: str, rules: OriginRules) -> None:
        ip = _parse(text)

        def within(networks: tuple[Network, ...]) -> bool:
            return ip is not None and any(ip in network for network in networks)

        self.known = ip is not None
        self.address = group = str(ip or "unknown")
        if isinstance(ip, IPv6Address):
            group = f"{int(ip) >> (128 - rules.ipv6_prefix):x}+{rules.ipv6_prefix}"
        self.subject = f"{partition_of(group)}origin:{group}:"
        self.is_proxy = within(rules.trusted_proxies) if text else rules.trusts_unix_socket
        self.denied = within(rules.deny) or (bool(rules.allow) and not within(rules.allow))
        self.unlimited = within(rules.unlimited)
        self.spent: tuple[int, Meter] | None = None  # the second of its last refusal, and the figures


class Origins:
    def __init__(self, rules: OriginRules) -> None:
        self._rules = rules
        self._cache: BoundedCache[str, Origin] = BoundedCache(MAX_CACHED_ORIGINS)
        self._warned = False

    def at(self, text: str) -> Origin:
        return self._cache.get(text) or self._cache.keep(text, Origin(text, self._rules))

    def of(self, request: Request) -> Origin:
        origin = self._cache.get(request.peer) or self.at(request.peer)
        request.from_proxy = origin.is_proxy
        forwarded = request.headers.get(b"x-forwarded-for")
        if forwarded is None:
            return origin
        if not origin.is_proxy:
            # A peer that the header names was put there by a server that has believed the header.
            if not self._warned and not (request.peer and request.peer.encode() in forwarded):
                self._warn_once(origin)
            return origin
        # From the right: each trusted proxy vouches for the entry before its own, and no further.
        for entry in reversed(forwarded.decode("latin-1").rsplit(",", _MAX_HOPS)):
            if entry := entry.strip()[:64]:
                hop = self.at(entry)
                if not hop.known:
                    break
                origin = hop
                if not hop.is_proxy:
                    break
        return origin

    def _warn_once(self, peer: Origin) -> None:
        if not peer.known or ip_address(peer.address).is_private:
            self._warned = True
            _log.warning(
                "X-Forwarded-For from %s is ignored, so all callers behind it share one origin limit."
                ' If that is your proxy, set trusted_proxies = ["%s"] under [origin].',
                peer.address,
                peer.address if peer.known else "unix",
            )


def _parse(text: str) -> IPv4Address | IPv6Address | None:
    if with_port := _WITH_PORT.fullmatch(text):
        text = with_port[1] or with_port[2]
    try:
        ip = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip
