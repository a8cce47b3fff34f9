"""The ragged all-to-all of a Mixture of Experts: rows go to their experts' ranks, and come back.

`counts[i, j, e]` rows of position i are for local expert e of position j. At home they are
ordered by (j, e); with the experts, by (e, i). So each direction is a transpose of segments.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from simmesh.comm import tracing
from simmesh.comm.blocks import Blocks
from simmesh.comm.collectives import Group, groups
from simmesh.comm.device import Array, beside
from simmesh.comm.transport import Want, fetch

Counts = NDArray[np.int64]
# The counts of the group that starts at a position.
CountsAt = Callable[[int], Counts]


def scatter_rows(rows: Blocks, dim: int, counts_at: CountsAt, row_bytes: int) -> Blocks:
    return _exchange("global_scatter", rows, dim, counts_at, (1, 2, 0), row_bytes)


def gather_rows(rows: Blocks, dim: int, counts_at: CountsAt, row_bytes: int) -> Blocks:
    def by_owner(position: int) -> Counts:
        return counts_at(position).transpose(1, 2, 0)

    return _exchange("global_gather", rows, dim, by_owner, (2, 0, 1), row_bytes)


def _exchange(
    name: str, rows: Blocks, dim: int, sizes_at: CountsAt, order: tuple[int, ...], row_bytes: int
) -> Blocks:
    """Axis 0 of the sizes is the sender. After the transpose by `order`, it is the receiver."""
    mesh, receiver = rows.spread.mesh, order[0]
    size = mesh.shape[dim]
    if size == 1:
        return rows
    if tracing.listening:
        starts = [p for p, at in enumerate(mesh.coordinates) if at[dim] == 0]
        pairs = [sizes_at(start).sum(3 - receiver) for start in starts]
        moved = sum(int(table.sum() - table.trace()) for table in pairs)
        tracing.record(
            "all_to_all", mesh.dim_names[dim], moved * row_bytes, f"{name}, {moved} rows"
        )
    result = rows.spread.over(rows.spread.varying | 1 << dim)

    def asks(group: Group) -> list[Want]:
        if group.members == list(range(size)):
            return [(position, None) for position in group.positions]
        cuts = [
            partial(_rows_for, group.members, receiver - 1, s) for s in sizes_at(group.positions[0])
        ]
        return list(zip(group.positions, cuts, strict=True))

    everyone = groups(result, dim)
    wants = [[want for group in theirs for want in asks(group)] for theirs in everyone]
    received = fetch((name, "over", mesh.dim_names[dim], "of", mesh), rows, wants)
    arrays: list[Array] = [None] * len(result.positions)
    for n, group in enumerate(everyone[result.world.index]):
        joined = np.concatenate(received[n * size : (n + 1) * size])
        sizes = sizes_at(group.positions[0]).take(group.members, receiver)
        index = beside(joined, _indices(_starts(sizes).transpose(order), sizes.transpose(order)))
        totals = sizes.transpose(order).sum((1, 2))
        for slot, end, total in zip(group.slots, totals.cumsum(), totals, strict=True):
            arrays[slot] = joined.take(index[int(end - total) : int(end)], 0)
    return Blocks(result, arrays)


def _rows_for(members: list[int], axis: int, sizes: Counts, block: Array) -> Array:
    index = _indices(_starts(sizes).take(members, axis), sizes.take(members, axis))
    return block.take(beside(block, index), 0)


def _starts(sizes: Counts) -> Counts:
    """Where each segment begins, when they lie one after another in C order."""
    ends: Counts = sizes.cumsum().reshape(sizes.shape)
    return ends - sizes


def _indices(starts: Counts, sizes: Counts) -> Counts:
    """The rows of these segments, one segment after another."""
    shifts: Counts = np.repeat((starts - _starts(sizes)).ravel(), sizes.ravel())
    return shifts + np.arange(len(shifts), dtype=np.int64)
