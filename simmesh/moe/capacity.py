"""Dropping the slots that an expert has no room for.

`capacity[g, e]` slots of token group `g` may go to expert `e`. With one group, all tokens share it.
"""

from __future__ import annotations

import math

import numpy as np

from simmesh.comm.blocks import Blocks, map_blocks
from simmesh.comm.device import Array, beside, to_host
from simmesh.layout import Layout
from simmesh.layout.runs import chunk, to_array
from simmesh.moe import routing
from simmesh.moe.kernels import ops_for
from simmesh.moe.segments import Table, by_expert, segments_of
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.elementwise import where
from simmesh.tensor.ops.indexing import take_along_axis
from simmesh.tensor.ops.products import as_rows
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor


def drop_by_position(experts: Tensor, capacity: Table) -> Tensor:
    """First come, first served, in the order of the global slots."""
    ids, (n_group, n_expert) = experts.value, capacity.shape
    segments = segments_of(ids.layout, n_group)

    def grant(asked: Table, group: int, columns: Table) -> Table:
        return routing.limit_by_capacity(asked, capacity[group, columns], len(asked))

    quotas = segments.within_groups(segments.count(ids, n_expert), grant).blocks

    def prune(position: int) -> Array:
        block = ids.blocks.at(position)
        slots, quota = as_rows(block), beside(block, quotas.at(position))
        kept = [
            ops_for(block).prune_gate_by_capacity(slots[segment.rows], quota[n], n_expert, 1)
            for n, segment in enumerate(segments.at(position))
        ]
        return np.concatenate(kept).reshape(block.shape) if kept else block

    return Tensor(ids.holding(ids.layout, Blocks.build(ids.blocks.spread, prune)))


def drop_by_score(experts: Tensor, scores: Tensor, capacity: Table) -> Tensor:
    """Each expert keeps its highest scores, and the earlier token at a tie."""
    n_group, n_expert = capacity.shape
    layout = Layout(experts.value.mesh, experts.placements, (*experts.shape[:-1], n_expert))

    def bids(ids: Array, values: Array) -> Array:
        """[tokens, experts]: a token's score for the experts that it chose, and NaN for others."""
        table = np.full((*ids.shape[:-1], n_expert), np.nan)
        np.put_along_axis(table, to_host(ids), to_host(values).astype(np.float64), -1)
        return table

    blocks = map_blocks(
        bids, experts.value.blocks, redistribute(scores.value, experts.value.layout).blocks
    )
    table = DistArray(layout, np.dtype(np.float64), blocks, False)
    table = redistribute(table, by_expert(layout))

    def winners(position: int) -> Array:
        block, columns = table.blocks.at(position), to_array(table.layout.runs_at(position)[-1])
        rows, won = as_rows(block), np.zeros((math.prod(block.shape[:-1]), len(columns)), bool)
        for group in range(n_group):
            tokens = chunk(range(len(rows)), n_group, group)
            best_first = np.argsort(-rows[tokens.start : tokens.stop], 0, kind="stable")  # NaN last
            won[tokens.start : tokens.stop] = best_first.argsort(0) < capacity[group, columns]
        return won.reshape(block.shape)

    won = DistArray(table.layout, np.dtype(bool), Blocks.build(table.blocks.spread, winners), False)
    return where(
        take_along_axis(Tensor(redistribute(won, layout)), experts, experts.ndim - 1), experts, -1
    )
