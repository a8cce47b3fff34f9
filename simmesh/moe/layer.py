"""MoELayer: gate, dispatch, experts, combine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kernels_cupy.checks import DROPPED, valid_ids
from simmesh.comm.reductions import is_float
from simmesh.comm.transport import share
from simmesh.layout import NO_MESH, Layout, LayoutError, ProcessMesh, R, Shard
from simmesh.moe.exchange import Exchange
from simmesh.moe.gates import GShardGate, NaiveGate, SwitchGate
from simmesh.moe.record import Routing
from simmesh.nn import Layer, LayerList
from simmesh.nn.checkpointing import recompute
from simmesh.tensor.placing import move
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor, as_tensor


class MoELayer(Layer):
    """Sends each token to the experts that the gate picks, and sums their weighted results.

    d_model: the width of a token.
    experts: all the experts, in global order; each maps [tokens, d_model] to [tokens, any].
    gate: a layer that returns (weights, experts), or Paddle's {"type": "gshard", "top_k": 2}.
    shared_expert: a layer that sees every token, and whose result is added.
    recompute_interval: above 0, the experts run again in the backward pass, on the same tokens.

    A dropped slot adds nothing. `sm.ExpertParallel` spreads the experts over a mesh dim. `routing`
    describes the last call.

    >>> experts = [sm.nn.Linear(8, 8) for _ in range(4)]
    >>> layer = sm.moe.MoELayer(8, experts, sm.moe.TopKGate(8, 4))
    >>> sm.ExpertParallel().apply(layer, "ep=2")
    >>> layer(np.ones((6, 8), "float32"))
    Tensor(float32 (6, 8) S0 on ep=2, requires_grad)
    >>> layer.routing.expert_ranks
    ((0,), (0,), (1,), (1,))
    """

    def __init__(
        self,
        d_model: int,
        experts: Iterable[Layer],
        gate: Layer | Mapping[str, Any] | None = None,
        shared_expert: Layer | None = None,
        recompute_interval: int = 0,
    ) -> None:
        listed = experts if isinstance(experts, LayerList) else LayerList(experts)
        self.gate = (
            gate if isinstance(gate, Layer) else _gate_from(gate or {}, d_model, len(listed))
        )
        self.experts, self.shared_expert = listed, shared_expert
        self.d_model, self.recompute_interval = d_model, recompute_interval
        if (scored := getattr(self.gate, "tot_expert", len(listed))) != len(listed) or not scored:
            raise ValueError(
                f"experts has {len(listed)} layers, but the gate scores num_expert * world_size = "
                f"{scored}: pass all experts, not one rank's"
            )
        self.expert_mesh: tuple[ProcessMesh, int] | None = None
        self.routing: Routing | None = None

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        if x.shape[-1:] != (self.d_model,) or not is_float(x.dtype):
            raise ValueError(f"x must be floats of shape [..., d_model={self.d_model}], not {x}")
        if x.ndim == 1:
            return self.forward(x[None])[0]
        given, layout = x.value.layout, self._token_layout(x.value.layout)
        tokens = x if layout == given else move(x, layout)
        weights, ids = (as_tensor(part) for part in self.gate(tokens))
        self._check(weights, ids, x)
        placed = redistribute(ids.value, Layout(layout.mesh, layout.placements, ids.shape))
        dim = self.expert_mesh[1] if self.expert_mesh else None
        exchange = Exchange(
            placed.astype(np.dtype(np.int64)).on_device(weights.value.on_gpu),
            len(self.experts),
            dim,
        )
        inputs = exchange.dispatch(tokens)
        y = exchange.combine([self._run_expert(n, rows) for n, rows in enumerate(inputs)], weights)
        self.routing = Routing.of(exchange, ids, weights, getattr(self.gate, "chosen", None))
        return y if self.shared_expert is None else y + self.shared_expert(tokens)

    def _token_layout(self, given: Layout) -> Layout:
        """Whole tokens, split over the expert dim and over at most one data dim."""
        mesh, expert_dim = self.expert_mesh or (given.mesh, None)
        if mesh is NO_MESH:
            mesh = next((p.process_mesh for p in self.all_parameters() if p.process_mesh), NO_MESH)
        if given.mesh not in (NO_MESH, mesh):
            raise LayoutError(f"the experts are on {mesh}, but x is {given}: reshard it there")
        held = given.placements or (R,) * mesh.ndim
        layout = Layout(mesh, held, given.shape).reduced()
        data_dims = [dim for axis in layout.splits[:-1] for dim, _ in axis if dim != expert_dim]
        if data_dims:
            # A tensor-parallel expert needs all of its tokens on each of its ranks.
            weights = [p.layout for p in self.experts.all_parameters()]
            busy = {dim for w in weights for axis in w.splits for dim, _ in axis}
            data_dims = [dim for dim in data_dims if dim not in busy]
        for dim, placement in enumerate(layout.placements):
            keep = dim in (expert_dim, *data_dims[:1]) or mesh.shape[dim] == 1
            if placement.is_shard(len(given.shape) - 1) or (placement.is_shard() and not keep):
                layout = layout.placing(dim, R)
        if expert_dim is not None and layout.placements[expert_dim] == R:
            layout = layout.placing(expert_dim, Shard(0))
        return layout

    def _check(self, weights: Tensor, ids: Tensor, x: Tensor) -> None:
        if not (
            weights.shape == ids.shape and ids.shape[:-1] == x.shape[:-1] and ids.dtype.kind == "i"
        ):
            raise ValueError(
                f"for x of shape {x.shape}, the gate must return weights and integer experts of "
                f"shape [..., topk], not {weights} and {ids}"
            )
        blocks, n_expert = ids.value.blocks, len(self.experts)
        wrong = [bool(((own < DROPPED) | (own >= n_expert)).any()) for own in blocks.arrays]
        if any(share(("the check of the gate's experts",), blocks.spread, wrong)):
            valid_ids("the gate's experts", ids.numpy(), n_expert)

    def _run_expert(self, index: int, rows: Tensor) -> Tensor:
        # An idle expert runs too, on no rows: its gradient is then zero, not absent.
        expert = self.experts[index]
        output = recompute(expert, rows) if self.recompute_interval > 0 else expert(rows)
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != len(rows):
            raise ValueError(f"expert {index} must return one row for each of {rows}, not {output}")
        return output


def _gate_from(config: Mapping[str, Any], d_model: int, n_expert: int) -> NaiveGate:
    """Paddle's short form: {"type": "gshard", "top_k": 2}."""
    gates = {"naive": NaiveGate, "gshard": GShardGate, "switch": SwitchGate}
    kind = config.get("type") or "gshard"
    if kind not in gates or set(config) - {"type", "top_k"}:
        raise ValueError(f"gate is {config}: give a gate, or a type among {list(gates)} and top_k")
    gate: NaiveGate = gates[kind](d_model, n_expert, 1, config.get("top_k", 1 + (kind != "switch")))
    return gate
