"""Pieces as a layout file's `[pieces]` table describes them. No value has a say here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from simmesh.compare.align.arrangement import Arrangement
from simmesh.compare.align.locate import flat_patches, spelled_out
from simmesh.compare.align.placed import Placed
from simmesh.compare.diagnoses import Cause
from simmesh.compare.evidence import Evidence
from simmesh.compare.limits import Context
from simmesh.compare.roles import Holder
from simmesh.compare.tiling import Tile, Tiling, tile
from simmesh.compare.verdict import by_shape
from simmesh.formats.layout_pieces import Form
from simmesh.formats.stored import Array, LazyArrays, Shape, Stored
from simmesh.layout import Layout, Placement, Shard

Placements = tuple[Placement, ...]


class _Misfit(Exception):
    """The pieces' shapes are not those that the table describes."""


def as_declared(
    name: str,
    reference: Array,
    pieces: Mapping[Holder, Stored],
    form: Form,
    context: Context,
) -> tuple[Evidence, Placed]:
    def holding(by_rank: Mapping[int, Stored]) -> Evidence:
        return Evidence(name, reference, LazyArrays(by_rank), form.mesh, context)

    shape, placements = (reference.size,) if form.flat else reference.shape, form.placements
    evidence = holding({holder.rank: piece for holder, piece in pieces.items()})
    try:
        calls: dict[int, list[Stored]] = {}
        for holder in sorted(pieces):
            calls.setdefault(holder.rank, []).append(_undone(pieces[holder], form))
        by_rank = {rank: _joined(own, form.micro_batches) for rank, own in calls.items()}
        if form.padded:
            by_rank = _unpadded(by_rank, evidence, placements, shape)
        evidence = holding(by_rank)
        if form.flat:
            return evidence, _flat(evidence, by_rank, placements)
        tilings = by_shape(evidence, placements)
        orders = _orders(form, placements, shape)
    except _Misfit as misfit:
        fix = "Correct its entry under [pieces], or the run."
        return evidence, Placed(fault=Cause("shape", f"It is not as declared: {misfit}.", fix))
    return evidence, Placed(
        [evidence.under(_reordered(t, orders), inferred=False) for t in tilings]
    )


def _mapped(piece: Stored, function: Callable[[Array], Array]) -> Stored:
    shape = function(np.broadcast_to(np.False_, piece.shape)).shape
    return replace(piece, shape=shape, load=lambda: function(piece.load()))


def _undone(piece: Stored, form: Form) -> Stored:
    """Its own part of a fused tensor, with the reference's order of axes."""
    if part := form.part:
        if not -len(piece.shape) <= part.axis < len(piece.shape):
            raise _Misfit(f"a piece of shape {piece.shape} has no axis {part.axis}")
        length = piece.shape[part.axis]
        if length % (part.groups * sum(part.shares)):
            raise _Misfit(f"a length of {length} has no {part.groups} x {sum(part.shares)} shares")
        shares = np.arange(length).reshape(part.groups, sum(part.shares), -1 if length else 0)
        start = sum(part.shares[: part.index])
        indices = shares[:, start : start + part.shares[part.index]].ravel()
        piece = _mapped(piece, partial(np.take, indices=indices, axis=part.axis))
    if form.axes:
        if len(form.axes) != len(piece.shape):
            raise _Misfit(f"a piece of shape {piece.shape} lacks the axes {list(form.axes)}")
        piece = _mapped(piece, partial(np.transpose, axes=np.argsort(form.axes)))
    return piece


def _joined(calls: list[Stored], axis: int | None) -> Stored:
    if len(calls) == 1:
        return calls[0]
    if axis is None:
        raise _Misfit(f"a rank has {len(calls)} pieces, and no axis is given for micro_batches")
    try:
        shape = np.concatenate([np.broadcast_to(np.False_, c.shape) for c in calls], axis).shape
    except ValueError:
        raise _Misfit(f"a rank's micro-batches cannot be joined along axis {axis}") from None
    return replace(
        calls[0], shape=shape, load=lambda: np.concatenate([c.load() for c in calls], axis)
    )


def _unpadded(
    by_rank: dict[int, Stored], evidence: Evidence, placements: Placements, shape: Shape
) -> dict[int, Stored]:
    """The pieces are shards of a longer tensor, whose end is cut off."""
    mesh, shapes = evidence.holders, {rank: piece.shape for rank, piece in by_rank.items()}
    if len(by_rank) < mesh.size or any(len(local) != len(shape) for local in shapes.values()):
        return by_rank
    padded = np.sum(list(shapes.values()), axis=0)
    for placement, size in zip(placements, mesh.shape, strict=True):
        if isinstance(placement, Shard):
            padded[placement.dim] *= size
    if not (
        tiling := tile(Layout(mesh, placements, tuple((padded // mesh.size).tolist())), shapes)
    ):
        raise _Misfit("the pieces are not the shards of one longer tensor")
    cut = {}
    for block in tiling.blocks:
        kept = zip(block.axes, shape, strict=True)
        index = tuple(slice(int((spelled_out(axis) < length).sum())) for axis, length in kept)
        for rank in (rank for ranks in block.copies for rank in ranks):
            cut[rank] = _mapped(by_rank[rank], partial(lambda index, array: array[index], index))
    return cut


def _flat(evidence: Evidence, by_rank: dict[int, Stored], placements: Placements) -> Placed:
    shape, mesh = evidence.reference.shape or (1,), evidence.holders
    shapes = dict.fromkeys(mesh.ranks, (0,)) | {rank: p.shape for rank, p in by_rank.items()}
    if not (tiling := tile(Layout(mesh, placements, (math.prod(shape),)), shapes)):
        raise _Misfit(f"the flat pieces do not add up to {math.prod(shape):,} values")
    patches = {
        Holder(rank): flat_patches(0, run.start, run.stop - run.start, shape)
        for block in tiling.blocks
        for run in block.axes
        for (rank,) in block.copies
        if rank in by_rank and isinstance(run, slice)
    }
    pieces = {holder: by_rank[holder.rank] for holder in patches}
    found = Arrangement(shape, {h: piece.shape for h, piece in pieces.items()}, patches)
    return Placed([found.apply(evidence, pieces)])


def _orders(form: Form, placements: Placements, shape: Shape) -> dict[int, Array]:
    """For an axis that is not cut in order: the indices that its shards have, end to end."""
    orders = {}
    for kind, dim in (("zigzag", form.zigzag), ("strided", form.strided)):
        if dim is None:
            continue
        at = form.mesh.dim_names.index(dim)
        placement, size = placements[at], form.mesh.shape[at]
        assert isinstance(placement, Shard)
        axis = placement.dim % len(shape)
        indices = np.arange(shape[axis])
        if kind == "strided":
            orders[axis] = np.concatenate([indices[start::size] for start in range(size)])
        elif shape[axis] % (2 * size):
            raise _Misfit(f"a length of {shape[axis]} has no {2 * size} equal chunks for a zigzag")
        else:
            chunks = indices.reshape(2 * size, -1)
            orders[axis] = np.hstack([chunks[:size], chunks[::-1][:size]]).ravel()
    return orders


def _reordered(tiling: Tiling, orders: Mapping[int, Array]) -> Tiling:
    if not orders:
        return tiling
    blocks = (
        Tile(tuple(orders[n][a] if n in orders else a for n, a in enumerate(b.axes)), b.copies)
        for b in tiling.blocks
    )
    return Tiling(None, tuple(blocks), tiling.reductions)
