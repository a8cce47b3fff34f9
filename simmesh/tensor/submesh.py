"""A tensor on a mesh, seen as one tensor on each sub-mesh, and back: experts live on sub-meshes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simmesh.comm.blocks import Blocks, spread
from simmesh.layout import Layout, LayoutError, PlacementsLike, ProcessMesh, R, Shard, as_mesh
from simmesh.layout.placement import Ragged
from simmesh.layout.runs import Runs, count, locate, merge, select
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.placing import move, require_equal_replicas
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.rules import dual, share_of_term
from simmesh.tensor.tensor import Tensor, as_tensor, derive
from simmesh.tensor.transfer import collect


def moe_sub_mesh_tensors(
    dist_tensor: Tensor,
    global_mesh: ProcessMesh | str | None = None,
    local_mesh_dim: int | str | None = None,
    global_placements: PlacementsLike | None = None,
) -> list[Tensor]:
    """One tensor for each sub-mesh, made of the blocks of `dist_tensor` that its ranks hold.

    There is a sub-mesh for each index along `local_mesh_dim`, by default the last. The tensor is
    first resharded to `global_mesh` and `global_placements`, if they are given.
    """
    tensor = as_tensor(dist_tensor)
    mesh = tensor.value.mesh if global_mesh is None else as_mesh(global_mesh)
    dim = mesh.dim(-1 if local_mesh_dim is None else local_mesh_dim)
    wanted = tensor.placements if global_placements is None else global_placements
    layout = Layout(mesh, wanted, tensor.shape)
    if layout != tensor.value.layout:
        tensor = move(tensor, layout)
    parts = _split(tensor.value, dim)

    def backward(*grads: DistArray | None) -> list[DistArray]:
        whole = [
            redistribute(grad or part.map(np.zeros_like), part.layout.reduced())
            for grad, part in zip(grads, parts, strict=True)
        ]
        return [_join(whole, _dual_on(layout, dim), dim).times(1 / _share_on(layout, dim))]

    return derive(parts, [tensor], backward)


def moe_global_mesh_tensor(
    local_tensor_list: Sequence[Tensor],
    mesh: ProcessMesh | str,
    placements: PlacementsLike,
    local_mesh_dim: int | str = -1,
) -> Tensor:
    """The inverse of `moe_sub_mesh_tensors`: one tensor from a part on each sub-mesh.

    local_tensor_list: a part for each index along `local_mesh_dim`. One that is not yet on its
        sub-mesh is moved there.
    mesh, placements: those of the result.
    """
    mesh, parts = as_mesh(mesh), [as_tensor(part) for part in local_tensor_list]
    dim = mesh.dim(local_mesh_dim)
    given, layout = _layouts_of_whole(parts, mesh, placements, dim)
    for n, sub_mesh in enumerate(mesh.sub_meshes(dim)):
        expected = _part_layout(given, dim, sub_mesh, parts[n].shape)
        parts[n] = parts[n] if parts[n].value.layout == expected else move(parts[n], expected)
    value = _join([part.value for part in parts], given, dim)
    if given.placements[dim] == R:
        _require_equal_parts(value, dim)

    def backward(grad: DistArray) -> list[DistArray]:
        grad = redistribute(grad, _dual_on(given, dim))
        return _split(grad.times(_share_on(given, dim)), dim)

    return derive([redistribute(value, layout)], parts, backward)[0]


def _layouts_of_whole(
    parts: list[Tensor], mesh: ProcessMesh, placements: PlacementsLike, dim: int
) -> tuple[Layout, Layout]:
    """The layout that the parts form as they are, and the one that was asked for."""
    name = mesh.dim_names[dim]
    if len(parts) != mesh.shape[dim]:
        raise LayoutError(f"{name} of {mesh} needs {mesh.shape[dim]} parts, not {len(parts)}")
    shape = list(parts[0].shape)
    along = Layout(mesh, placements, shape).placements[dim]
    axis = along.dim if isinstance(along, Shard) else len(shape)
    for part in parts:
        others = [n for a, n in enumerate(part.shape) if a != axis]
        kind = (part.dtype, part.device, part.ndim, others)
        if kind != (parts[0].dtype, parts[0].device, len(shape), shape[:axis] + shape[axis + 1 :]):
            raise LayoutError(
                f"{parts[0]} and {part} cannot be joined as {along} over {name}: "
                "parts need one dtype and device, and one length along every axis that is not split"
            )
    if not isinstance(along, Shard):
        return (Layout(mesh, placements, shape),) * 2
    lengths = tuple(part.shape[axis] for part in parts)
    shape[axis] = sum(lengths)
    layout = Layout(mesh, placements, shape)
    if lengths == tuple(count(_window(layout, dim, n)[axis]) for n in range(len(parts))):
        return layout, layout
    if along.split_factor > 1 or not _cuts_first(layout, dim):
        raise LayoutError(f"parts of lengths {lengths} along axis {axis} do not fit {layout}")
    # Lengths that break the split rule are evened out by an all-to-all.
    ragged = list(layout.placements)
    ragged[dim] = Ragged(axis, 1, along.shard_order, lengths)
    return Layout(mesh, ragged, shape), layout


def _window(layout: Layout, dim: int, index: int) -> tuple[Runs, ...]:
    """The global indices that the sub-mesh at `index` holds between its ranks."""
    window = [merge([range(length)]) for length in layout.shape]
    if isinstance(along := layout.placements[dim], Shard) and layout.mesh.shape[dim] > 1:
        start = index * layout.mesh.strides[dim]
        inside = [start + offset for offset in layout.cutters(along.dim, skip=dim)]
        runs = [run for position in inside for run in layout.runs_at(position)[along.dim]]
        window[along.dim] = merge(sorted(runs, key=lambda run: run.start))
    return tuple(window)


def _cuts_first(layout: Layout, dim: int) -> bool:
    return all(split.mesh_dim != dim for axis in layout.splits for split in axis[1:])


def _part_layout(whole: Layout, dim: int, sub_mesh: ProcessMesh, shape: Sequence[int]) -> Layout:
    return Layout(sub_mesh, whole.placing(dim, R).placements, shape)


def _split(value: DistArray, dim: int) -> list[DistArray]:
    whole, mesh, parts = value.layout, value.mesh, []
    for index, sub_mesh in enumerate(mesh.sub_meshes(dim)):
        window = _window(whole, dim, index)
        layout = _part_layout(whole, dim, sub_mesh, list(map(count, window)))
        held = spread(sub_mesh, value.blocks.spread.varying & ~(1 << dim))
        if not _cuts_first(whole, dim):
            # Inside another dim's cut, uneven blocks may not follow the part's own split rule.
            runs = [tuple(map(select, window, layout.runs_at(p))) for p in range(sub_mesh.size)]
            blocks = collect(value, held, runs.__getitem__, layout)
        else:
            positions = [mesh.positions[sub_mesh.ranks[p]] for p in held.positions]
            blocks = Blocks(held, list(map(value.blocks.at, positions)))
        parts.append(value.holding(layout, blocks))
    return parts


def _join(parts: Sequence[DistArray], whole: Layout, dim: int) -> DistArray:
    mesh, varying = whole.mesh, 1 << dim if whole.mesh.shape[dim] > 1 else 0
    for part in parts:
        varying |= part.blocks.spread.varying
    sources = [part.blocks for part in parts]
    if not _cuts_first(whole, dim):
        for index, part in enumerate(parts):
            window = _window(whole, dim, index)
            runs = [tuple(map(locate, window, whole.runs(rank))) for rank in part.mesh.ranks]
            sources[index] = collect(part, part.blocks.spread, runs.__getitem__, whole)

    def block_at(position: int) -> object:
        source = sources[mesh.coordinates[position][dim]]
        return source.at(source.spread.mesh.positions[mesh.ranks[position]])

    return parts[0].holding(whole, Blocks.build(spread(mesh, varying), block_at))


def _require_equal_parts(value: DistArray, dim: int) -> None:
    if value.mesh.shape[dim] > 1:
        require_equal_replicas(value.layout, value.locals("moe_global_mesh_tensor"))


def _dual_on(layout: Layout, dim: int) -> Layout:
    """Copies along `dim` each add to the gradient, and terms each get all of it."""
    return dual(layout, [d != dim for d in range(layout.mesh.ndim)])


def _share_on(layout: Layout, dim: int) -> float:
    alone = [p if d == dim else R for d, p in enumerate(layout.placements)]
    return share_of_term(Layout(layout.mesh, alone, layout.shape))
