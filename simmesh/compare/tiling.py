"""Where each rank's piece belongs in the reference, worked out from shapes alone."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from simmesh.compare.measure import Axes
from simmesh.formats.stored import Array, Shape
from simmesh.layout import Layout, Partial, Placement, ProcessMesh, R, Shard, format_placements
from simmesh.layout.runs import count

# One entry for each mesh dim. None is a placement that nobody declared.
Declared = tuple[Placement | None, ...]


class Tile(NamedTuple):
    """A part of the tensor. Each copy of it is one rank's piece, or several Partial terms."""

    axes: Axes
    copies: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Tiling:
    """Blocks that make up a tensor. Those that were found by value have no `layout`."""

    layout: Layout | None
    blocks: tuple[Tile, ...]
    reductions: tuple[tuple[str, int], ...] = ()  # of a copy's terms, row-major: (kind, how many)

    def __str__(self) -> str:
        return format_placements(self.layout.placements) if self.layout else "by value"


def holders_mesh(mesh: ProcessMesh, ranks: Collection[int]) -> ProcessMesh:
    """The smallest sub-mesh that has all these ranks."""
    if len(ranks) == mesh.size:
        return mesh
    used = [sorted(set(along)) for along in zip(*map(mesh.coordinate, ranks), strict=True)]
    return ProcessMesh(mesh.mesh[np.ix_(*used)], mesh.dim_names)


def tile(layout: Layout, shapes: Mapping[int, Shape]) -> Tiling | None:
    """How pieces of these shapes tile the tensor, or None if they do not."""
    return _tile(layout, tuple([shapes[rank] for rank in layout.mesh.ranks]))


@lru_cache(maxsize=64)
def tile_by_rule(layout: Layout) -> Tiling:
    """The tiling of pieces that follow the split rule."""
    return _group(layout, [axes_by_rule(layout, at) for at in _first_positions(layout)])


def lengths_of(axes: Axes) -> Shape:
    return tuple(a.stop - a.start if isinstance(a, slice) else len(a) for a in axes)


@lru_cache(maxsize=64)
def _tile(layout: Layout, shapes: tuple[Shape, ...]) -> Tiling | None:
    lengths = _length_grid(layout.mesh, shapes, len(layout.shape))
    if lengths is None:
        return None
    cutters = [[split.mesh_dim for split in splits] for splits in layout.splits]
    if not all(_adds_up(lengths[..., a], cutters[a], n) for a, n in enumerate(layout.shape)):
        return None
    firsts = _first_positions(layout)
    if any(isinstance(s.cut, int) and s.cut > 1 for splits in layout.splits for s in splits):
        fits = all(layout.shape_at(at) == shapes[at] for at in firsts)
        return tile_by_rule(layout) if fits else None
    # Plain shards may have any lengths: each starts where the one before it ends.
    ends = [_ends(lengths[..., axis], dims).ravel().tolist() for axis, dims in enumerate(cutters)]
    boxes: list[Axes] = [
        tuple([slice(end[at] - n, end[at]) for end, n in zip(ends, shapes[at], strict=True)])
        for at in firsts
    ]
    return _group(layout, boxes)


def _length_grid(mesh: ProcessMesh, shapes: tuple[Shape, ...], ndim: int) -> Array | None:
    """[*mesh.shape, ndim]: the length of each position's piece along each axis."""
    if any(len(shape) != ndim for shape in shapes):
        return None
    return np.array(shapes, np.int64).reshape(*mesh.shape, ndim)


def _along(lengths: Array, dims: Collection[int]) -> Array:
    """The lengths at index 0 of every other mesh dim."""
    return lengths[tuple(slice(None) if d in dims else slice(1) for d in range(lengths.ndim))]


def _adds_up(lengths: Array, dims: Collection[int], total: int) -> bool:
    """Whether the lengths vary along these mesh dims only, and cover the axis once."""
    line = _along(lengths, dims)
    return bool(line.sum() == total and (line == lengths).all())


def _ends(lengths: Array, dims: list[int]) -> Array:
    order = [*dims, *(d for d in range(lengths.ndim) if d not in dims)]
    line = _along(lengths, dims).transpose(order)
    ends = line.cumsum().reshape(line.shape).transpose(np.argsort(order))
    return np.broadcast_to(ends, lengths.shape)


def axes_by_rule(layout: Layout, position: int) -> Axes:
    axes: list[slice | Array] = []
    for runs in layout.runs_at(position):
        if len(runs) > 1:
            axes.append(np.concatenate([np.arange(run.start, run.stop) for run in runs]))
        else:
            start = runs[0].start if runs else 0
            axes.append(slice(start, start + count(runs)))
    return tuple(axes)


def _by_role(layout: Layout, grid: Array) -> Array:
    """A grid of the mesh's shape, rearranged as [block, copy, Partial term]."""
    roles = [_dims(layout, kind) for kind in (Shard, type(R), Partial)]
    sizes = [math.prod(grid.shape[dim] for dim in dims) for dims in roles]
    return grid.transpose([dim for dims in roles for dim in dims]).reshape(sizes)


def _dims(layout: Layout, kind: type[Placement]) -> tuple[int, ...]:
    return tuple(dim for dim, p in enumerate(layout.placements) if isinstance(p, kind))


def _first_positions(layout: Layout) -> list[int]:
    positions = np.arange(layout.mesh.size).reshape(layout.mesh.shape)
    return list(_by_role(layout, positions)[:, 0, 0].tolist())


def _group(layout: Layout, boxes: list[Axes]) -> Tiling:
    ranks = _by_role(layout, layout.mesh.mesh).tolist()
    blocks = (Tile(axes, tuple(map(tuple, rows))) for axes, rows in zip(boxes, ranks, strict=True))
    reductions = tuple((kind, layout.mesh.shape[dim]) for dim, kind in layout.partials)
    return Tiling(layout, tuple(blocks), reductions)


def tilings(
    mesh: ProcessMesh, declared: Declared, shape: Shape, shapes: Mapping[int, Shape]
) -> Iterator[Tiling]:
    """Every tiling that the shapes allow, with Replicate or a plain Shard where none is declared.

    Inference never tries Partial or another shard order. Nearly any bug fits one of those.
    """
    choices = [
        [given] if given else [R, *map(Shard, range(len(shape) if size > 1 else 0))]
        for given, size in zip(declared, mesh.shape, strict=True)
    ]
    in_order = tuple([shapes[rank] for rank in mesh.ranks])
    candidates: Iterator[tuple[Placement, ...]] = product(*choices)
    if None in declared:
        candidates = _covering(candidates, _length_grid(mesh, in_order, len(shape)), shape)
    for placements in candidates:
        if tiling := _tile(Layout(mesh, placements, shape), in_order):
            yield tiling


def _covering(
    candidates: Iterator[tuple[Placement, ...]], lengths: Array | None, shape: Shape
) -> Iterator[tuple[Placement, ...]]:
    """A quick sieve. There are many candidates, but few sets of dims that can cut one axis."""
    if lengths is None:
        return
    known: dict[tuple[int, tuple[int, ...]], bool] = {}

    def covers(axis: int, placements: tuple[Placement, ...]) -> bool:
        names = (axis, axis - len(shape))
        dims = tuple(d for d, p in enumerate(placements) if isinstance(p, Shard) and p.dim in names)
        if (axis, dims) not in known:
            known[axis, dims] = _adds_up(lengths[..., axis], dims, shape[axis])
        return known[axis, dims]

    yield from (each for each in candidates if all(covers(a, each) for a in range(len(shape))))
