"""Move a DistArray to another layout: by the planner's steps, or by a transfer between meshes."""

from __future__ import annotations

from functools import partial

import numpy as np

from simmesh.comm import along, collectives, tracing
from simmesh.comm.agreement import require_same_everywhere
from simmesh.comm.blocks import Blocks, spread
from simmesh.comm.device import to_gpu
from simmesh.layout import NO_MESH, Layout, Partial, Placement, Replicate, Shard, planner
from simmesh.layout.planner import ReshardStep
from simmesh.layout.runs import piece
from simmesh.tensor.distarray import DistArray, make_partial
from simmesh.tensor.transfer import send_by_position, transfer


def redistribute(value: DistArray, target: Layout) -> DistArray:
    """The same global array, laid out as `target`."""
    source = value.layout
    if source is target or source == target:
        return value
    if source.mesh is not target.mesh and source.mesh != target.mesh:
        return redistribute(_change_mesh(value, target), target)
    blocks, placements = value.blocks, source.placements
    for step in planner.plan(source, target):
        if tracing.listening and step.is_collective:
            before = Layout(target.mesh, placements, target.shape)
            sent = planner.elements_sent(step, before) * value.dtype.itemsize
            what = f"{value.dtype} {target.shape} {step.source} -> {step.target}"
            tracing.record(step.kind, target.mesh.dim_names[step.mesh_dim], sent, what)
        blocks, placements = _run(step, blocks, placements, value), step.placements
    return value.holding(target, blocks)


def gathered(value: DistArray) -> np.ndarray:
    """The global array, for the job to compute with: unlike a look, this is traced."""
    return redistribute(value, Layout.replicated(value.mesh, value.shape)).numpy()


def _run(
    step: ReshardStep, blocks: Blocks, before: tuple[Placement, ...], value: DistArray
) -> Blocks:
    dim = step.mesh_dim
    call = (step.kind, "over", value.mesh.dim_names[dim], "of", value, "to", step.target)
    match step.source, step.target:
        case Replicate(), Shard() as target:
            return _slice(blocks, dim, target)
        case Replicate(), Partial(reduce_type):
            return make_partial(blocks, dim, reduce_type)
        case Shard() as source, Replicate():
            return along.all_gather(call, blocks, dim, source)
        case Shard() as source, Shard() as target:
            length_at = partial(_joined_length, value, before, step)
            return along.all_to_all(call, blocks, dim, source, target, length_at)
        case Partial(reduce_type), Replicate():
            return along.all_reduce(call, blocks, dim, reduce_type)
        case Partial(reduce_type), Shard() as target:
            return along.reduce_scatter(call, blocks, dim, reduce_type, target)
    raise AssertionError(f"the planner has no step {step}")


def _joined_length(
    value: DistArray, before: tuple[Placement, ...], step: ReshardStep, position: int
) -> int:
    """How long the axis that a step cuts anew is, between all the ranks of a position's group."""
    assert isinstance(step.source, Shard)
    joined = Layout(value.mesh, before, value.shape).placing(step.mesh_dim, Replicate())
    return joined.shape_at(position)[step.source.dim]


def _slice(blocks: Blocks, dim: int, target: Shard) -> Blocks:
    mesh, axis = blocks.spread.mesh, target.dim
    pieces = blocks.spread.over(blocks.spread.varying | 1 << dim)
    arrays = []
    for position, block in zip(pieces.positions, blocks.on(pieces), strict=True):
        runs = piece(
            block.shape[axis], mesh.shape[dim], mesh.coordinates[position][dim], target.cut
        )
        arrays.append(collectives.take(block, axis, runs).copy())
    return Blocks(pieces, arrays)


def _change_mesh(value: DistArray, target: Layout) -> DistArray:
    """The value on the target's mesh, where at most steps that move no data are left to do."""
    source = value.layout
    if source.mesh is NO_MESH:
        require_same_everywhere(f"the mesh {target.mesh}", value.blocks.arrays)
        everywhere = spread(target.mesh, 0)
        blocks = Blocks(everywhere, value.blocks.arrays * len(everywhere.positions))
        return value.holding(Layout.replicated(target.mesh, source.shape), blocks)
    if target.mesh is NO_MESH:
        whole = gathered(value)
        return DistArray.without_mesh(to_gpu(whole) if value.on_gpu else whole)
    alike = source.mesh.shape == target.mesh.shape and source.placements == target.placements
    if alike and (source.partials or source.mesh.positions.keys().isdisjoint(target.mesh.ranks)):
        return send_by_position(value, target)
    return transfer(redistribute(value, source.reduced()), target.reduced())
