"""Arguments for the routing ops, good and bad. The NumPy and the GPU tests share them."""

import inspect
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from simmesh.moe import routing

RECORDED = json.loads((Path(__file__).parents[2] / "golden" / "routing.json").read_text())

INTS = [np.int32, np.int64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]

ints = st.sampled_from(INTS)
floats = st.sampled_from(FLOATS)
rngs = st.integers(0, 2**32).map(np.random.default_rng)
# Around the edges of a warp, a block and a tile of slots.
sizes = st.sampled_from([0, 1, 2, 7, 31, 32, 33, 255, 256, 257, 1024, 2047, 2048, 2049])
expert_counts = st.sampled_from([1, 2, 3, 8, 31, 32, 33, 64, 255, 256, 257, 1000])
widths = st.sampled_from([0, 1, 2, 3, 4, 7, 8, 16, 33, 136, 257, 1032])


@st.composite
def ids(draw, shape, n_expert):
    """Uniform, skewed or all for one hot expert; with none, some or all of them dropped."""
    rng = draw(rngs)
    chosen = rng.integers(n_expert, size=shape)
    chosen[rng.random(shape) < draw(st.sampled_from([0, 0.8, 1]))] = rng.integers(n_expert)
    chosen[rng.random(shape) < draw(st.sampled_from([0.2, 0, 0.01, 1]))] = -1
    return chosen.astype(draw(ints))


@st.composite
def scores(draw, shape):
    """Random, or a few values that tie: zeros of both signs, denormals, infinities."""
    rng, dtype = draw(rngs), draw(floats)
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    pools = [
        rng.normal(size=4096),
        [-2, -1, -0.5],
        [0.0, -0.0, tiny, 2 * tiny, 3 * tiny, -tiny],
        [-np.inf] * 8 + [np.inf, 1, 0],
    ]
    return rng.choice(pools[draw(st.integers(0, 3))], shape).astype(dtype)


@st.composite
def data(draw, shape, dtype=None):
    """Finite values, at times so small that their products are denormal."""
    dtype = dtype or draw(floats)
    scale = draw(st.sampled_from([1, 1, float(ml_dtypes.finfo(dtype).smallest_normal)]))
    return (scale * draw(rngs).normal(size=shape)).astype(dtype)


@st.composite
def routes(draw):
    """`pos`, `n_token` and `topk`: some of the slots in any order, at times padded with -1."""
    rng = draw(rngs)
    n_token, topk = draw(st.sampled_from([5, 0, 1, 9, 33])), draw(st.sampled_from([2, 1, 3, 8, 9]))
    pos = rng.permutation(n_token * topk)
    pos = pos[: int(pos.size * draw(st.sampled_from([0.7, 1, 0])))]
    pos = rng.permutation(np.append(pos, [-1] * draw(st.sampled_from([0, 0, 3]))))
    return pos.astype(draw(ints)), n_token, topk


@st.composite
def number_count(draw):
    n_expert = draw(expert_counts)
    numbers = draw(ids((draw(sizes), draw(st.integers(1, 3))), n_expert + 4))
    return {"numbers": numbers - draw(st.sampled_from([0, 2])), "upper_range": n_expert}


@st.composite
def assign_pos(draw):
    n_expert = draw(expert_counts)
    x = draw(ids((draw(sizes), draw(st.integers(1, 3))), n_expert))
    counts = np.bincount(x[x >= 0], minlength=n_expert)
    return {"x": x, "cum_count": counts.cumsum().astype(draw(ints))}


def group_by_expert():
    return assign_pos().map(lambda args: {"x": args["x"], "n_expert": args["cum_count"].size})


@st.composite
def group_padded(draw):
    return {**draw(group_by_expert()), "block_size": draw(st.sampled_from([4, 1, 3, 16, 128]))}


@st.composite
def limit_by_capacity(draw):
    rng, n_expert, n_worker = draw(rngs), draw(expert_counts), draw(st.integers(1, 9))
    return {
        "expert_count": rng.integers(6, size=n_worker * n_expert).astype(draw(ints)),
        "capacity": rng.integers(4 * n_worker, size=n_expert).astype(draw(ints)),
        "n_worker": n_worker,
    }


