"""Launchers for choosing.cu: top-k, its gradient, and GShard's random routing."""

from __future__ import annotations

import numpy as np

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.launch import (
    FLOATS,
    IDS,
    DeviceArray,
    Kernels,
    c_type,
    count_tokens,
    dense,
    empty,
    float_format,
    instances,
    status,
    team_size,
    zeros,
)

KERNELS = Kernels(
    "choosing.cu",
    *instances("topk", FLOATS.values()),
    *instances("topk_grad", FLOATS.values(), IDS.values()),
    *instances("random_routing", IDS.values()),
)


@explained
def topk(scores: DeviceArray, k: int) -> tuple[DeviceArray, DeviceArray]:
    """The `k` largest scores on the last axis, descending, and their int64 indices.

    Ties go to the lower index. -inf is a score like any other; NaN is an error.
    """
    scores = dense("scores", scores)
    checks.topk(scores, k)
    n_expert, shape = scores.shape[-1], (*scores.shape[:-1], int(k))
    n_token, team = count_tokens("scores", scores), team_size(n_expert)
    values, indices = empty(shape, scores.dtype), empty(shape, np.int64)
    args = scores, n_token, np.int32(n_expert), int(k), np.int32(team), values, indices
    KERNELS.launch(f"topk<{c_type(scores.dtype)}>", n_token * team, *args, status.address())
    if status.invalid():
        checks.valid_scores("scores", scores.get())
    return values, indices


@explained
def topk_grad(grad: DeviceArray, indices: DeviceArray, n_expert: int) -> DeviceArray:
    """The gradient of `topk`'s scores, given that of its values."""
    grad, indices = dense("grad", grad), dense("indices", indices)
    checks.topk_grad(grad, indices, n_expert)
    scores_grad = zeros((*grad.shape[:-1], int(n_expert)), grad.dtype)
    name = f"topk_grad<{c_type(grad.dtype)}, {c_type(indices.dtype)}>"
    args = grad, indices, grad.size, grad.shape[-1], int(n_expert), scores_grad, status.address()
    KERNELS.launch(name, grad.size, *args)
    if status.invalid():
        checks.valid_ids("indices", indices.get(), n_expert)
    return scores_grad


@explained
def random_routing(
    topk_idx: DeviceArray, topk_value: DeviceArray, prob: DeviceArray, topk: int = 2
) -> DeviceArray:
    """GShard's rule: drop a token's second choice where twice its score is below `prob`."""
    topk_idx = dense("topk_idx", topk_idx)
    topk_value, prob = dense("topk_value", topk_value), dense("prob", prob)
    checks.random_routing(topk_idx, topk_value, prob, topk)
    routed = empty(topk_idx.shape, topk_idx.dtype)
    floats = topk_value, float_format(topk_value.dtype), prob, float_format(prob.dtype)
    name = f"random_routing<{c_type(topk_idx.dtype)}>"
    KERNELS.launch(name, routed.size, topk_idx, *floats, prob.size, routed, status.address())
    if status.invalid():
        checks.valid_ids("topk_idx", topk_idx.get(), None)
        checks.valid_scores("topk_value", topk_value.get())
        checks.valid_scores("prob", prob.get())
    return routed
