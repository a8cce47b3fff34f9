"""TopKGate: the routers of today's models, as options of one gate."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from kernels_cupy.checks import DROPPED
from simmesh.moe.balance import balance_loss
from simmesh.moe.capacity import drop_by_position, drop_by_score
from simmesh.moe.gates import NaiveGate, whole_slots
from simmesh.moe.kernels import SCORES_OF
from simmesh.moe.segments import group_sizes
from simmesh.tensor.ops.elementwise import sigmoid, where
from simmesh.tensor.ops.reducing import softmax
from simmesh.tensor.tensor import Tensor

_OPTIONS: dict[str, tuple[object, ...]] = {
    "score": ("softmax_topk", "topk_softmax", "sigmoid"),
    "renormalize": (None, "before_drop", "after_drop"),
    "capacity_scope": ("group", "shared"),
    "drop_policy": ("position", "score"),
    "balance_loss": (None, "group", "global"),
}


class TopKGate(NaiveGate):
    """The conventions of Mixtral, Megatron-LM and DeepSpeed, as options. See docs/moe.md."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int = 1,
        topk: int = 2,
        *,
        score: Literal["softmax_topk", "topk_softmax", "sigmoid"] = "softmax_topk",
        renormalize: Literal["before_drop", "after_drop"] | None = None,
        capacity_factor: float | None = None,
        min_capacity: int = 0,
        capacity_scope: Literal["group", "shared"] = "group",
        drop_policy: Literal["position", "score"] = "position",
        balance_loss: Literal["group", "global"] | None = "group",
        bias: bool = False,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(d_model, num_expert, world_size, topk, bias=bias, dtype=dtype)
        self.score, self.renormalize, self.balance_loss = score, renormalize, balance_loss
        self.capacity_factor, self.min_capacity = capacity_factor, min_capacity
        self.capacity_scope, self.drop_policy = capacity_scope, drop_policy
        for name, allowed in _OPTIONS.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {allowed}")
        for name, value in (("capacity_factor", capacity_factor), ("min_capacity", min_capacity)):
            if not 0 <= (value or 0) < math.inf:
                raise ValueError(f"{name} is {value}, but must be 0 or more")

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        logits = self.logits(x)
        chosen = self.choose(self.basis(logits))  # softmax and sigmoid keep the order
        if self.score == "topk_softmax":
            weights = softmax(SCORES_OF(logits, chosen))
            scores = softmax(logits) if self.balance_loss else logits
        else:
            scores = sigmoid(logits) if self.score == "sigmoid" else softmax(logits)
            weights = SCORES_OF(scores, chosen)
        if self.renormalize == "before_drop":
            weights = _normalized(weights)
        factor = self.capacity_factor
        kept = chosen if factor is None else self._prune(chosen, weights, factor)
        if self.renormalize == "after_drop":
            weights = _normalized(where(kept == DROPPED, 0, weights))
        if self.balance_loss:
            self._last.loss = balance_loss(
                _normalized(scores) if self.score == "sigmoid" else scores,
                chosen,
                self.world_size if self.balance_loss == "group" else 1,
                lambda tokens, slots: self.tot_expert / (tokens * slots),
            )
        return weights, kept

    def _prune(self, chosen: Tensor, weights: Tensor, factor: float) -> Tensor:
        if self.capacity_scope == "shared":
            tokens = self.world_size * self._owners_tokens(chosen)[None]
        else:
            sizes = group_sizes(chosen.size // self.top_k, self.world_size)
            tokens = np.repeat(sizes[:, None], self.tot_expert, 1)
        even_share = tokens * self.top_k / self.tot_expert
        capacity = np.maximum(whole_slots(even_share * factor), self.min_capacity)
        if self.drop_policy == "score":
            return drop_by_score(chosen, self.basis(weights), capacity)
        return drop_by_position(chosen, capacity)


def _normalized(scores: Tensor) -> Tensor:
    total = scores.sum(-1, keepdims=True)
    return scores / where(total == 0, 1, total)
