"""Dispatch and combine: tokens travel to their experts, and the results travel back.

Routing depends on data, so these two stand outside the table of ops. Each is the other's
transpose, and so each one's backward is built from the other's moves.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import itemgetter

import numpy as np

from simmesh.comm.blocks import Blocks, map_blocks, spread
from simmesh.comm.device import Array, to_host
from simmesh.comm.transport import share
from simmesh.layout import Layout, LayoutError, ProcessMesh, R, Shard
from simmesh.layout.placement import Ragged
from simmesh.moe.kernels import ops_for
from simmesh.moe.travel import Travel
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.products import as_rows
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor, derive


class Exchange:
    """One routing decision, as the moves that it takes.

    `ids` is [..., topk], with its tokens split over the expert dim and at most one data dim.
    Expert `e` is local expert `e % n_local` of position `e // n_local` along the expert dim.
    """

    def __init__(self, ids: DistArray, n_expert: int, expert_dim: int | None) -> None:
        self.tokens, self.topk, self.expert_dim = ids.layout, ids.shape[-1], expert_dim
        self.mesh = mesh = ids.mesh
        self.on_gpu = ids.on_gpu
        cutting = [split.mesh_dim for axis in ids.layout.splits for split in axis]
        self.data_dim = next((dim for dim in cutting if dim != expert_dim), None)
        self.sub_meshes = (mesh,) if expert_dim is None else mesh.sub_meshes(expert_dim)
        self.n_local = n_expert // len(self.sub_meshes)
        grouped = map_blocks(lambda x: ops_for(x).group_by_expert(x, n_expert), ids.blocks)
        self.counts, self.pos = _unzip(grouped)
        sent = map_blocks(lambda n: to_host(n).reshape(-1, self.n_local), self.counts)
        received = sent if expert_dim is None else self._exchange_counts(sent)
        self._lengths, n_moved = self._share_shapes(received)
        self.travel = None if expert_dim is None else Travel(expert_dim, sent, received, n_moved)

    def _exchange_counts(self, sent: Blocks) -> Blocks:
        """Each owner learns how many rows to expect from whom: an all-to-all of the counts."""
        n_data = 1 if self.data_dim is None else self.mesh.shape[self.data_dim]
        shape = (n_data, len(self.sub_meshes), len(self.sub_meshes) * self.n_local)

        def layout(expert_axis: int) -> Layout:
            axes = {self.data_dim: Shard(0), self.expert_dim: Shard(expert_axis)}
            return Layout(self.mesh, [axes.get(dim, R) for dim in range(self.mesh.ndim)], shape)

        rows = map_blocks(lambda n: n.reshape(1, 1, -1), sent)
        table = redistribute(DistArray(layout(1), np.dtype(np.int64), rows, False), layout(2))
        return map_blocks(itemgetter(0), table.blocks)

    def _share_shapes(self, received: Blocks) -> tuple[dict[tuple[int, int], list[int]], int]:
        """Every process knows every tensor's shape, and an expert's depends on the routes.

        Returns the experts' row counts for each (data group, owner), and how many rows change rank.
        """
        mesh, facts = self.mesh, []
        for position, counts in zip(received.spread.positions, received.arrays, strict=True):
            kept = counts[self.along(self.expert_dim, mesh, position)].sum()
            facts.append((counts.sum(0).tolist(), int(counts.sum() - kept)))
        everyone = share(("the shapes of the experts' rows on", mesh), received.spread, facts)
        first: dict[tuple[int, int], int] = {}
        for at, (lengths, _) in enumerate(everyone):
            key = self.along(self.data_dim, mesh, at), self.along(self.expert_dim, mesh, at)
            model = first.setdefault(key, at)
            if lengths != everyone[model][0]:
                raise LayoutError(
                    f"ranks {mesh.ranks[model]} and {mesh.ranks[at]} are replicas in "
                    f"{self.tokens}, but route differently: their experts get {everyone[model][0]} "
                    f"and {lengths} rows. Look for a missing all-reduce ahead of the gate"
                )
        return {key: everyone[at][0] for key, at in first.items()}, sum(n for _, n in everyone)

    def along(self, dim: int | None, mesh: ProcessMesh, position: int) -> int:
        return 0 if dim is None else mesh.coordinates[position][dim]

    def dispatch(self, x: Tensor) -> list[Tensor]:
        """Each expert's tokens, on its sub-mesh."""
        value, topk = x.in_use().on_device(self.on_gpu), self.topk
        rows = map_blocks(
            lambda v, pos: ops_for(v).permute(as_rows(v), pos, topk), value.blocks, self.pos
        )
        inputs = self._to_experts(rows, value)

        def unpermute(grad: Array, pos: Array, block: Array) -> Array:
            summed = ops_for(grad).permute_grad(grad, pos, len(as_rows(block)), topk)
            return summed.reshape(block.shape)

        def backward(*grads: DistArray | None) -> list[DistArray]:
            given = [g or own.map(np.zeros_like) for g, own in zip(grads, inputs, strict=True)]
            blocks = map_blocks(unpermute, self._from_experts(given), self.pos, value.blocks)
            return [value.holding(value.layout, blocks)]

        return derive(inputs, [x], backward)

    def combine(self, outputs: Sequence[Tensor], weights: Tensor) -> Tensor:
        """For each token, the weighted sum of its experts' results."""
        if len(widths := sorted({output.shape[1] for output in outputs})) > 1:
            raise ValueError(f"experts must return rows of one width, not of {widths}")
        dtype = reduce(np.promote_types, {output.dtype: None for output in outputs})
        outputs = [output.astype(dtype) for output in outputs]
        rows = self._from_experts([output.value.on_device(self.on_gpu) for output in outputs])
        scale = redistribute(weights.value, self.tokens)

        def weigh(results: Array, pos: Array, w: Array) -> Array:
            total = ops_for(w).combine(results, pos, as_rows(w))
            return total.reshape(*w.shape[:-1], total.shape[1])

        def weigh_grad(g: Array, results: Array, pos: Array, w: Array) -> tuple[Array, Array]:
            for_rows, for_weights = ops_for(w).combine_grad(as_rows(g), results, pos, as_rows(w))
            return for_rows, for_weights.reshape(w.shape)

        def backward(grad: DistArray) -> list[DistArray]:
            both = map_blocks(
                weigh_grad, redistribute(grad, layout).blocks, rows, self.pos, scale.blocks
            )
            for_rows, for_weights = _unzip(both)
            return [scale.holding(self.tokens, for_weights), *self._to_experts(for_rows, grad)]

        layout = Layout(
            self.mesh, self.tokens.placements, (*weights.shape[:-1], outputs[0].shape[1])
        )
        y = DistArray(layout, dtype, map_blocks(weigh, rows, self.pos, scale.blocks), self.on_gpu)
        return derive([y], [weights, *outputs], backward)[0]

    def _expert_layout(self, expert: int, width: int) -> Layout:
        """An expert's rows are split over the data dim however the tokens happened to fall."""
        owner, local = divmod(expert, self.n_local)
        n_data = len(self._lengths) // len(self.sub_meshes)
        lengths = tuple(self._lengths[group, owner][local] for group in range(n_data))
        rows = Ragged(0, lengths=lengths)
        placements = [rows if dim == self.data_dim else R for dim in range(self.mesh.ndim)]
        return Layout(self.sub_meshes[owner], placements, (sum(lengths), width))

    def _to_experts(self, rows: Blocks, like: DistArray) -> list[DistArray]:
        width, varying = like.shape[-1], rows.spread.varying
        if self.travel:
            rows = self.travel.scatter(rows, width * like.dtype.itemsize)
            varying &= ~(1 << self.travel.dim)
        values = []
        for owner, sub_mesh in enumerate(self.sub_meshes):
            held, pieces = spread(sub_mesh, varying), []
            for position in held.positions:
                block = rows.at(self.mesh.positions[sub_mesh.ranks[position]])
                lengths = self._lengths[self.along(self.data_dim, sub_mesh, position), owner]
                ends = np.cumsum(lengths).tolist()
                pieces.append([block[end - n : end] for end, n in zip(ends, lengths, strict=True)])
            for local in range(self.n_local):
                layout = self._expert_layout(owner * self.n_local + local, width)
                values.append(
                    like.holding(layout, Blocks(held, [piece[local] for piece in pieces]))
                )
        return values

    def _from_experts(self, values: Sequence[DistArray]) -> Blocks:
        width = values[0].shape[1]
        placed = [
            redistribute(v, self._expert_layout(e, width)).blocks for e, v in enumerate(values)
        ]
        varying = reduce(
            int.__or__, (blocks.spread.varying for blocks in placed), self.pos.spread.varying
        )

        def join(position: int) -> Array:
            owner = self.along(self.expert_dim, self.mesh, position)
            inner = self.sub_meshes[owner].positions[self.mesh.ranks[position]]
            own = placed[owner * self.n_local : (owner + 1) * self.n_local]
            return np.concatenate([blocks.at(inner) for blocks in own])

        rows = Blocks.build(spread(self.mesh, varying), join)
        return self.travel.gather(rows, width * values[0].dtype.itemsize) if self.travel else rows


def _unzip(pairs: Blocks) -> tuple[Blocks, Blocks]:
    return map_blocks(itemgetter(0), pairs), map_blocks(itemgetter(1), pairs)
