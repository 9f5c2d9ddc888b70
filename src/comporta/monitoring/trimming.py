"""Chooses which rows a packed record drops when it is full, and keeps the sum of what it dropped.

The rows of a record belong to *sharers*, such as accounts. The sharer that takes the most room loses its
smallest count first. Say acme has 500 rows, initech has 3, and 100 fit. Then acme keeps 97 and initech all 3.
A sharer loses its last row only when no sharer has two.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable

from msgspec import json

Rows = dict[str, int]
SharerOf = Callable[[str], str]

# The name of a special row. It holds the sum of the dropped rows that may have been anyone's.
LEFT_OUT = ""
# A sharer that still has a row gets a sum of its own, so that the other sharers' counts stay known to be
# whole. That row's name is this text and then the sharer. No ordinary row starts with it.
LEFT_OUT_OF = "-"

# Beside its name, a row takes a colon, a comma and a count of up to ten digits.
_BYTES_BESIDE_NAME = 12


def is_left_out(row: str) -> bool:
    return row == LEFT_OUT or row.startswith(LEFT_OUT_OF)


def trim(rows: Rows, max_rows: int, max_bytes: int, sharer_of: SharerOf | None) -> None:
    """Drop rows until `max_rows` ordinary ones are left, and the record's JSON fits in `max_bytes`.

    With no `sharer_of`, the smallest counts go first. In a tie the older row stays.
    """
    if len(rows) <= max_rows and len(json.encode(rows)) <= max_bytes:
        return
    sizes = {row: _size_of(row) for row in rows}
    largest_first = sorted((row for row in rows if not is_left_out(row)), key=rows.__getitem__, reverse=True)
    rows_by_sharer: defaultdict[str, list[str]] = defaultdict(list)
    for row in largest_first:
        rows_by_sharer[sharer_of(row) if sharer_of else ""].append(row)

    # The heap's first entry is the sharer whose rows take the most bytes, leaving aside the one that it would
    # keep longest. Among sharers that have only that row, the smallest count comes first.
    heap = [
        (-sum(sizes[row] for row in own_rows[1:]), rows[own_rows[-1]], sharer)
        for sharer, own_rows in rows_by_sharer.items()
    ]
    heapq.heapify(heap)
    row_count = len(largest_first)
    byte_count = sum(sizes.values())

    while heap and (row_count > max_rows or byte_count > max_bytes):
        negated_bytes, count, sharer = heapq.heappop(heap)
        own_rows = rows_by_sharer[sharer]
        dropped = own_rows.pop()
        del rows[dropped]
        row_count -= 1
        byte_count -= sizes[dropped]

        own_sum = LEFT_OUT_OF + sharer
        if own_rows:
            heapq.heappush(heap, (negated_bytes + sizes[dropped], rows[own_rows[-1]], sharer))
        elif own_sum in rows:
            count += rows.pop(own_sum)
            byte_count -= _size_of(own_sum)

        sum_row = own_sum if sharer and own_rows else LEFT_OUT
        if sum_row not in rows:
            rows[sum_row] = 0
            byte_count += _size_of(sum_row)
        rows[sum_row] += count


def _size_of(row: str) -> int:
    return len(json.encode(row)) + _BYTES_BESIDE_NAME
