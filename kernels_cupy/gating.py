"""Launchers for gating.cu: the fused gate and its gradient."""

from __future__ import annotations

from typing import Literal

import numpy as np

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.launch import (
    BLOCK,
    FLOATS,
    DeviceArray,
    Kernels,
    c_type,
    ceil_div,
    count_tokens,
    dense,
    empty,
    float_format,
    instances,
    status,
    team_size,
)

ROOM = 21  # as in gating.cu

KERNELS = Kernels(
    "gating.cu",
    *instances("topk_gate", FLOATS.values()),
    *instances("topk_gate_grad", FLOATS.values()),
)


@explained
def topk_gate(
    logits: DeviceArray,
    k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    bias: DeviceArray | None = None,
    n_group: int = 1,
    topk_group: int | None = None,
    group_best: int = 2,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[DeviceArray, DeviceArray]:
    """Each token's weights and its `k` experts, best first, from its logits."""
    logits, bias = dense("logits", logits), None if bias is None else dense("bias", bias)
    kept_groups = checks.topk_gate(logits, k, score, bias, n_group, topk_group, group_best, scale)
    n_thread, scoring = _scoring(logits, score, renormalize, scale)
    shape = (*logits.shape[:-1], int(k))
    weights, ids = empty(shape, logits.dtype), empty(shape, np.int64)
    biasing = bias, 0 if bias is None else float_format(bias.dtype)
    limit = np.int32(n_group), np.int32(kept_groups), np.int32(group_best)
    overflow = _overflow(logits, int(n_group), n_thread)
    args = *scoring, np.int32(k), *biasing, *limit, overflow, weights, ids, status.address()
    KERNELS.launch(f"topk_gate<{c_type(logits.dtype)}>", n_thread, *args)
    if status.invalid():
        checks.valid_logits(logits.get(), score)
        if bias is not None:
            checks.valid_bias(bias.get(), np.float64 if logits.itemsize == 8 else np.float32)
    return weights, ids


@explained
def topk_gate_grad(
    grad: DeviceArray,
    logits: DeviceArray,
    ids: DeviceArray,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
) -> DeviceArray:
    """The gradient of `topk_gate`'s logits, given that of its weights. The bias has none."""
    grad, logits, ids = dense("grad", grad), dense("logits", logits), dense("ids", ids)
    checks.topk_gate_grad(grad, logits, ids, score, scale)
    n_thread, scoring = _scoring(logits, score, renormalize, scale)
    logits_grad = empty(logits.shape, logits.dtype)
    name, ids = f"topk_gate_grad<{c_type(logits.dtype)}>", ids.astype(np.int64, copy=False)
    args = *scoring, ids.shape[-1], ids, grad, float_format(grad.dtype), logits_grad
    KERNELS.launch(name, n_thread, *args, status.address())
    if status.invalid():
        checks.valid_logits(logits.get(), score)
        checks.valid_ids("ids", ids.get(), logits.shape[-1])
    return logits_grad


def _scoring(
    logits: DeviceArray, score: str, renormalize: bool, scale: float
) -> tuple[int, tuple[object, ...]]:
    """How many threads both kernels need, and the arguments that they start with."""
    n_token, n_expert = count_tokens("logits", logits), logits.shape[-1]
    team = team_size(n_expert)
    settings = map(np.int32, (n_expert, team, score == "softmax", bool(renormalize)))
    return n_token * team, (logits, n_token, *settings, float(scale))


def _overflow(logits: DeviceArray, n_group: int, n_thread: int) -> DeviceArray | None:
    """Room for each team's keys, one an expert and one a group, if shared memory has too little."""
    n_key, team = logits.shape[-1] + n_group, team_size(logits.shape[-1])
    if n_key <= team * ROOM:
        return None
    n_team = ceil_div(n_thread, BLOCK) * BLOCK // team
    return empty((n_team, n_key), np.int64 if logits.itemsize == 8 else np.int32)
