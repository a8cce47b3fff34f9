"""How the blocks that a local_map function returns fit together, whatever their lengths."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from simmesh.layout import Layout, LayoutError, PlacementsLike, ProcessMesh, Shape, Shard
from simmesh.layout.placement import Ragged


def layouts_of(
    mesh: ProcessMesh, claim: PlacementsLike, shapes: Mapping[int, Shape]
) -> tuple[Layout, Layout]:
    """The layout that blocks of these shapes have, and the one on `mesh` that the result gets.

    They are one layout, unless the lengths are ragged along two mesh dims that split one axis.
    Placements cannot say that. The blocks are then seen on a mesh in which those dims are one, and
    the result has the split rule's pieces.
    """
    try:
        layout = Layout.from_local_shapes(mesh, claim, shapes)
        return layout, layout
    except LayoutError:
        claimed = Layout(mesh, claim, shapes[mesh.ranks[0]])
        if ragged := _with_lengths(claimed, shapes):
            return ragged, ragged
        if merged := _with_lengths(_merged(claimed), shapes):
            return merged, Layout(mesh, claim, merged.shape)
        raise


def _with_lengths(claimed: Layout, shapes: Mapping[int, Shape]) -> Layout | None:
    """The claim, with the first cut of each axis as long as the blocks say. None if that fails."""
    mesh, placements, shape = claimed.mesh, list(claimed.placements), list(claimed.shape)
    if any(len(each) != len(shape) for each in shapes.values()):
        return None
    cut_first = [splits[0].mesh_dim for splits in claimed.all_splits() if splits]
    for dim in cut_first:
        cut = placements[dim]
        assert isinstance(cut, Shard)
        inside = claimed.cutters(cut.dim, skip=dim)
        lengths = tuple(
            sum(shapes[mesh.ranks[index * mesh.strides[dim] + at]][cut.dim] for at in inside)
            for index in range(mesh.shape[dim])
        )
        shape[cut.dim] = sum(lengths)
        by_the_rule = Layout(mesh, placements, shape)
        if cut.cut == 1 and not _fits(by_the_rule, shapes, cut.dim):
            placements[dim] = Ragged(cut.dim, 1, cut.shard_order, lengths)
    layout = Layout(mesh, placements, shape)
    return layout if all(_fits(layout, shapes, axis) for axis in range(len(shape))) else None


def _fits(layout: Layout, shapes: Mapping[int, Shape], axis: int) -> bool:
    return all(layout.local_shape(rank)[axis] == shape[axis] for rank, shape in shapes.items())


def _merged(claimed: Layout) -> Layout:
    """The same claim on a mesh in which the dims that split one axis are one dim."""
    mesh, placements = claimed.mesh, claimed.placements
    if any(isinstance(p, Shard) and p.cut != 1 for p in placements):
        return claimed
    groups = [[split.mesh_dim for split in splits] for splits in claimed.all_splits() if splits]
    groups += [[dim] for dim, p in enumerate(placements) if not isinstance(p, Shard)]
    ranks = mesh.mesh.transpose([dim for group in groups for dim in group])
    sizes = [math.prod(mesh.shape[dim] for dim in group) for group in groups]
    names = ["+".join(mesh.dim_names[dim] for dim in group) for group in groups]
    firsts = [placements[group[0]] for group in groups]
    plain = [replace(p, shard_order=None) if isinstance(p, Shard) else p for p in firsts]
    return Layout(ProcessMesh(ranks.reshape(sizes), names), plain, claimed.shape)
