"""Dropping the slots that an expert has no room for.

`capacity[g, e]` slots of token group `g` may go to expert `e`. With one group, all tokens share it.
"""

from __future__ import annotations

import numpy as np

from kernels_cupy.checks import DROPPED
from simmesh.comm.blocks import Blocks, map_blocks
from simmesh.comm.device import Array, beside
from simmesh.layout import Layout, Shape
from simmesh.layout.runs import chunk
from simmesh.moe.kernels import ops_for
from simmesh.moe.segments import Table, by_expert, segments_of
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.elementwise import where
from simmesh.tensor.ops.indexing import take_along_axis
from simmesh.tensor.ops.products import as_rows
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.signature import Signature
from simmesh.tensor.tensor import Tensor, as_tensor


def drop_by_position(experts: Tensor, capacity: Table) -> Tensor:
    """First come, first served, in the order of the global slots."""
    ids, (n_group, n_expert) = experts.value, capacity.shape
    segments = segments_of(ids.layout, n_group)

    def grant(asked: Array, group: int, columns: Table) -> Array:
        room = beside(asked, capacity[group, columns])
        return ops_for(asked).limit_by_capacity(asked, room, len(asked))

    quotas = segments.within_groups(segments.count(ids, n_expert, on_gpu=ids.on_gpu), grant).blocks

    def prune(position: int) -> Array:
        block = ids.blocks.at(position)
        slots, quota = as_rows(block), quotas.at(position)
        kept = [
            ops_for(block).prune_gate_by_capacity(slots[segment.rows], quota[n], n_expert, 1)
            for n, segment in enumerate(segments.at(position))
        ]
        return np.concatenate(kept).reshape(block.shape) if kept else block

    return Tensor(ids.holding(ids.layout, Blocks.build(ids.blocks.spread, prune)))


def drop_by_score(experts: Tensor, scores: Tensor, capacity: Table) -> Tensor:
    """Each expert keeps its highest scores, and the earlier token at a tie."""
    ids, n_expert = experts.value, capacity.shape[1]
    layout = Layout(ids.mesh, experts.placements, (*experts.shape[:-1], n_expert))
    dtype = np.dtype(np.float64 if scores.dtype == np.float64 else np.float32)

    def bids(chosen: Array, values: Array) -> Array:
        """[tokens, experts]: a token's score for the experts that it chose, and NaN for others."""
        table = np.full_like(values, np.nan, dtype, shape=(len(as_rows(values)), n_expert))
        table[np.arange(len(table))[:, None], as_rows(chosen)] = as_rows(values).astype(dtype)
        return table.reshape(*chosen.shape[:-1], n_expert)

    values = redistribute(scores.value, ids.layout).on_device(ids.on_gpu)
    table = DistArray(layout, dtype, map_blocks(bids, ids.blocks, values.blocks), ids.on_gpu)
    won = WINNERS(Tensor(redistribute(table, by_expert(layout))), as_tensor(capacity))
    kept = take_along_axis(Tensor(redistribute(won.value, layout)), experts, experts.ndim - 1)
    return where(kept, experts, DROPPED)


def _winners(bids: Array, capacity: Array) -> Array:
    """Which bids their expert has room for, in each group of tokens."""
    rows = as_rows(bids)
    ids = np.where(np.isnan(rows), DROPPED, np.arange(rows.shape[1], like=rows))
    for group, room in enumerate(capacity):
        tokens = chunk(range(len(rows)), len(capacity), group)
        part = slice(tokens.start, tokens.stop)
        ids[part] = ops_for(rows).prune_gate_by_score(ids[part], rows[part], room)
    return (ids != DROPPED).reshape(bids.shape)


def _winners_signature(bids: Shape, capacity: Shape) -> Signature:
    tokens = "_" * (len(bids) - 1)
    return Signature(f"{tokens}e,_e->{tokens}e", shape=bids)


# An op, so that whoever intercepts ops sees this choice and the numbers that it turns on.
WINNERS = Op("winners", _winners, (), _winners_signature, dtype=lambda *_: np.dtype(bool))
