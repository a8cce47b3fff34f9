"""Fixed cases that between them launch every instantiation of every kernel."""

import itertools

import numpy as np

from kernels_cupy import grouping
from tests.moe.routing_cases import FLOATS, INTS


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


def every_kernel():
    for one, other in itertools.product(INTS, INTS):
        yield from slots(grouping.ONE_LAUNCH + 1 if one == other else 2100, 5, one, other)
        asked, capacity = np.arange(210, dtype=one) % 7, np.array([0, 130, 999], other)
        yield "limit_by_capacity", {"expert_count": asked, "capacity": capacity, "n_worker": 70}
    yield from slots(300, grouping.WINDOW + 1)
    for dtype, (id_type, width) in itertools.product(FLOATS, zip(INTS, [3, 1032], strict=True)):
        yield from rows(3, 3, width, dtype, id_type)
        yield from scores(9, width, 2, dtype, id_type)
    yield "permute", {"x": np.ones((2, 3), np.int8), "pos": np.array([3, -1, 0]), "topk": 2}
