"""What a stack says about a tensor's layout: a DTensor's placements, a checkpoint's chunks."""

from collections.abc import Mapping

import numpy as np

from simmesh.compare.roles import Holder
from simmesh.compare.tiling import Declared
from simmesh.formats.stored import Array, Claim, Stored
from simmesh.layout import Layout, ProcessMesh, R, Shard, as_placements


def claimed(
    pieces: Mapping[Holder, Stored], mesh: ProcessMesh, reference: Stored
) -> list[tuple[ProcessMesh, Declared]]:
    """The meshes to try, each with what the stack says about its dims. Often that is not all."""
    unknown = mesh, (None,) * mesh.ndim
    claims = [piece.claim for piece in pieces.values() if piece.claim]
    if not claims:
        return [unknown]
    claim, placements = claims[0], as_placements(claims[0].placements)
    if not claim.mesh_shape:
        return [(mesh, placements)]
    if any(isinstance(p, Shard) and p.dim >= len(reference.shape) for p in placements):
        return [unknown]
    dims = _dims_of(claim, mesh)
    if dims is not None:
        by_dim = dict(zip(dims, placements, strict=True))
        return [(mesh, tuple(map(by_dim.get, range(mesh.ndim))))]
    groups = np.array(
        sorted({c.ranks for c in claims if c.ranks and c.mesh_shape == claim.mesh_shape})
    )
    if sorted(groups.flat) != sorted(holder.rank for holder in pieces):
        return [unknown]
    # A mesh of the stack's own, with one more dim for the other groups of its kind.
    given = claim.dim_names or ("",) * len(placements)
    names = [name if str(name).isidentifier() else f"dim{n}" for n, name in enumerate(given)]
    if len(groups) == 1:
        return [(ProcessMesh(groups.reshape(claim.mesh_shape), names), placements), unknown]
    own = ProcessMesh(groups.reshape(-1, *claim.mesh_shape), ["_".join(["beside", *names]), *names])
    return [(own, (None, *placements)), unknown]


def _dims_of(claim: Claim, mesh: ProcessMesh) -> list[int] | None:
    """Our dims that the stack's mesh has, if its ranks lie along them as ours do."""
    sizes = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    if claim.dim_names and tuple(map(sizes.get, claim.dim_names)) == claim.mesh_shape:
        dims = list(map(mesh.dim_names.index, claim.dim_names))
    elif claim.mesh_shape == mesh.shape:
        dims = list(range(mesh.ndim))
    else:
        return None
    for at, rank in zip(np.ndindex(claim.mesh_shape), claim.ranks or (), strict=False):
        if rank not in mesh or at != tuple(mesh.coordinate(rank)[dim] for dim in dims):
            return None
    return dims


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