@st.composite
def prune_gate_by_capacity(draw):
    n_expert, n_worker = draw(expert_counts), draw(st.integers(1, 3))
    gate_idx = draw(ids((draw(sizes), draw(st.integers(1, 3))), n_expert * n_worker))
    most = 2 + gate_idx.size // draw(st.sampled_from([1, n_expert]))
    return {
        "gate_idx": gate_idx,
        "expert_count": draw(rngs).integers(most, size=n_expert * n_worker).astype(draw(ints)),
        "n_expert": n_expert,
        "n_worker": n_worker,
    }


@st.composite
def prune_gate_by_score(draw):
    n_expert = draw(st.sampled_from([3, 1, 2, 8, 33]))
    gate_idx = draw(ids((draw(sizes), draw(st.integers(1, 3))), n_expert))
    most = 2 + gate_idx.size // draw(st.sampled_from([n_expert, 1]))
    capacity = draw(rngs).integers(most, size=n_expert).astype(draw(ints))
    return {"gate_idx": gate_idx, "scores": draw(scores(gate_idx.shape)), "capacity": capacity}


@st.composite
def random_routing(draw):
    n_token = draw(sizes)
    return {
        "topk_idx": draw(ids((n_token, 2), 8)),
        "topk_value": draw(scores((n_token, 2))),
        "prob": draw(scores(n_token)),
    }


token_shapes = st.sampled_from([(5,), (), (0,), (1,), (33,), (2, 3)])


@st.composite
def topk(draw):
    n_expert = draw(expert_counts)
    k = min(n_expert, draw(st.sampled_from([2, 1, 3, 8, 33])))
    return {"scores": draw(scores((*draw(token_shapes), n_expert))), "k": k}


@st.composite
def topk_grad(draw):
    shape, n_expert = (*draw(token_shapes), draw(st.integers(1, 9))), draw(expert_counts)
    return {"grad": draw(data(shape)), "indices": draw(ids(shape, n_expert)), "n_expert": n_expert}


@st.composite
def logits(draw, shape):
    """Random; tied; a last bit apart; or so far apart that scores saturate and underflow."""
    rng, dtype = draw(rngs), draw(floats)
    tiny, eps = (float(getattr(ml_dtypes.finfo(dtype), n)) for n in ("smallest_subnormal", "eps"))
    pools = [
        3 * rng.normal(size=4096),
        [-2, 0.0, -0.0, tiny, -tiny, 1],
        1 + eps * np.arange(8),
        [*(40 * rng.normal(size=20)), -86.9, -87.1, -707, -709, -np.inf, 0],
    ]
    table = rng.choice(pools[draw(st.integers(0, 3))], shape)
    table[..., -1][np.isinf(table).all(-1)] = 0  # so that there is a softmax
    return table.astype(dtype)


weightings = st.fixed_dictionaries(
    {
        "score": st.sampled_from(["sigmoid", "softmax"]),
        "renormalize": st.booleans(),
        "scale": st.sampled_from([2.5, 1, -0.1]),
    }
)


@st.composite
def topk_gate(draw):
    n_group, size = draw(st.sampled_from([4, 1, 2, 3, 8])), draw(st.sampled_from([4, 1, 2, 32, 90]))
    kept, n_expert = draw(st.integers(1, n_group)), n_group * size
    bias = draw(st.sampled_from([0.1, None, 0, 1e-7])), draw(data(n_expert))
    return {
        "logits": draw(logits((*draw(token_shapes), n_expert))),
        "k": min(kept * size, draw(st.sampled_from([2, 1, 8, 33]))),
        "bias": None if bias[0] is None else (bias[0] * bias[1]).astype(bias[1].dtype),
        "n_group": n_group,
        "topk_group": kept,
        "group_best": min(size, draw(st.sampled_from([2, 1, 3]))),
        **draw(weightings),
    }


@st.composite
def topk_gate_grad(draw):
    grad, indices, n_expert = draw(topk_grad()).values()
    table = draw(logits((*grad.shape[:-1], n_expert)))
    return {"grad": grad, "logits": table, "ids": indices, **draw(weightings)}


@st.composite
def permute(draw):
    pos, n_token, topk = draw(routes())
    row = draw(st.one_of(st.tuples(widths), st.sampled_from([(), (2, 3)])))
    dtype = draw(st.sampled_from(FLOATS + INTS + [np.int8]))
    x = (20 * draw(rngs).normal(size=(n_token, *row))).astype(dtype)
    return {"x": x, "pos": pos, "topk": topk}


@st.composite
def permute_grad(draw):
    pos, n_token, topk = draw(routes())
    grad = draw(data((pos.size, draw(widths))))
    return {"grad": grad, "pos": pos, "n_token": n_token, "topk": topk}


