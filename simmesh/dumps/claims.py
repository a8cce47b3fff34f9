"""What a stack says about a tensor's layout: a DTensor's placements, a checkpoint's chunks."""

from collections.abc import Mapping

import numpy as np

from simmesh.compare.tiling import Declared
from simmesh.formats.stored import Array, Claim, Stored
from simmesh.layout import Layout, ProcessMesh, R, Shard, as_placements


def on_mesh(claim: Claim | None, mesh: ProcessMesh, reference: Stored) -> Declared:
    """What a stack's claim says about our mesh. Often it knows only some of the dims."""
    unknown = (None,) * mesh.ndim
    if claim is None:
        return unknown
    placements = as_placements(claim.placements)
    if not claim.mesh_shape:
        return placements
    if any(isinstance(p, Shard) and p.dim >= len(reference.shape) for p in placements):
        return unknown
    sizes = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    if claim.dim_names and tuple(map(sizes.get, claim.dim_names)) == claim.mesh_shape:
        by_name = dict(zip(claim.dim_names, placements, strict=True))
        return tuple(map(by_name.get, mesh.dim_names))
    return placements if claim.mesh_shape == mesh.shape else unknown


def cut_checkpointed(
    tensor: Stored, reference: Stored, mesh: ProcessMesh, declared: Declared | None
) -> tuple[Mapping[int, Array], Declared]:
    """A checkpoint keeps one copy of each block. Deal the tensor out again, to name the ranks."""
    whole = tensor.load()
    placements = [R if p is None or p.is_partial() else p for p in declared or _cuts(tensor, mesh)]
    if whole.ndim != len(reference.shape):
        placements = [R] * mesh.ndim
    layout = Layout(mesh, placements, whole.shape)
    blocks: dict[object, Array] = {}  # replicas share an array, which is then compared once
    for rank in mesh.ranks:
        if layout.runs(rank) not in blocks:
            blocks[layout.runs(rank)] = np.asarray(whole[layout.index(rank)])
    return {rank: blocks[layout.runs(rank)] for rank in mesh.ranks}, layout.placements


def _cuts(tensor: Stored, mesh: ProcessMesh) -> Declared:
    """The axis that each mesh dim cuts, going by which rank wrote which chunk."""
    chunks = [chunk for chunk in tensor.chunks if chunk.rank in mesh]
    cuts = []
    for dim in range(mesh.ndim):
        lines: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        for chunk in chunks:
            at = mesh.coordinate(chunk.rank)
            lines.setdefault(at[:dim] + at[dim + 1 :], []).append(chunk.start)
        axes = {
            axis
            for starts in lines.values()
            for axis, along in enumerate(zip(*starts, strict=True))
            if len(set(along)) > 1
        }
        cuts.append(Shard(axes.pop()) if len(axes) == 1 else R)
    return tuple(cuts)
