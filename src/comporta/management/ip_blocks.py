"""Blocks: addresses and networks that are refused until some time.

A block's stored name holds both its network and its end. So a worker learns of all blocks by listing their
names in one read, whether an operator or an import wrote them.
"""

from collections.abc import Iterator
from functools import partial
from ipaddress import ip_network
from math import ceil, inf
from typing import NamedTuple

from comporta.engine.origin.addresses import Origin, Origins, addresses_of
from comporta.engine.origin.blocked_networks import Blocklist
from comporta.errors import AccountError, NotFound
from comporta.management.effects import ip_blocks as effects
from comporta.management.registry import Registry, checked
from comporta.management.review import BadValue, State, instant_text
from comporta.policy import values
from comporta.stores import Store
from comporta.stores.operations import ABSENT, Change, Get, Names, Operation, Put
from comporta.stores.stored_names import IP_BLOCKS, LIFTED_IP_BLOCKS

MAX_BLOCKS = 1000

_PAGE = 2 * MAX_BLOCKS
# The shortest prefix that may be blocked, by IP version. A wider network is surely a typing mistake, and
# blocking it would stop the API.
_SHORTEST_PREFIX = {4: 8, 6: 16}


class Block(NamedTuple):
    network: str  # A single IPv4 address is written without `/32`.
    ends_at: int

    @property
    def record_name(self) -> str:
        return f"{IP_BLOCKS}{self.network}@{self.ends_at}"


class Blocks(Registry):
    def add(self, address: str, duration: str = "1h") -> Block:
        """Refuse an address or a network for a time. This replaces any earlier block of it."""
        network = self._network(address)
        seconds = checked("duration", values.duration, duration)
        while True:  # We try again if its block changes between our read and our write.
            block = Block(network, ends_at=ceil(self._store.now() + seconds))
            replaced, state, conditions = self._read(network)
            if not replaced and len(self._stored()) >= MAX_BLOCKS:
                raise AccountError(
                    f"There are {MAX_BLOCKS} blocks already. Block a wider network, or use `deny` under"
                    " [origin]."
                )
            self._stop_if_previewing(state, partial(self._effects_of_adding, block))
            # Removing a block marks it as lifted, so we do not remove one that is identical to the new block.
            operations = conditions + _removing([each for each in replaced if each != block])
            operations.append(Put(block.record_name, expected=None, tag="block", expires_at=block.ends_at))
            before = {"ends_at": max(replaced).ends_at} if replaced else None
            if self._write(None, "block.add", block._asdict(), operations, before):
                return block

    def _effects_of_adding(self, block: Block) -> Iterator[str]:
        return effects.of_adding(*block, self.covering(block.network))

    def remove(self, address: str) -> Block:
        network = self._network(address)
        while True:  # We try again if its block changes between our read and our write.
            removed, state, conditions = self._read(network)
            if not removed:
                wider = "".join(f" It is within that of {each.network}." for each in self.covering(network))
                raise NotFound(f"There is no block of {network}.{wider}")
            self._stop_if_previewing(state, lambda: effects.of_removing(network, self.covering(network)))
            block = max(removed)
            operations = conditions + _removing(removed)
            if self._write(
                None, "block.remove", {"network": network}, operations, {"ends_at": block.ends_at}
            ):
                return block

    def _read(self, network: str) -> tuple[list[Block], State, list[Operation]]:
        """A network's blocks, their state, and the conditions that fail once one of them has gone.

        A merged backup can leave a network several blocks, and so can two operators who block it at the same
        moment. The one that ends last is in force, so no change shortens a block that it has not read.
        """
        while True:
            blocks = [each for each in self._stored() if each.network == network]
            reads: list[Operation] = [Get(each.record_name) for each in blocks]
            records = self._store.apply(Change(reads)).seen if blocks else []
            # A listed block with no record has either just been replaced, or has just expired.
            if all(records) or blocks == [each for each in self._stored() if each.network == network]:
                break
        state = {"ends_at": instant_text(max(blocks).ends_at) if blocks else None}
        self._require_unchanged(f"The block of {network}", state)
        tags = [record[0] if record else ABSENT for record in records]
        return blocks, state, [Get(each.record_name, tag) for each, tag in zip(blocks, tags, strict=True)]

    def find(self) -> list[Block]:
        """The blocks in force. The one that ends soonest comes first."""
        # After a backup is merged, a network may have two blocks. The one that ends later wins.
        latest = {each.network: each for each in sorted(self._stored())}
        return sorted(latest.values(), key=lambda each: each.ends_at)

    def covering(self, network: str) -> list[Block]:
        """The blocks that overlap an address or a network."""
        asked = ip_network(network)
        return [each for each in self.find() if ip_network(each.network).overlaps(asked)]

    def _stored(self) -> list[Block]:
        now = self._store.now()
        return _in_force(_listed(self._store), now)

    def _network(self, address: str) -> str:
        """The network to block for what an operator typed.

        An address with no `/` stands for its origin. So an IPv6 address is widened to the network whose
        addresses share one count with it.
        """
        address = address.strip()
        if "/" not in address:
            origin = Origin(address, self._policy().origin)
            if origin.known:  # Otherwise the text is no IP address, and the check below refuses it.
                address = addresses_of(origin.subject)
        network = checked("address", values.network, address)
        shortest = _SHORTEST_PREFIX[network.version]
        if network.prefixlen < shortest:
            raise BadValue(f"{network} is too wide to block. The widest is a /{shortest}.", "address")
        is_one_ipv4_address = network.version == 4 and network.prefixlen == 32
        return str(network.network_address if is_one_ipv4_address else network)


