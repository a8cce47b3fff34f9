"""Strategies that draw plain data, since a Tensor holds only its own process's blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from simmesh.layout import Partial, Placement, ProcessMesh, R, Shard, as_mesh
from simmesh.layout.placement import REDUCE_TYPES
from simmesh.tensor.tensor import as_dtype


class Case(NamedTuple):
    """The arguments of `sm.shard_tensor(*case)`: an `array`, a `mesh` and its `placements`."""

    array: np.ndarray
    mesh: ProcessMesh
    placements: list[Placement]


@st.composite
def meshes(
    draw: st.DrawFn,
    max_ndim: int = 3,
    max_size: int = 12,
    dim_names: Sequence[str] | None = None,
    shuffle: bool = True,
) -> ProcessMesh:
    """Meshes of up to `max_ndim` dims and `max_size` ranks, with dims of size 1 to 5.

    With `dim_names` they have just those dims. With `shuffle` the ranks come in any order, and
    may leave gaps.
    """
    ndim = len(dim_names) if dim_names else draw(st.integers(1, max_ndim))
    shape: list[int] = []
    for _ in range(ndim):
        room = max_size // math.prod(shape)
        shape.append(draw(st.sampled_from([n for n in (2, 3, 1, 2, 4, 5) if n <= room])))
    shape, size = draw(st.permutations(shape)), math.prod(shape)
    ranks = draw(st.permutations(range(size + draw(st.integers(0, 2))))) if shuffle else range(size)
    return ProcessMesh(np.reshape(ranks[:size], shape), dim_names)


@st.composite
def placements(
    draw: st.DrawFn,
    mesh: ProcessMesh | str,
    ndim: int,
    reduce_types: Sequence[str] = REDUCE_TYPES,
    max_split_factor: int = 3,
    shard_orders: bool = True,
) -> list[Placement]:
    """One placement for each dim of `mesh`, for a tensor of `ndim` axes.

    reduce_types: those that a Partial may have; none, for no Partial.
    max_split_factor: the largest that a Shard may have.
    shard_orders: whether mesh dims that split one axis may do so in any order.
    """
    kinds: list[st.SearchStrategy[Placement]] = [st.just(R)]
    if ndim:
        factors = st.sampled_from([1, 1, *range(1, max_split_factor + 1)])
        kinds += [
            st.builds(Shard, st.integers(0, ndim - 1)),
            st.builds(Shard, st.integers(0, ndim - 1), factors),
        ]
    if reduce_types:
        kinds.append(st.builds(Partial, st.sampled_from(reduce_types)))
    drawn = [draw(st.one_of(kinds)) for _ in range(as_mesh(mesh).ndim)]
    for axis in range(ndim if shard_orders else 0):
        shards = {dim: p for dim, p in enumerate(drawn) if isinstance(p, Shard) and p.dim == axis}
        if len(shards) > 1 and draw(st.booleans()):
            for order, dim in enumerate(draw(st.permutations(list(shards)))):
                drawn[dim] = Shard(axis, shards[dim].split_factor, order)
    return drawn


@st.composite
def cases(
    draw: st.DrawFn,
    mesh: ProcessMesh | str | None = None,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike = "float64",
    reduce_types: Sequence[str] = REDUCE_TYPES,
) -> Case:
    """An array, a mesh and placements. The elements are distinct, so a misplaced one shows.

    mesh, shape: drawn, unless they are given. Shapes include 0-d, empty and uneven ones.
    dtype: that of the array, whose elements are whole numbers.
    reduce_types: as for `placements`.
    """
    mesh = draw(meshes()) if mesh is None else as_mesh(mesh)
    lengths = st.sampled_from([4, 5, 1, 2, 3, 6, 7, 8, 0])
    shape = draw(st.lists(lengths, max_size=3)) if shape is None else shape
    size = math.prod(shape)
    values = np.random.default_rng(draw(st.integers(0, 255))).permutation(size) - size // 2
    array = values.astype(as_dtype(dtype)).reshape(shape)
    return Case(array, mesh, draw(placements(mesh, len(shape), reduce_types)))
