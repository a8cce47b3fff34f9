"""Gates: which experts each token goes to, and with what weights.

There are `num_expert * world_size` experts. `world_size` is a number of logical token groups,
cut by the split rule, and has nothing to do with the mesh: a one-rank run takes the same value.
Group `g` stands for the worker that owns experts `g * num_expert` and up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kernels_cupy.checks import valid_scores
from simmesh.comm.transport import share
from simmesh.layout import Layout, R, Shape
from simmesh.moe.balance import balance_loss
from simmesh.moe.base_gate import BaseGate
from simmesh.moe.capacity import drop_by_position
from simmesh.moe.kernels import BASIS, RANDOM_ROUTING, SCORES_OF, TOP_EXPERTS
from simmesh.moe.segments import Table, group_sizes
from simmesh.nn import Linear
from simmesh.tensor import random
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.reducing import softmax
from simmesh.tensor.placing import move
from simmesh.tensor.tensor import Tensor, as_tensor


class NaiveGate(BaseGate):
    """The top-k of a linear map. The weights are the raw logits, as in Paddle.

    A gate returns (weights, experts), each [..., topk], with -1 for a dropped slot.

    d_model: the width of a token.
    num_expert, world_size: there are `num_expert` experts for each of `world_size` token groups.
    topk: how many experts a token goes to.
    bias, dtype: those of the linear map.
    """

    _results = (*BaseGate._results, "chosen")

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(num_expert, world_size)
        if not isinstance(topk, int | np.integer) or topk < 1:
            raise ValueError(f"topk is {topk!r}, but must be an integer of 1 or more")
        self.top_k = int(topk)
        if topk > self.tot_expert:
            raise ValueError(f"topk is {topk}, but there are only {self.tot_expert} experts")
        self.gate = Linear(d_model, self.tot_expert, bias, dtype)
        self.chosen: Tensor | None = None  # the last call's experts, before any was dropped

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        logits = self.logits(x)
        chosen = self.choose(self.basis(logits))
        return SCORES_OF(logits, chosen), chosen

    def logits(self, x: Any) -> Tensor:
        """Each token's row of logits, whole on the rank that holds the token."""
        logits: Tensor = self.gate(x)
        last, layout = logits.ndim - 1, logits.value.layout
        whole = [p if p.is_shard() and not p.is_shard(last) else R for p in layout.placements]
        target = Layout(layout.mesh, whole, layout.shape)
        return logits if target == layout else move(logits, target)

    def basis(self, scores: Tensor) -> Tensor:
        """The numbers that a discrete choice is made from."""
        scores = scores.detach()
        if _has_nan(scores.value):
            valid_scores("the gate's scores", scores.numpy())  # raises, with the token's index
        return BASIS(scores)

    def choose(self, basis: Tensor) -> Tensor:
        self.chosen = TOP_EXPERTS(basis, k=self.top_k)
        return self.chosen

    def uniform(self, shape: Shape) -> np.ndarray:
        """Draws from [0, 1) that depend on the seed and the global index alone."""
        return random.generator().random(shape)

    def _owners_tokens(self, ids: Tensor) -> Table:
        """For each expert, how many tokens its owner's group has."""
        return np.repeat(group_sizes(ids.size // self.top_k, self.world_size), self.num_expert)


def _has_nan(value: DistArray) -> bool:
    """Each process searches its own blocks, and all learn the answer, so that all can raise."""
    found = [bool((block != block).any()) for block in value.blocks.arrays]
    return any(share(("the search for NaN in", value), value.blocks.spread, found))


class _CappedGate(NaiveGate):
    """Paddle's capacity: ceil(rate * the owner's tokens) slots an expert, shared by all groups."""

    def _set_capacity(self, capacity: Sequence[float]) -> None:
        if np.shape(capacity) != (2,) or not all(0 <= rate < math.inf for rate in capacity):
            raise ValueError(
                f"capacity is {capacity!r}, but must be two rates of 0 or more: "
                "one for training and one for evaluation"
            )
        self.capacity = tuple(capacity)

    def _prune(self, chosen: Tensor) -> Tensor:
        rate = self.capacity[0 if self.training else 1]
        return drop_by_position(chosen, whole_slots(rate * self._owners_tokens(chosen))[None])


class GShardGate(_CappedGate):
    """Top-2 under a capacity, as in Paddle.

    d_model, num_expert, world_size, dtype: as in NaiveGate.
    topk: must be 2.
    capacity: an expert's slots for each token of its owner's group, in training and in evaluation.
    random_routing: drop a second choice where twice its logit is below a uniform draw.
    group: Paddle's process group, which is not needed here.
    """

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        capacity: Sequence[float] = (1.2, 2.4),
        random_routing: bool = True,
        group: object = None,
        *,
        dtype: DTypeLike = "float32",
    ) -> None:
        if topk != 2:
            raise ValueError(f"topk is {topk}, but GShardGate is top-2: use TopKGate for others")
        super().__init__(d_model, num_expert, world_size, topk, dtype=dtype)
        self._set_capacity(capacity)
        self.random_routing = random_routing

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        logits = self.logits(x)
        basis = self.basis(logits)
        chosen = self.choose(basis)
        scale = self.num_expert**2 / self.tot_expert
        self.loss = balance_loss(
            softmax(logits), chosen, self.world_size, lambda tokens, _: scale / tokens**2
        )
        kept = self._prune(chosen)
        if self.random_routing:
            draws = as_tensor(self.uniform(logits.shape[:-1]))
            kept = RANDOM_ROUTING(kept, SCORES_OF(basis, chosen), draws)
        return SCORES_OF(logits, chosen), kept


class SwitchGate(_CappedGate):
    """Top-1 of a softmax under a capacity, as in Paddle.

    d_model, num_expert, world_size, dtype: as in NaiveGate.
    topk: must be 1.
    switch_eps: training adds a uniform draw from [1 - eps, 1 + eps) to each logit.
    capacity, group: as in GShardGate.
    """

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 1,
        switch_eps: float = 0.1,
        capacity: Sequence[float] = (1.2, 2.4),
        group: object = None,
        *,
        dtype: DTypeLike = "float32",
    ) -> None:
        if topk != 1:
            raise ValueError(f"topk is {topk}, but SwitchGate is top-1: use TopKGate for others")
        super().__init__(d_model, num_expert, world_size, topk, dtype=dtype)
        self._set_capacity(capacity)
        self.switch_eps = switch_eps

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        logits = self.logits(x)
        if self.training:
            noise = 1 + self.switch_eps * (2 * self.uniform(logits.shape) - 1)
            logits = logits + noise.astype(logits.dtype)
        chosen = self.choose(self.basis(logits))
        kept, probabilities = self._prune(chosen), softmax(logits)
        self.loss = balance_loss(
            probabilities, kept, self.world_size, lambda _, slots: self.tot_expert / slots**2
        )
        return SCORES_OF(probabilities, chosen), kept


def whole_slots(amount: np.ndarray) -> Table:
    """A capacity, rounded up."""
    return np.array(np.ceil(np.minimum(amount, 2.0**62)), np.int64)
