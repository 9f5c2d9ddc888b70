"""Says what starting or ending a block will do. Each block is a pair of a network and an end."""

from collections.abc import Iterator, Sequence

from comporta.management.effects.wording import until
from comporta.management.review import Caution


def of_adding(network: str, ends_at: int, overlapping: Sequence[tuple[str, int]]) -> Iterator[str]:
    yield f"Every request from {network} will get 403 {until(ends_at)}, whatever its API key."
    for other, other_ends_at in overlapping:
        if other != network:
            yield _stays(other, other_ends_at)
        elif other_ends_at > ends_at:
            yield Caution(f"This shortens its block, which would have lasted {until(other_ends_at)}.")
        else:
            yield f"This replaces its block, which lasts {until(other_ends_at)}."


def of_removing(network: str, overlapping: Sequence[tuple[str, int]]) -> Iterator[str]:
    yield f"The block of {network} will end now."
    yield from (_stays(other, ends_at) for other, ends_at in overlapping if other != network)


def _stays(network: str, ends_at: int) -> str:
    return f"{network} shares addresses with it, and stays blocked {until(ends_at)}."
