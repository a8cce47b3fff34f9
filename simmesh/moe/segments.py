"""Counting tokens by logical group, wherever the mesh has put them.

A gate cuts the tokens into `world_size` groups by the split rule, whatever the mesh. A *segment*
is a stretch of consecutive tokens that lie in one group and on one rank. Ranks exchange only a
table of counts, with a row for each segment and a column for each expert.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmesh.comm.blocks import Blocks
from simmesh.comm.device import Array
from simmesh.layout import Layout, R, Shard
from simmesh.layout.runs import chunk, to_array, to_index
from simmesh.moe.kernels import ops_for
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.products import as_rows
from simmesh.tensor.redistribute import redistribute

Table = NDArray[np.int64]


class Segment(NamedTuple):
    rows: slice  # among its rank's tokens
    first: int  # its first token's global index
    group: int


def group_sizes(n_token: int, n_group: int) -> Table:
    return np.array([len(chunk(range(n_token), n_group, group)) for group in range(n_group)])


class Segments:
    """The segments of a tensor whose last axis is whole and whose other axes are tokens."""

    def __init__(self, layout: Layout, n_group: int) -> None:
        self.layout, mesh = layout, layout.mesh
        self.dims = sorted(split.mesh_dim for axis in layout.splits for split in axis)
        tokens = np.arange(math.prod(layout.shape[:-1])).reshape(layout.shape[:-1])
        per_group = max(-(-tokens.size // n_group), 1)
        # Each rank that holds tokens of its own, known by its index along the dims that split them.
        self._by_holder: dict[tuple[int, ...], list[Segment]] = {}
        for at in product(*(range(mesh.shape[dim]) for dim in self.dims)):
            position = sum(i * mesh.strides[dim] for i, dim in zip(at, self.dims, strict=True))
            held = np.ravel(tokens[to_index(layout.runs_at(position)[:-1])])
            breaks = np.flatnonzero((np.diff(held) != 1) | (held[1:] % per_group == 0)) + 1
            self._by_holder[at] = [
                Segment(slice(start, stop), int(held[start]), int(held[start]) // per_group)
                for start, stop in pairwise([0, *breaks.tolist(), held.size])
                if stop > start
            ]
        self.depth = max(1, *map(len, self._by_holder.values()))  # table rows for each rank
        in_order = sorted(
            (segment.first, holder * self.depth + n, segment.group)
            for holder, segments in enumerate(self._by_holder.values())
            for n, segment in enumerate(segments)
        )
        self._rows_of_group: dict[int, list[int]] = {}
        for _, row, group in in_order:
            self._rows_of_group.setdefault(group, []).append(row)

    def at(self, position: int) -> list[Segment]:
        coordinates = self.layout.mesh.coordinates[position]
        return self._by_holder[tuple(coordinates[dim] for dim in self.dims)]

    def count(self, ids: DistArray, n_expert: int, *, on_gpu: bool = False) -> DistArray:
        """The table: how many slots of each segment chose each expert. It may stay `on_gpu`."""

        def rows(position: int) -> Array:
            slots = as_rows(ids.blocks.at(position))
            table = np.zeros_like(slots, np.int64, shape=(self.depth, n_expert))
            for n, segment in enumerate(self.at(position)):
                table[n] = ops_for(slots).number_count(slots[segment.rows], n_expert)
            return table

        mesh = self.layout.mesh
        placements = [Shard(0) if dim in self.dims else R for dim in range(mesh.ndim)]
        layout = Layout(mesh, placements, (len(self._by_holder) * self.depth, n_expert))
        blocks = Blocks.build(ids.blocks.spread, rows)
        return DistArray(layout, np.dtype(np.int64), blocks, ids.on_gpu).on_device(on_gpu)

    def within_groups(
        self, table: DistArray, rule: Callable[[Array, int, Table], Array]
    ) -> DistArray:
        """Replace each group's rows, taken in token order, by `rule(rows, group, experts)`.

        The table is turned over so that each rank has some experts' whole columns, and back.
        """
        if all(len(rows) == 1 for rows in self._rows_of_group.values()):
            decided = table  # each group lies on one rank, which needs nobody else's counts
        else:
            decided = redistribute(table, by_expert(table.layout))

        def apply(position: int) -> Array:
            block, (held, experts) = decided.blocks.at(position), decided.layout.runs_at(position)
            first, ids = held[0].start, to_array(experts)
            whole = len(block) == table.shape[0]
            result = np.zeros_like(block)
            for group in self._rows_of_group if whole else [s.group for s in self.at(position)]:
                rows = [row - first for row in self._rows_of_group[group]]
                result[rows] = rule(block[rows], group, ids)
            return result

        blocks = Blocks.build(decided.blocks.spread, apply)
        return redistribute(decided.holding(decided.layout, blocks), table.layout)


segments_of = lru_cache(maxsize=64)(Segments)


def by_expert(layout: Layout) -> Layout:
    """The dims that split the tokens split the last axis instead: one all-to-all for each."""
    innermost_first = [split.mesh_dim for axis in layout.splits for split in axis][::-1]
    placements = [
        Shard(-1, 1, innermost_first.index(dim)) if dim in innermost_first else R
        for dim in range(layout.mesh.ndim)
    ]
    return Layout(layout.mesh, placements, layout.shape)
