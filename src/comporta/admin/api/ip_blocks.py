"""The endpoints that list, add and end the blocks of IP addresses and networks."""

from typing import Annotated

from msgspec import Meta, Struct

from comporta.admin.endpoint import EndpointGroup
from comporta.admin.inputs import StrictInput
from comporta.admin.operator import Operator
from comporta.documents.ip_blocks import BlockDocument, block_document
from comporta.gate import Gate

endpoints = EndpointGroup()

AddressOrNetwork = Annotated[str, Meta(description="An address or a network.", examples=["192.0.2.0/24"])]


class BlockQuery(StrictInput):
    address: AddressOrNetwork


class NewBlockBody(StrictInput):
    address: AddressOrNetwork
    duration: Annotated[str, Meta(examples=["30m", "7d"])] = "1h"


class BlocksInForce(Struct):
    blocks: list[BlockDocument]


@endpoints.route("GET /api/blocks")
def list_blocks(gate: Gate) -> BlocksInForce:
    """List the blocks in force."""
    return BlocksInForce([block_document(block) for block in gate.blocks.find()])


@endpoints.route("POST /api/blocks", status=201)
def add_block(gate: Gate, operator: Operator, body: NewBlockBody) -> BlockDocument:
    """Refuse an address or a network for a time."""
    return block_document(operator.using(gate.blocks).add(body.address, body.duration))


@endpoints.route("DELETE /api/blocks")
def remove_block(gate: Gate, operator: Operator, query: BlockQuery) -> BlockDocument:
    """End a block now."""
    return block_document(operator.using(gate.blocks).remove(query.address))