class BlockWatcher:
    """Keeps a worker's blocklist in step with the blocks in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._names: list[str] = []
        self._rebuild_at = inf  # When the blocklist goes out of date.
        self._blocklist: Blocklist | None = None

    def refresh(self, origins: Origins) -> None:
        """A housekeeping job. While the store cannot answer, the known blocks hold until their ends."""
        try:
            self.read()
        finally:
            self.enforce(origins)

    def read(self) -> None:
        names = _listed(self._store)
        if names != self._names:
            self._names = names
            self._rebuild_at = 0

    def enforce(self, origins: Origins) -> None:
        """Gives `origins` the blocks that were last read and have not ended. It does not read the store."""
        now = self._store.now()
        if now >= self._rebuild_at:
            blocks = _in_force(self._names, now)
            self._rebuild_at = min((each.ends_at for each in blocks), default=inf)
            self._blocklist = Blocklist(ip_network(each.network) for each in blocks) if blocks else None
        origins.block(self._blocklist)


def _listed(store: Store) -> list[str]:
    """The names of all blocks.

    This usually takes one trip. `store.names` would make a second trip, only to learn that there are no more.
    """
    names: list[str] = store.apply(Change([Names(IP_BLOCKS, "", _PAGE)])).seen[0]
    return names if len(names) < _PAGE else [*names, *store.names(IP_BLOCKS, names[-1])]


def _in_force(names: list[str], now: float) -> list[Block]:
    return [block for block in map(_block_named, names) if now < block.ends_at]


def _block_named(name: str) -> Block:
    network, _, ends_at = name.rpartition("@")
    return Block(network, int(ends_at))


def _removing(blocks: list[Block]) -> list[Operation]:
    """The operations that end these blocks early. Each leaves a mark, which `lifted` reads."""
    operations: list[Operation] = [Put(each.record_name, None, ABSENT) for each in blocks]
    marks = {each.record_name.replace(IP_BLOCKS, LIFTED_IP_BLOCKS): each.ends_at for each in blocks}
    return operations + [Put(name, None, "lifted", "", ends_at) for name, ends_at in marks.items()]


def lifted(store: Store) -> set[str]:
    """The record names of the blocks that were ended early. An import must not bring those back."""
    return {IP_BLOCKS + name for name in store.names(LIFTED_IP_BLOCKS)}
