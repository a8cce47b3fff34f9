"""Sends and receives between two meshes, which may share all, some or none of their ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product
from operator import itemgetter

import numpy as np

from simmesh.comm import tracing
from simmesh.comm.blocks import Blocks, Spread, every_rank, spread
from simmesh.comm.device import to_gpu
from simmesh.comm.transport import Want, c_order, fetch
from simmesh.layout import Layout
from simmesh.layout.planner import elements_missing, missing_from
from simmesh.layout.runs import Runs, count, locate, overlap, select, to_index
from simmesh.tensor.distarray import DistArray

# The source's indices, along each axis, that the block at a position of the target consists of.
Wanted = Callable[[int], tuple[Runs, ...]]


def send_by_position(value: DistArray, target: Layout) -> DistArray:
    """Between meshes of one shape, position i sends its block to position i."""
    if tracing.listening:
        pairs = enumerate(zip(value.mesh.ranks, target.mesh.ranks, strict=True))
        _record(value, target, sum(math.prod(target.shape_at(p)) for p, (a, b) in pairs if a != b))
    result = spread(target.mesh, value.blocks.spread.varying)
    wants = [[(position, None) for position in held.values()] for held in result.held_by]
    arrays = fetch(("send_recv of", value, "to", target), value.blocks, wants)
    return value.holding(target, Blocks(result, list(map(c_order, arrays))))


def transfer(value: DistArray, target: Layout) -> DistArray:
    """Neither layout has a Partial. A rank is sent what it needs and does not already hold."""
    # Replicas that may differ (a local_map claimed them) must each reach their own receiver.
    may_differ = value.blocks.spread.varying != value.layout.varying
    result = every_rank(target.mesh) if may_differ else spread(target.mesh, target.varying)
    if tracing.listening:
        _record(value, target, elements_missing(value.layout, target))
    return value.holding(target, _assemble(value, result, target.runs_at, target))


def collect(value: DistArray, result: Spread, wanted: Wanted, target: Layout) -> Blocks:
    """As `transfer`, where the target is a part of the source, or the source a part of it."""
    if tracing.listening:
        needs = ((rank, wanted(position)) for position, rank in enumerate(result.mesh.ranks))
        _record(value, target, sum(missing_from(value.layout, *need) for need in needs))
    return _assemble(value, result, wanted, target)


def rows_of(value: DistArray, rows: range) -> DistArray:
    """A stretch of axis 0, with the same placements. Rows that change rank are sent."""
    target = Layout(value.mesh, value.layout.placements, (len(rows), *value.shape[1:]))

    def wanted(position: int) -> tuple[Runs, ...]:
        first, *others = target.runs_at(position)
        return select((rows,), first), *others

    return value.holding(target, collect(value, value.blocks.spread, wanted, target))


def _assemble(value: DistArray, result: Spread, wanted: Wanted, target: Layout) -> Blocks:
    """Build each block of `result` from the parts of the source's blocks that it overlaps."""
    source = value.layout
    cuts = [
        [(offset, source.runs_at(offset)[axis]) for offset in source.cutters(axis)]
        for axis in range(len(source.shape))
    ]

    def parts(position: int) -> Iterator[tuple[Want, tuple[Runs, ...]]]:
        """What to ask of which source block, and where it goes in the new one."""
        replica, runs = _replica_for(source, result, position), wanted(position)
        by_axis = [
            [
                (offset, locate(held, both), locate(needed, both))
                for offset, held in pieces
                if _may_overlap(needed, held) and (both := overlap(needed, held))
            ]
            for needed, pieces in zip(runs, cuts, strict=True)
        ]
        for choice in product(*by_axis):
            sender = replica + sum(offset for offset, _, _ in choice)
            cut = itemgetter(to_index(there for _, there, _ in choice))
            yield (sender, cut), tuple(here for _, _, here in choice)

    plans = [[list(parts(position)) for position in held.values()] for held in result.held_by]
    wants = [[want for block in theirs for want, _ in block] for theirs in plans]
    received = iter(fetch(("send_recv of", value, "to", target), value.blocks, wants))
    arrays = []
    for position, plan in zip(result.positions, plans[result.world.index], strict=True):
        block = np.empty(tuple(map(count, wanted(position))), value.dtype)
        block = to_gpu(block) if value.on_gpu else block
        for _, here in plan:
            block[to_index(here)] = next(received)
        arrays.append(block)
    return Blocks(result, arrays)


def _may_overlap(first: Runs, second: Runs) -> bool:
    """A quick test by the ends, since each receiver asks it of every piece."""
    return bool(first and second) and (
        first[0].start < second[-1].stop and second[0].start < first[-1].stop
    )


def _replica_for(source: Layout, result: Spread, position: int) -> int:
    """The first position of the source's copy that serves a receiver: its own, if it has one."""
    mesh = source.mesh
    near = mesh.positions.get(result.mesh.ranks[position], position % mesh.size)
    cutting = {split.mesh_dim for axis in source.splits for split in axis}
    at = mesh.coordinates[near]
    return sum(at[dim] * mesh.strides[dim] for dim in range(mesh.ndim) if dim not in cutting)


def _record(value: DistArray, target: Layout, elements: int) -> None:
    if elements:
        what = f"{value} -> {target}"
        tracing.record("send_recv", None, elements * value.dtype.itemsize, what)