@st.composite
def combine(draw):
    pos, n_token, topk = draw(routes())
    rows = draw(data((pos.size, draw(widths))))
    return {"rows": rows, "pos": pos, "weights": draw(data((n_token, topk)))}


@st.composite
def combine_grad(draw):
    args = draw(combine())
    shape = len(args["weights"]), args["rows"].shape[1]
    return {"grad": draw(data(shape, args["rows"].dtype.type)), **args}


GOOD = {
    op.__name__: op()
    for op in (
        number_count, assign_pos, group_by_expert, limit_by_capacity, prune_gate_by_capacity,
        random_routing, topk, topk_grad, permute, permute_grad, combine, combine_grad,
        topk_gate, topk_gate_grad, group_padded, prune_gate_by_score,
    )
}  # fmt: skip

_ONES = [[1.0, 1.0], [1.0, 1.0]]
_NAN = [[1.0, 1.0], [np.nan, 1.0]]
_IDS = [[0, 1], [1, 0]]

_SIX = [[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]]


def by_name(op, args):
    """A case's arguments as a dict. A dict at their end holds those that go by keyword."""
    *given, named = args if isinstance(args[-1], dict) else (*args, {})
    return dict(inspect.signature(getattr(routing, op)).bind(*given, **named).arguments)


# The op, its arguments, and the start of the error.
BAD_SHAPES = [
    ("number_count", ([0.0], 2), "numbers has dtype float64"),
    ("number_count", ([True], 2), "numbers has dtype bool"),
    ("number_count", ([0], -1), "upper_range is -1"),
    ("number_count", ([0], 2.0), "upper_range is 2.0"),
    ("assign_pos", ([0], [[1]]), "cum_count has shape [1, 1]"),
    ("assign_pos", ([0], [1.0]), "cum_count has dtype float64"),
    ("limit_by_capacity", ([1, 2, 3], [1, 1], 2), "expert_count has shape [3]"),
    ("group_by_expert", ([0], -1), "n_expert is -1"),
    ("limit_by_capacity", ([1], [1], 0), "n_worker is 0"),
    ("prune_gate_by_capacity", ([0], [1, 1], 3, 1), "expert_count has shape [2]"),
    ("random_routing", (_IDS, _ONES, [0.5, 0.5], 3), "topk is 3"),
    ("random_routing", ([[0, 1, 2]], _ONES, [0.5]), "topk_idx has shape [1, 3]"),
    ("random_routing", (_IDS, _ONES, [0.5]), "prob has shape [1]"),
    ("topk", (_ONES, 3), "k is 3"),
    ("topk", (_ONES, 0), "k is 0"),
    ("topk_grad", (_ONES, [[0, 1]], 2), "grad has shape [2, 2]"),
    ("permute", (_ONES, [[0]], 1), "pos has shape [1, 1]"),
    ("permute", (_ONES, [0], 0), "topk is 0"),
    ("permute_grad", (_ONES, [0], 2, 1), "grad has shape [2, 2]"),
    ("combine", (_ONES, [0, 1], [1.0, 1.0]), "weights has shape [2]"),
    ("combine_grad", ([[1.0]], _ONES, [0, 1], _ONES), "grad has shape [1, 1]"),
    ("topk_gate", (_SIX, 7), "k is 7, but logits has only 6 experts"),
    ("topk_gate", (_SIX, 1, {"score": "relu"}), "score is 'relu'"),
    ("topk_gate", (_SIX, 1, {"scale": np.inf}), "scale is inf"),
    ("topk_gate", (_SIX, 1, {"bias": [0.0]}), "bias has shape [1], but needs [6]"),
    ("topk_gate", (_SIX, 1, {"n_group": 4}), "n_group is 4, which does not divide the 6 experts"),
    ("topk_gate", (_SIX, 1, {"n_group": 2, "topk_group": 3}), "topk_group is 3"),
    ("topk_gate", (_SIX, 5, {"n_group": 3, "topk_group": 2}), "2 groups of 2 hold only 4"),
    ("topk_gate", (_SIX, 1, {"n_group": 6, "topk_group": 2}), "leave only 1 in each"),
    ("topk_gate_grad", (_ONES, _SIX, _IDS), "ids has shape [2, 2], but needs [1, k]"),
    ("topk_gate_grad", (_SIX, _ONES, _IDS), "grad has shape [1, 6]"),
    ("group_padded", ([0], 1, 0), "block_size is 0"),
    ("group_padded", (np.zeros(1, np.int32), 1, 2**31), "x is int32, which cannot count"),
    ("prune_gate_by_score", (_IDS, _SIX, [1, 1]), "scores has shape [1, 6]"),
    ("prune_gate_by_score", (_IDS, _ONES, _IDS), "capacity has shape [2, 2]"),
]
BAD_VALUES = [
    ("assign_pos", ([[0, 1], [2, 0]], [2, 3]), "x[1, 0] is 2"),
    ("assign_pos", ([0, -2], [1, 1]), "x[1] is -2"),
    ("assign_pos", ([0, 2**32], [2, 2]), "x[1] is 4294967296"),
    ("assign_pos", ([0, 1, 1], [2, 3]), "cum_count[0] is 2"),
    ("assign_pos", ([0, 1, 1], [1, 2]), "cum_count[1] is 2"),
    ("assign_pos", ([0, 1, 1], [1, 2**40]), "cum_count[1] is 1099511627776"),
    ("assign_pos", ([0, 1, 1], [-7, -3]), "cum_count[0] is -7"),
    ("assign_pos", ([0, 1, 1], [2**63 - 1, 3]), "cum_count[0] is 9223372036854775807"),
    ("group_by_expert", ([0, 2], 2), "x[1] is 2"),
    ("limit_by_capacity", ([1, 2], [3, -1], 1), "capacity[1] is -1"),
    ("limit_by_capacity", ([-4, 2], [3], 2), "expert_count[0] is -4"),
    ("prune_gate_by_capacity", ([0, 5], [1, 1], 2, 1), "gate_idx[1] is 5"),
    ("prune_gate_by_capacity", ([0, 0], [1, -1], 2, 1), "expert_count[1] is -1"),
    ("random_routing", ([[0, -3], [0, 1]], _ONES, [0.5, 0.5]), "topk_idx[0, 1] is -3"),
    ("random_routing", (_IDS, _NAN, [0.5, 0.5]), "topk_value[1, 0] is nan"),
    ("random_routing", (_IDS, _ONES, [0.5, np.nan]), "prob[1] is nan"),
    ("topk", (_NAN, 1), "scores[1, 0] is nan"),
    ("topk", ([-np.inf, -np.nan, -np.inf], 3), "scores[1] is nan"),
    ("topk_grad", (_ONES, [[0, 1], [2, 0]], 2), "indices[1, 0] is 2"),
    ("permute", (_ONES, [0, 4], 2), "pos[1] is 4"),
    ("permute", (_ONES, [-2], 2), "pos[0] is -2"),
    ("permute", (_ONES, [3, 0, 3], 2), "pos[0] and pos[2] are both 3"),
    ("permute_grad", (_ONES, [0, 9], 2, 2), "pos[1] is 9"),
    ("combine", (_ONES, [1, 1], _ONES), "pos[0] and pos[1] are both 1"),
    ("combine", (_ONES, [1, 2**40], _ONES), "pos[1] is 1099511627776"),
    ("combine_grad", (_ONES, _ONES, [-5, 1], _ONES), "pos[0] is -5"),
    ("combine_grad", (_ONES, _ONES, [2, 2], _ONES), "pos[0] and pos[1] are both 2"),
    ("topk_gate", (_NAN, 1, {"score": "sigmoid"}), "logits[1, 0] is nan"),
    ("topk_gate", ([[0, 1], [np.inf, 1]], 1), "the largest of logits[1] is inf"),
    ("topk_gate", ([-np.inf, -np.inf], 1), "the largest of logits is -inf"),
    ("topk_gate", (_ONES, 1, {"bias": [0, np.nan]}), "bias[1] is nan"),
    ("topk_gate", (np.ones(2, "f4"), 1, {"bias": [1e300, 0]}), "must be finite in float32"),
    ("topk_gate_grad", (_ONES, _NAN, _IDS), "logits[1, 0] is nan"),
    ("topk_gate_grad", (_ONES, _ONES, [[0, 1], [2, 0]]), "ids[1, 0] is 2"),
    ("group_padded", ([0, 2], 2, 4), "x[1] is 2"),
    ("prune_gate_by_score", ([0, -2], [1.0, 1.0], [1]), "gate_idx[1] is -2"),
    ("prune_gate_by_score", (_IDS, _NAN, [9, 9]), "scores[1, 0] is nan"),
    ("prune_gate_by_score", (_IDS, _ONES, [1, -1]), "capacity[1] is -1"),
]
