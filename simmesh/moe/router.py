"""TopKGate: the routers of today's models, as options of one gate."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from kernels_cupy.checks import DROPPED, expert_groups
from simmesh.moe import balance
from simmesh.moe.capacity import drop_by_position, drop_by_score
from simmesh.moe.gates import NaiveGate, whole_slots
from simmesh.moe.kernels import COUNT_SLOTS, GATE_CHOICE, SCORES_OF, TOP_EXPERTS
from simmesh.moe.segments import group_sizes
from simmesh.nn import Layer
from simmesh.tensor import context
from simmesh.tensor.ops.elementwise import maximum, sigmoid, where
from simmesh.tensor.ops.reducing import softmax
from simmesh.tensor.placing import move, to_tensor
from simmesh.tensor.tensor import Tensor

_CHOICES: dict[str, tuple[object, ...]] = {
    "score": ("softmax_topk", "topk_softmax", "sigmoid"),
    "renormalize": (None, "before_drop", "after_drop"),
    "capacity_scope": ("group", "shared"),
    "drop_policy": ("position", "score"),
    "balance_loss": (None, "group", "global", "sequence", "pooled"),
}
_AMOUNTS = ("capacity_factor", "min_capacity", "min_sum", "scale", "bias_update_rate")


class TopKGate(NaiveGate):
    """The routers of Mixtral, DeepSeek-V3, Megatron-LM and others. docs/moe.md has their options.

    d_model, num_expert, world_size, topk, bias, dtype: as in NaiveGate.
    score: a softmax over all experts, a softmax over the chosen ones, or a sigmoid.
    renormalize: divide a token's weights by their sum, before or after slots are dropped.
    min_sum: the least that they are divided by.
    scale: the routed scaling factor, by which the weights are multiplied last.
    selection_bias: keep a buffer of that name, which is added to the scores for choosing only.
    bias_update_rate: how far `update_selection_biases` moves it.
    n_group, topk_group: the experts form `n_group` runs, and a token uses its `topk_group` best.
    group_best: such a group scores the sum of its best `group_best` scores.
    capacity_factor, min_capacity: an expert's slots, as a multiple of an even share, and at least.
    capacity_scope: whether each token group has slots of its own, or all share them.
    drop_policy: keep the earliest slots, or those with the largest weights.
    balance_loss: the tokens that `get_loss()` balances together: each group, each sequence, or
        all. With "pooled" there is a `tally` in its place, for `pooled_balance_loss`.
    z_loss: also compute `get_z_loss()`.

    >>> gate = sm.moe.TopKGate(1, 4, score="sigmoid", renormalize="before_drop", scale=2.5,
    ...                        selection_bias=True, n_group=2, topk_group=1)
    >>> gate.selection_bias.set_value([0, 0.1, 0.2, 0])
    >>> weights, experts = gate(np.zeros((1, 1), "float32"))
    >>> weights.numpy().tolist(), experts.numpy().tolist()
    ([[1.25, 1.25]], [[2, 3]])
    """

    _results = (*NaiveGate._results, "tally", "_last_z_loss", "_load")

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int = 1,
        topk: int = 2,
        *,
        score: Literal["softmax_topk", "topk_softmax", "sigmoid"] = "softmax_topk",
        renormalize: Literal["before_drop", "after_drop"] | None = None,
        min_sum: float = 0.0,
        scale: float = 1.0,
        selection_bias: bool = False,
        bias_update_rate: float = 1e-3,
        n_group: int = 1,
        topk_group: int | None = None,
        group_best: int = 2,
        capacity_factor: float | None = None,
        min_capacity: int = 0,
        capacity_scope: Literal["group", "shared"] = "group",
        drop_policy: Literal["position", "score"] = "position",
        balance_loss: Literal["group", "global", "sequence", "pooled"] | None = "group",
        z_loss: bool = False,
        bias: bool = False,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(d_model, num_expert, world_size, topk, bias=bias, dtype=dtype)
        self.score, self.renormalize = score, renormalize
        self.min_sum, self.scale = min_sum, scale
        self.n_group, self.group_best = n_group, group_best
        self.topk_group = expert_groups(self.tot_expert, topk, n_group, topk_group, group_best)
        self.capacity_factor, self.min_capacity = capacity_factor, min_capacity
        self.capacity_scope, self.drop_policy = capacity_scope, drop_policy
        self.balance_loss, self.z_loss = balance_loss, z_loss
        # In 16 bits the bias would soon stop moving: a step is lost in its rounding. So it is
        # not registered either, or `to` would cast it.
        wide = np.float64 if self.gate.weight.dtype == np.float64 else np.float32
        self.selection_bias = to_tensor(np.zeros(self.tot_expert), wide) if selection_bias else None
        self.bias_update_rate = bias_update_rate
        self.tally: balance.Tally | None = None  # the last call's share of a pooled loss
        self._last_z_loss: Tensor | None = None
        self._load: Tensor | None = None  # [expert], with its sum over the ranks still to come
        self._check_options()

    def _check_options(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {allowed}")
        for name in _AMOUNTS:
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be 0 or more")
        if self.score == "topk_softmax" and self._is_steered:
            raise ValueError(
                'a selection bias and groups need scores to choose by, and "topk_softmax" has none '
                'yet: use score="softmax_topk" and renormalize="before_drop" for the same weights'
            )

    @property
    def _is_steered(self) -> bool:
        """Whether a token may go elsewhere than to its top k."""
        return self.selection_bias is not None or self.topk_group < self.n_group

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        logits = self.logits(x)
        basis = self.basis(logits)
        chosen = self.choose(basis)
        if self.score == "topk_softmax":
            weights = softmax(SCORES_OF(logits, chosen))
            scores = softmax(logits) if self.balance_loss else logits
        else:
            scores = sigmoid(logits) if self.score == "sigmoid" else softmax(logits)
            weights = SCORES_OF(scores, chosen)
        if self.renormalize == "before_drop":
            weights = _normalized(weights, self.min_sum)
        factor = self.capacity_factor
        kept = chosen if factor is None else self._prune(chosen, weights, factor)
        if self.renormalize == "after_drop":
            weights = _normalized(where(kept == DROPPED, 0, weights), self.min_sum)
        if self.balance_loss:
            # Every stack counts the plain top k here, whatever the bias and the groups chose.
            self._balance(scores, TOP_EXPERTS(basis, k=self.top_k) if self._is_steered else chosen)
        if self.z_loss:
            self._last_z_loss = balance.z_loss(logits)
        if self.selection_bias is not None and self.training and context.current().grad_enabled:
            load, before = COUNT_SLOTS(kept, n_expert=self.tot_expert), self._load
            self._load = load if before is None else before + load
        return weights if self.scale == 1 else weights * float(self.scale), kept

    def choose(self, basis: Tensor) -> Tensor:
        if not self._is_steered:
            return super().choose(basis)  # softmax and sigmoid keep the logits' order
        self.chosen = GATE_CHOICE(
            *([basis] if self.selection_bias is None else [basis, self.selection_bias]),
            k=self.top_k,
            score="sigmoid" if self.score == "sigmoid" else "softmax",
            n_group=self.n_group,
            topk_group=self.topk_group,
            group_best=self.group_best,
        )
        return self.chosen

    def get_z_loss(self, clear: bool = True) -> Tensor | None:
        """The last call's mean of logsumexp(logits)^2, which is then forgotten."""
        loss = self._last_z_loss
        self._last_z_loss = None if clear else loss
        return loss

    def update_selection_bias(self) -> None:
        """Raise the bias of each expert whose load since the last update was below the mean, and
        lower it where it was above. The load is that of all ranks and micro-batches."""
        load, self._load = self._load, None
        if load is None or self.selection_bias is None:
            return
        load = move(load, load.value.layout.reduced())
        shortfall = load.sum() - load * self.tot_expert  # in integers, so that a tie is exact
        sign = where(shortfall > 0, 1, where(shortfall < 0, -1, 0))
        step = sign.astype(self.selection_bias.dtype) * float(self.bias_update_rate)
        self.selection_bias.value = (self.selection_bias + step).value

    def _balance(self, scores: Tensor, experts: Tensor) -> None:
        probabilities = _normalized(scores) if self.score == "sigmoid" else scores
        if self.balance_loss == "pooled":
            self.tally = balance.Tally.of(probabilities, experts)
            return
        sequences = max(math.prod(experts.shape[:-2]), 1)
        groups = {"group": self.world_size, "sequence": sequences, "global": 1}
        self.loss = balance.balance_loss(
            probabilities,
            experts,
            groups[str(self.balance_loss)],
            lambda tokens, slots: self.tot_expert / (tokens * slots),
        )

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


def update_selection_biases(model: Layer) -> None:
    """Balance the experts of every TopKGate in `model`. Call it after each optimizer step."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, TopKGate):
            layer.update_selection_bias()


def _normalized(scores: Tensor, min_sum: float = 0.0) -> Tensor:
    total = scores.sum(-1, keepdims=True)
    total = maximum(total, float(min_sum)) if min_sum else total
    return scores / where(total == 0, 1, total)
