"""Layout: a mesh, placements and a global shape, and so the indices that each rank holds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmesh.layout.errors import LayoutError
from simmesh.layout.mesh import NO_MESH, ProcessMesh
from simmesh.layout.notation import PlacementsLike, as_placements, format_placements
from simmesh.layout.placement import Partial, Placement, R, Ragged, Shard, Split, shard
from simmesh.layout.runs import Runs, count, merge, piece, select, to_index

Shape = tuple[int, ...]
# For each axis, the cuts that are made in it, outermost first.
Splits = tuple[tuple[Split, ...], ...]


class Layout:
    """Which part of a tensor each rank holds. It knows nothing of data or processes.

    `splits` and `partials` say the same as `placements`, in the form that the algorithms use.
    They leave out mesh dims of size 1, where every placement means the same. `varying` has bit
    `d` set where blocks differ along mesh dim `d`.
    """

    __slots__ = ("_hash", "_key", "mesh", "partials", "placements", "shape", "splits", "varying")

    def __init__(self, mesh: ProcessMesh, placements: PlacementsLike, shape: Iterable[int]) -> None:
        self.mesh, self.shape = mesh, tuple(shape)
        given = as_placements(placements)
        try:
            found = _arrange(mesh.shape, given, len(self.shape))
        except LayoutError as error:
            where = f"{format_placements(given)} on {mesh} for shape {self.shape}"
            raise LayoutError(f"cannot use the placements {where}: {error}") from None
        self.placements, self.splits, self.partials, self.varying, text = found
        self._key = (self.shape, text, mesh, mesh.dim_names)
        self._hash = hash(self._key)

    @classmethod
    def replicated(cls, mesh: ProcessMesh, shape: Iterable[int]) -> Layout:
        return _replicated(mesh, mesh.dim_names, tuple(shape))

    @classmethod
    def from_local_shapes(
        cls, mesh: ProcessMesh, placements: PlacementsLike, shapes: Mapping[int, Shape]
    ) -> Layout:
        """The layout in which each rank's block has the given shape."""
        first = shapes[mesh.ranks[0]]
        layout = cls(mesh, placements, first)
        if all(len(shape) == len(first) for shape in shapes.values()):
            total = [
                sum(shapes[mesh.ranks[position]][axis] for position in layout.cutters(axis))
                for axis in range(len(first))
            ]
            layout = cls(mesh, placements, total)
        for rank in mesh.ranks:
            if shapes[rank] != layout.local_shape(rank):
                raise LayoutError(
                    f"the local shapes do not fit {layout}: rank {rank} has {shapes[rank]} but "
                    f"should have {layout.local_shape(rank)}. Replicas and Partial terms need one "
                    "shape, and n indices over k positions go in chunks of ceil(n/k)"
                )
        return layout

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def cutters(self, axis: int, skip: int | None = None) -> tuple[int, ...]:
        """One position for each piece of `axis`: at index 0 on other mesh dims, and on `skip`."""
        return _positions(self.mesh.shape, tuple(d for d, _ in self.splits[axis] if d != skip))

    def first_copy(self) -> tuple[int, ...]:
        """The positions that hold the tensor once. The terms of one piece are adjacent."""
        dims = [dim for axis in (*self.splits, self.partials) for dim, _ in axis]
        return _positions(self.mesh.shape, tuple(dims))

    def runs_at(self, position: int) -> tuple[Runs, ...]:
        """The global indices, along each axis, of the block at a position of the mesh."""
        sizes, axes = self.mesh.shape, zip(self.shape, self.splits, strict=True)
        return tuple([_runs(length, splits, sizes, position) for length, splits in axes])

    def index_at(self, position: int) -> tuple[slice | NDArray[np.int64], ...]:
        """The NumPy index that cuts the block at a position out of the global array."""
        return to_index(self.runs_at(position))

    def shape_at(self, position: int) -> Shape:
        return tuple(map(count, self.runs_at(position)))

    def runs(self, rank: int) -> tuple[Runs, ...]:
        """The global indices, along each axis, of the block that `rank` holds."""
        self.mesh.coordinate(rank)
        return self.runs_at(self.mesh.positions[rank])

    def index(self, rank: int) -> tuple[slice | NDArray[np.int64], ...]:
        """The NumPy index that cuts `rank`'s block out of the global array."""
        return to_index(self.runs(rank))

    def local_shape(self, rank: int) -> Shape:
        return tuple(map(count, self.runs(rank)))

    def placing(self, dim: int, placement: Placement) -> Layout:
        """This layout with one mesh dim changed. A new Shard cuts inside those already there."""
        axes = [[s for s in splits if s.mesh_dim != dim] for splits in self.all_splits()]
        others: list[Placement] = [p if isinstance(p, Partial) else R for p in self.placements]
        others[dim] = R if isinstance(placement, Shard) else placement
        if isinstance(placement, Shard):
            alone = [placement if d == dim else R for d in range(self.mesh.ndim)]
            Layout(self.mesh, alone, self.shape)  # refuses an axis out of range
            axes[placement.dim].append(Split(dim, placement.cut))
        return Layout(self.mesh, placements_of(axes, others), self.shape)

    def all_splits(self) -> Splits:
        """`splits`, with the mesh dims of size 1 too."""
        return _splits(self.placements, len(self.shape))

    def met_on(self, mesh: ProcessMesh) -> Layout:
        """This layout; or, if it has no mesh of its own, Replicate on `mesh`."""
        return Layout.replicated(mesh, self.shape) if self.mesh is NO_MESH else self

    def reduced(self) -> Layout:
        """This layout with Replicate in place of every Partial."""
        if Partial not in map(type, self.placements):
            return self
        return _reduced(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Layout], tuple[object, ...]]:
        # The hash of a string differs from process to process, so it must not travel.
        return Layout, (self.mesh, self.placements, self.shape)

    def __repr__(self) -> str:
        where = f"{self._key[1]} on {self.mesh}" if self.mesh.ndim else "on no mesh"
        return f"{self.shape} {where}"


