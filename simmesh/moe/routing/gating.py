"""The fused gate: score, bias, group limit, top-k, renormalise and scale.

A choice can turn on the last bit of a score, and `np.exp`, CUDA's `exp` and their sums all round
differently. So this file uses only +, -, * and /, which round alike everywhere, in the same order
as kernels_cupy/gating.cu.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.checks import DROPPED
from kernels_cupy.launch import team_size
from simmesh.moe.routing.arrays import CHUNK, Array, accumulator, floats, ints
from simmesh.moe.routing.choosing import topk, topk_grad


@explained
def topk_gate(
    logits: ArrayLike,
    k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    bias: ArrayLike | None = None,
    n_group: int = 1,
    topk_group: int | None = None,
    group_best: int = 2,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Each token's weights and its `k` experts, best first, from its logits.

    >>> sm.moe.routing.topk_gate([[0.0, 0.0, -1.0]], 2, score="sigmoid", bias=[0, 0.5, 0], scale=3)
    (array([[1.5, 1.5]]), array([[1, 0]]))
    """
    logits, bias = floats("logits", logits), None if bias is None else floats("bias", bias)
    kept_groups = checks.topk_gate(logits, k, score, bias, n_group, topk_group, group_best, scale)
    checks.valid_logits(logits, score)
    wide = accumulator(logits)
    if bias is not None:
        checks.valid_bias(bias, wide)
    table = logits.reshape(-1, logits.shape[-1])
    weights, ids = np.empty((len(table), k), wide), np.empty((len(table), k), np.int64)
    step = max(1, CHUNK // 4 // table.shape[1])
    for start in range(0, len(table), step):
        part = slice(start, start + step)
        chunk = table[part].astype(wide, copy=False)
        scores = _scores(chunk, score)
        biased = scores if bias is None else scores + bias.astype(wide)
        # Logits order as the exact scores do, even where the rounded ones are equal.
        ranked = chunk if bias is None else biased
        if kept_groups == n_group:
            ids[part] = topk(ranked, k)[1]
        else:
            allowed = _experts_of_best_groups(biased, int(n_group), kept_groups, group_best)
            places = topk(np.take_along_axis(ranked, allowed, 1), k)[1]
            ids[part] = np.take_along_axis(allowed, places, 1)
        weights[part] = np.take_along_axis(scores, ids[part], 1)
    weights = (_normalized(weights) if renormalize else weights) * wide(scale)
    shape = (*logits.shape[:-1], k)
    return weights.astype(logits.dtype, copy=False).reshape(shape), ids.reshape(shape)


@explained
def topk_gate_grad(
    grad: ArrayLike,
    logits: ArrayLike,
    ids: ArrayLike,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
) -> Array:
    """The gradient of `topk_gate`'s logits, given that of its weights. The bias has none."""
    grad, logits, ids = floats("grad", grad), floats("logits", logits), ints("ids", ids)
    checks.topk_gate_grad(grad, logits, ids, score, scale)
    n_expert, wide = logits.shape[-1], accumulator(logits)
    checks.valid_logits(logits, score)
    checks.valid_ids("ids", ids, n_expert)
    scores = _scores(logits.astype(wide, copy=False), score)
    chosen = np.where(ids == DROPPED, 0, np.take_along_axis(scores, ids, -1))
    upstream = np.where(ids == DROPPED, 0, grad.astype(wide) * wide(scale))
    weights = _normalized(chosen) if renormalize else chosen
    # The gradient of each chosen score's logarithm: no tiny score is ever divided by.
    dot = _sum_in_order(upstream * weights)
    log_grad = (upstream - dot if renormalize else upstream) * weights
    if score == "sigmoid":
        logits_grad = topk_grad(log_grad * (1 - chosen), ids, n_expert)
    elif renormalize:  # the softmax's own denominator cancels
        logits_grad = topk_grad(log_grad, ids, n_expert)
    else:
        logits_grad = topk_grad(log_grad, ids, n_expert) - scores * dot
    return logits_grad.astype(logits.dtype, copy=False)


def _experts_of_best_groups(biased: Array, n_group: int, topk_group: int, group_best: int) -> Array:
    """The experts that each token may choose from, ascending."""
    size = biased.shape[1] // n_group
    best = topk(biased.reshape(-1, n_group, size), group_best)[0]
    groups = np.sort(topk(_sum_in_order(best)[..., 0], topk_group)[1])
    experts: Array = groups[..., None] * size + np.arange(size)
    return experts.reshape(len(biased), -1)


def _scores(logits: Array, score: str) -> Array:
    if score == "sigmoid":
        small = _exp(-np.abs(logits))
        scores: Array = np.where(logits < 0, small, 1) / (1 + small)
        return scores
    with np.errstate(over="ignore"):  # a gap too wide for the dtype is as good as -inf
        powers = _exp(logits - logits.max(-1, keepdims=True))
    scores = powers / _sum_as_a_team(powers)
    return scores


def _exp(x: Array) -> Array:
    """e to the x, for x <= 0, to within 2 units in the last place. Near underflow it is 0."""
    lowest, degree = (-708, 13) if x.dtype == np.float64 else (-87, 7)
    clipped = np.maximum(x, lowest)
    # e^x is 2^n * e^rest. ln 2 comes in two parts, the first so short that n times it is exact.
    n = np.rint(clipped * 1.4426950408889634)
    rest = clipped - n * 0.693145751953125 - n * 1.4286068203094173e-06
    series = np.full_like(rest, 1 / math.factorial(degree))
    for power in reversed(range(degree)):
        series *= rest
        series += 1 / math.factorial(power)
    return np.where(x < lowest, 0, np.ldexp(series, n.astype(np.int32)))


def _normalized(weights: Array) -> Array:
    total = _sum_in_order(weights)
    normalized: Array = weights / np.where(total == 0, 1, total)
    return normalized


def _sum_in_order(terms: Array) -> Array:
    """The sum over the last axis, which is kept, from first to last."""
    total = np.zeros((*terms.shape[:-1], 1), terms.dtype)
    for i in range(terms.shape[-1]):
        total += terms[..., i : i + 1]
    return total


def _sum_as_a_team(terms: Array) -> Array:
    """The same, as a team of GPU lanes takes it: each lane its share, and then half with half."""
    team = team_size(terms.shape[-1])
    sums = np.zeros((*terms.shape[:-1], team), terms.dtype)
    for start in range(0, terms.shape[-1], team):
        stretch = terms[..., start : start + team]
        sums[..., : stretch.shape[-1]] += stretch
    while team := team // 2:
        sums = sums[..., :team] + sums[..., team:]
    return sums
