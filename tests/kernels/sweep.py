"""Fixed cases that between them launch every instantiation of every kernel."""

import itertools

import numpy as np

from kernels_cupy import choosing, gating, grouping, moving, padding
from tests.moe.routing_cases import FLOATS, INTS

ALL_KERNELS = [module.KERNELS for module in (choosing, gating, grouping, moving, padding)]


def slots(n_slot, n_expert, id_type=np.int64, count_type=np.int64):
    """The ops that count or rank slots, on the same ids."""
    rng = np.random.default_rng(n_slot)
    x = rng.integers(-1, n_expert, n_slot).astype(id_type)
    x[rng.random(n_slot) < 0.3] = n_expert - 1
    counts = np.bincount(x[x >= 0], minlength=n_expert).astype(count_type)
    yield "number_count", {"numbers": x, "upper_range": n_expert}
    yield "assign_pos", {"x": x, "cum_count": counts.cumsum(dtype=count_type)}
    quota = {"expert_count": (counts + 1) // 2, "n_expert": n_expert, "n_worker": 1}
    yield "prune_gate_by_capacity", {"gate_idx": x, **quota}
    yield "group_by_expert", {"x": x, "n_expert": n_expert}


def padded(n_slot, n_expert, id_type=np.int64, dtype=np.float32):
    """The two ops that group slots without a wait. Many scores tie."""
    args = dict(slots(n_slot, n_expert, id_type, id_type))["prune_gate_by_capacity"]
    x, capacity = args["gate_idx"], args["expert_count"]
    scores = np.random.default_rng(n_slot).standard_normal(n_slot).round(1).astype(dtype)
    yield "group_padded", {"x": x, "n_expert": n_expert, "block_size": 16}
    yield "prune_gate_by_score", {"gate_idx": x, "scores": scores, "capacity": capacity}


def rows(n_token, topk, width, dtype, id_type=np.int64):
    """The four ops that move rows, with some slots absent and some rows of padding."""
    rng = np.random.default_rng(width)
    pos = rng.permutation(n_token * topk)[2:].astype(id_type)
    pos[1::5] = -1
    x, y, weights = (
        rng.standard_normal(shape, np.float32).astype(dtype)
        for shape in [(n_token, width), (pos.size, width), (n_token, topk)]
    )
    yield "permute", {"x": x, "pos": pos, "topk": topk}
    yield "permute_grad", {"grad": y, "pos": pos, "n_token": n_token, "topk": topk}
    yield "combine", {"rows": y, "pos": pos, "weights": weights}
    yield "combine_grad", {"grad": x, "rows": y, "pos": pos, "weights": weights}


def scores(n_token, n_expert, k, dtype, id_type=np.int64):
    """The three ops that choose experts."""
    rng = np.random.default_rng(n_expert)
    table = rng.standard_normal((n_token, n_expert), np.float32).astype(dtype)
    ids = rng.integers(-1, n_expert, (n_token, 2)).astype(id_type)
    yield "topk", {"scores": table, "k": k}
    yield "topk_grad", {"grad": table[:, :2], "indices": ids, "n_expert": n_expert}
    yield "random_routing", {"topk_idx": ids, "topk_value": table[:, :2], "prob": table[:, -1]}


def gates(n_token, n_expert, k, dtype, id_type=np.int64):
    """DeepSeek-V3's gate and a plain softmax, with their gradients."""
    rng = np.random.default_rng(n_expert)
    logits, grad, bias = (
        rng.standard_normal(shape, np.float32).astype(dtype)
        for shape in [(n_token, n_expert), (n_token, k), n_expert]
    )
    ids = rng.integers(-1, n_expert, (n_token, k)).astype(id_type)
    deepseek = {"score": "sigmoid", "renormalize": True, "scale": 2.5}
    limit = {"bias": (bias / 16).astype(dtype), "n_group": 8, "topk_group": 2}
    for weighting, choice in [(deepseek, limit), ({}, {})]:
        yield "topk_gate", {"logits": logits, "k": k, **weighting, **choice}
        yield "topk_gate_grad", {"grad": grad, "logits": logits, "ids": ids, **weighting}


def every_kernel():
    for one, other in itertools.product(INTS, INTS):
        yield from slots(grouping.ONE_LAUNCH + 1 if one == other else 2100, 5, one, other)
        asked, capacity = np.arange(210, dtype=one) % 7, np.array([0, 130, 999], other)
        yield "limit_by_capacity", {"expert_count": asked, "capacity": capacity, "n_worker": 70}
    yield from slots(300, grouping.WINDOW + 1)
    yield from padded(grouping.ONE_LAUNCH + 1, 5, np.int32)
    yield from padded(2100, 5, np.int64, np.float64)
    yield next(padded(300, grouping.WINDOW + 1))
    for dtype, n_expert, id_type in zip(FLOATS, [24, 72, 680, 256], INTS * 2, strict=True):
        yield from gates(9, n_expert, 5, dtype, id_type)  # 680 overflow shared memory
    for dtype, (id_type, width) in itertools.product(FLOATS, zip(INTS, [3, 1032], strict=True)):
        yield from rows(3, 3, width, dtype, id_type)
        yield from scores(9, width, 2, dtype, id_type)
    yield "permute", {"x": np.ones((2, 3), np.int8), "pos": np.array([3, -1, 0]), "topk": 2}
