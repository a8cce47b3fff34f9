"""Collectives along one mesh dim, for all of its groups at once.

Each is a `combine` of a group's blocks (join or reduce them), after which a member keeps all of
the result or its own piece. A process is sent only the pieces that its members will keep.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from simmesh.comm.blocks import Blocks, Spread
from simmesh.comm.device import Array, beside
from simmesh.comm.processes import Call
from simmesh.comm.reductions import reduce_terms
from simmesh.comm.transport import Want, c_order, fetch
from simmesh.layout import Shard
from simmesh.layout.runs import Runs, count, merge, piece, to_array


def all_gather(call: Call, blocks: Blocks, dim: int, source: Shard) -> Blocks:
    return _collective(call, blocks, dim, partial(join, source))


def all_reduce(call: Call, blocks: Blocks, dim: int, reduce_type: str) -> Blocks:
    return _collective(call, blocks, dim, partial(reduce_terms, reduce_type=reduce_type))


def reduce_scatter(call: Call, blocks: Blocks, dim: int, reduce_type: str, target: Shard) -> Blocks:
    return _collective(call, blocks, dim, partial(reduce_terms, reduce_type=reduce_type), target)


def all_to_all(call: Call, blocks: Blocks, dim: int, source: Shard, target: Shard) -> Blocks:
    # Within one axis, a sender cannot tell from its own block where the new pieces begin.
    cut_first = source.dim != target.dim
    return _collective(call, blocks, dim, partial(join, source), target, cut_first)


def take(block: Array, axis: int, runs: Runs) -> Array:
    if len(runs) > 1:
        return block.take(beside(block, to_array(runs)), axis)
    return block[
        (slice(None),) * axis + (slice(runs[0].start, runs[0].stop) if runs else slice(0),)
    ]


def join(source: Shard, pieces: Sequence[Array]) -> Array:
    """Undo a Shard: one array from every position's piece."""
    whole = np.concatenate(pieces, source.dim)
    if source.split_factor == 1:
        return whole
    order = _pieces(whole.shape[source.dim], len(pieces), range(len(pieces)), source)
    return whole.take(beside(whole, np.argsort(to_array(order))), source.dim)


class Group(NamedTuple):
    """The positions along a mesh dim, and those of them whose results one process holds."""

    positions: range
    members: list[int]  # as indices along the dim
    slots: list[int]  # where each member's result goes in the process's Blocks


@lru_cache(maxsize=4096)
def groups(result: Spread, dim: int) -> list[list[Group]]:
    """For each process, the distinct groups along `dim` in which it holds a block of `result`."""
    size, stride = result.mesh.shape[dim], result.mesh.strides[dim]
    by_process = []
    for held in result.held_by:
        found: dict[int, Group] = {}
        for slot, position in enumerate(held.values()):
            member = position // stride % size
            start = position - member * stride
            line = range(start, start + size * stride, stride)
            group = found.setdefault(result.block_at[start], Group(line, [], []))
            group.members.append(member)
            group.slots.append(slot)
        by_process.append(list(found.values()))
    return by_process


def _collective(
    call: Call,
    blocks: Blocks,
    dim: int,
    combine: Callable[[Sequence[Array]], Array],
    target: Shard | None = None,
    cut_first: bool = True,
) -> Blocks:
    varying, size = blocks.spread.varying, blocks.spread.mesh.shape[dim]
    result = blocks.spread.over(varying | 1 << dim if target else varying & ~(1 << dim))

    def part(group: Group) -> Callable[[Array], Array] | None:
        if target is None or not cut_first or len(group.members) == size:
            return None
        axis = target.dim
        return lambda x: take(x, axis, _pieces(x.shape[axis], size, group.members, target))

    everyone = groups(result, dim)
    wants: list[list[Want]] = [
        [
            (position, cut)
            for group in theirs
            for cut in [part(group)]
            for position in group.positions
        ]
        for theirs in everyone
    ]
    received = fetch(call, blocks, wants)
    arrays: list[Array] = [None] * len(result.positions)
    for n, group in enumerate(everyone[result.world.index]):
        combined = combine(received[n * size : (n + 1) * size])
        if target is None:
            arrays[group.slots[0]] = c_order(combined)
            continue
        was_cut = part(group) is not None
        own = blocks.at(group.positions[group.members[0]]) if was_cut else combined
        kept = [piece(own.shape[target.dim], size, m, target.cut) for m in group.members]
        if was_cut:
            ends = list(accumulate(map(count, kept), initial=0))
            kept = [(range(ends[i], ends[i + 1]),) for i in range(len(kept))]
        for slot, runs in zip(group.slots, kept, strict=True):
            mine = take(combined, target.dim, runs)
            # A view would keep the other members' pieces alive.
            arrays[slot] = c_order(mine) if mine.size == combined.size else mine.copy()
    return Blocks(result, arrays)


def _pieces(length: int, parts: int, members: Sequence[int], shard: Shard) -> Runs:
    return merge(run for member in members for run in piece(length, parts, member, shard.cut))