@lru_cache(maxsize=1024)
def _replicated(mesh: ProcessMesh, names: tuple[str, ...], shape: Shape) -> Layout:
    """Equal meshes may have other names, so those are part of the key."""
    return Layout(mesh, (R,) * mesh.ndim, shape)


@lru_cache(maxsize=1024)
def _reduced(layout: Layout) -> Layout:
    whole = [R if isinstance(p, Partial) else p for p in layout.placements]
    return Layout(layout.mesh, whole, layout.shape)


def placements_of(
    axes: Sequence[Sequence[Split]], others: Sequence[Placement]
) -> tuple[Placement, ...]:
    """The placements that make these cuts in each axis, and are `others` on the other mesh dims."""
    placements = list(others)
    for axis, splits in enumerate(axes):
        in_mesh_order = all(a.mesh_dim < b.mesh_dim for a, b in pairwise(splits))
        for order, (dim, cut) in enumerate(splits):
            placements[dim] = shard(axis, cut, None if in_mesh_order else order)
    return tuple(placements)


@lru_cache(maxsize=32_768)
def _runs(length: int, splits: tuple[Split, ...], sizes: Shape, position: int) -> Runs:
    """Apply the split rule for each cut of an axis, each to what the one before has left."""
    runs = merge([range(length)])
    for dim, cut in splits:
        index = position // math.prod(sizes[dim + 1 :]) % sizes[dim]
        runs = select(runs, piece(count(runs), sizes[dim], index, cut))
    return runs


@lru_cache(maxsize=4096)
def _positions(sizes: Shape, dims: tuple[int, ...]) -> tuple[int, ...]:
    strides = [math.prod(sizes[dim + 1 :]) for dim in dims]
    steps = [
        range(0, sizes[dim] * stride, stride) for dim, stride in zip(dims, strides, strict=True)
    ]
    return tuple(map(sum, product(*steps)))


class _Arrangement(NamedTuple):
    placements: tuple[Placement, ...]
    splits: Splits
    partials: tuple[tuple[int, str], ...]
    varying: int
    text: str


@lru_cache(maxsize=4096)
def _arrange(sizes: Shape, given: tuple[Placement, ...], ndim: int) -> _Arrangement:
    """Check placements, and derive all that does not depend on the lengths of the axes."""
    if len(given) != len(sizes):
        raise LayoutError(
            f"the mesh has {len(sizes)} dim(s) but there are {len(given)} placement(s). "
            "Give one for each mesh dim, with R where nothing is split"
        )
    placements = tuple(_with_positive_axis(p, ndim) for p in given)
    splits = tuple(
        tuple(split for split in axis if sizes[split.mesh_dim] > 1)
        for axis in _splits(placements, ndim)
    )
    active = [(dim, p) for dim, p in enumerate(placements) if sizes[dim] > 1 and p != R]
    partials = tuple((dim, p.reduce_type) for dim, p in active if isinstance(p, Partial))
    varying = sum(1 << dim for dim, _ in active)
    return _Arrangement(placements, splits, partials, varying, format_placements(placements))


def _with_positive_axis(placement: Placement, ndim: int) -> Placement:
    if not isinstance(placement, Shard):
        return placement
    if not -ndim <= placement.dim < ndim:
        fix = f"use S0 to S{ndim - 1}" if ndim else "a 0-d tensor can only be R or P"
        raise LayoutError(f"axis {placement.dim} is out of range for a {ndim}-d tensor; {fix}")
    return placement if placement.dim >= 0 else replace(placement, dim=placement.dim + ndim)


def _splits(placements: tuple[Placement, ...], ndim: int) -> Splits:
    axes = []
    for axis in range(ndim):
        shards = [
            (d, p) for d, p in enumerate(placements) if isinstance(p, Shard) and p.dim == axis
        ]
        orders = {p.shard_order for _, p in shards}
        if len(shards) > 1 and orders != {None} and len(orders - {None}) < len(shards):
            raise LayoutError(
                f"give every mesh dim that splits axis {axis} its own shard order, "
                f"as in S{axis}@1,S{axis}@0, or give none"
            )
        shards.sort(key=lambda entry: entry[1].shard_order or 0)
        if any(isinstance(p, Ragged) for _, p in shards[1:]):
            raise LayoutError(f"pieces of given lengths must be the first cut of axis {axis}")
        axes.append(tuple(Split(dim, p.cut) for dim, p in shards))
    return tuple(axes)
