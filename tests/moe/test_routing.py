"""The vectorised routing ops against plain loops and finite differences."""

import re
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simmesh.moe import routing
from tests.moe import routing_cases as cases

pytestmark = pytest.mark.one_process


def assert_same(actual, expected, dtype):
    np.testing.assert_array_equal(actual, np.asarray(expected).astype(dtype), strict=True)


@given(cases.number_count())
def test_number_count(args):
    seen = Counter(args["numbers"].ravel().tolist())
    expected = [seen[expert] for expert in range(args["upper_range"])]
    assert_same(routing.number_count(**args), expected, args["numbers"].dtype)


@given(cases.assign_pos())
def test_assign_pos(args):
    pairs = sorted((id_, slot) for slot, id_ in enumerate(args["x"].ravel().tolist()) if id_ >= 0)
    assert_same(routing.assign_pos(**args), [slot for _, slot in pairs], args["cum_count"].dtype)


@given(cases.group_by_expert())
def test_group_by_expert(args):
    counts, pos = routing.group_by_expert(**args)
    assert_same(counts, routing.number_count(*args.values()), args["x"].dtype)
    assert_same(pos, routing.assign_pos(args["x"], counts.cumsum()), args["x"].dtype)


@pytest.mark.parametrize("n_expert", [255, 256, 257, 65535, 65536, 65537])
@pytest.mark.parametrize("lowest", [-1, 0])
def test_assign_pos_where_the_sort_key_widens(n_expert, lowest):
    x = np.random.default_rng(0).choice([lowest, 1, n_expert - 2, n_expert - 1], 300_000)
    pos = routing.assign_pos(x, routing.number_count(x, n_expert).cumsum())
    assert_same(pos, x.argsort(kind="stable")[(x < 0).sum() :], np.int64)


@given(cases.group_padded())
def test_group_padded(args):
    x, n_expert, block_size = args.values()
    counts, pos, ends, block_experts = [], [], [], []
    for expert in range(n_expert):
        slots = np.flatnonzero(x == expert).tolist()
        counts.append(len(slots))
        for start in range(0, len(slots), block_size):
            pos += (slots[start : start + block_size] + [-1] * block_size)[:block_size]
            block_experts.append(expert)
        ends.append(len(pos))
    unused = len(routing.group_padded(np.full_like(x, -1), n_expert, block_size)[3])
    unused -= len(block_experts)  # so the lengths are the same, whatever the data
    expected = counts, pos + [-1] * unused * block_size, ends, block_experts + [-1] * unused
    for ours, theirs in zip(routing.group_padded(**args), expected, strict=True):
        assert_same(ours, theirs, x.dtype)


def test_the_worst_case_fills_every_block():
    assert routing.group_padded([0, 1, 2, 2, 2, 2, 2], 3, 4)[3].tolist() == [0, 1, 2, 2]


@given(cases.limit_by_capacity())
def test_limit_by_capacity(args):
    left, expected = args["capacity"].tolist(), []
    for index, asked in enumerate(args["expert_count"].tolist()):
        expected.append(min(asked, left[index % len(left)]))
        left[index % len(left)] -= expected[-1]
    assert_same(routing.limit_by_capacity(**args), expected, args["expert_count"].dtype)


def test_limits_as_large_as_the_dtype_allows():
    asked = np.full(3, 2**31 - 1, np.int32)
    assert routing.limit_by_capacity(asked, [2**32], 3).tolist() == [2**31 - 1, 2**31 - 1, 2]
    assert routing.limit_by_capacity([2**63 - 1] * 5, [9], 5).tolist() == [9, 0, 0, 0, 0]
    assert routing.prune_gate_by_capacity([0, 1], [2**63 - 1] * 2, 2, 1).tolist() == [0, 1]


@given(cases.prune_gate_by_capacity())
def test_prune_gate_by_capacity(args):
    expected, seen = args["gate_idx"].copy(), Counter()
    for slot, expert in np.ndenumerate(args["gate_idx"]):
        seen[expert] += 1
        if seen[expert] > args["expert_count"][expert]:
            expected[slot] = -1
    assert_same(routing.prune_gate_by_capacity(**args), expected, expected.dtype)


@given(cases.prune_gate_by_score())
def test_prune_gate_by_score(args):
    gate_idx, scores, capacity = args.values()
    expected, seen = gate_idx.copy(), Counter()
    for _, slot in sorted((-float(score), slot) for slot, score in np.ndenumerate(scores)):
        seen[gate_idx[slot]] += 1
        if seen[gate_idx[slot]] > capacity[gate_idx[slot]]:
            expected[slot] = -1
    assert_same(routing.prune_gate_by_score(**args), expected, expected.dtype)


@given(cases.random_routing())
def test_random_routing(args):
    expected = args["topk_idx"].copy()
    for choices, values, prob in zip(expected, args["topk_value"], args["prob"], strict=True):
        if 2 * float(values[1]) < float(prob):
            choices[1] = -1
    assert_same(routing.random_routing(**args), expected, expected.dtype)


@given(cases.topk())
def test_topk(args):
    scores, k = args["scores"], args["k"]
    values, indices = routing.topk(scores, k)
    assert indices.shape == (*scores.shape[:-1], k)
    for token in np.ndindex(scores.shape[:-1]):
        ranked = sorted((-float(score), index) for index, score in enumerate(scores[token]))
        assert_same(indices[token], [index for _, index in ranked[:k]], np.int64)
    assert values.dtype == scores.dtype
    assert values.tobytes() == np.take_along_axis(scores, indices, -1).tobytes()


@pytest.mark.parametrize("k", [2, 8])
def test_topk_over_several_chunks(k):
    scores = np.random.default_rng(0).integers(9, size=(64, 5000)).astype(np.float32).T
    assert_same(routing.topk(scores, k)[1], (-scores).argsort(kind="stable")[:, :k], np.int64)


@given(cases.permute())
def test_permute(args):
    x, pos, topk = args.values()
    expected = np.zeros((len(pos), *x.shape[1:]), x.dtype)
    for row, slot in enumerate(pos):
        if slot >= 0:
            expected[row] = x[slot // topk]
    assert_same(routing.permute(**args), expected, x.dtype)


@given(cases.combine())
def test_combine_sums_in_slot_order_and_rounds_once(args):
    rows, pos, weights = args.values()
    wide = np.float64 if rows.dtype == np.float64 else np.float32
    expected = np.zeros((len(weights), rows.shape[1]), wide)
    for slot, row in sorted((slot, row) for row, slot in enumerate(pos) if slot >= 0):
        expected[slot // weights.shape[1]] += wide(weights.flat[slot]) * rows[row].astype(wide)
    assert_same(routing.combine(**args), expected, rows.dtype)


def test_an_absent_slot_adds_nothing_whatever_its_weight():
    assert routing.combine([[3], [np.inf]], [1, -1], [[np.nan, 2]]).tolist() == [[6]]


def assert_gradient(function, point, upstream, gradient, rng):
    direction = rng.normal(size=point.shape)
    change = function(point + 1e-7 * direction) - function(point - 1e-7 * direction)
    assert gradient.shape == point.shape
    assert (gradient * direction).sum() == pytest.approx((upstream * change).sum() / 2e-7, abs=1e-5)


@given(cases.routes(), cases.rngs)
def test_permute_and_combine_gradients(route, rng):
    pos, n_token, topk = route
    x, rows = rng.normal(size=(n_token, 3)), rng.normal(size=(len(pos), 3))
    weights = rng.normal(size=(n_token, topk))
    x_grad = routing.permute_grad(rows, pos, n_token, topk)
    assert_gradient(lambda x: routing.permute(x, pos, topk), x, rows, x_grad, rng)
    rows_grad, weights_grad = routing.combine_grad(x, rows, pos, weights)
    assert_gradient(lambda r: routing.combine(r, pos, weights), rows, x, rows_grad, rng)
    assert_gradient(lambda w: routing.combine(rows, pos, w), weights, x, weights_grad, rng)


@given(cases.token_shapes, st.integers(1, 6), cases.rngs)
def test_topk_gradient(shape, k, rng):
    scores = rng.permuted(np.broadcast_to(np.arange(6.0), (*shape, 6)), axis=-1)
    upstream = rng.normal(size=(*shape, k))
    gradient = routing.topk_grad(upstream, routing.topk(scores, k)[1], 6)
    assert_gradient(lambda s: routing.topk(s, k)[0], scores, upstream, gradient, rng)


def test_topk_grad_skips_dropped_slots_and_sums_repeats():
    assert routing.topk_grad([[1, 2, 4]], [[1, -1, 1]], 3).tolist() == [[0, 5, 0]]


@pytest.mark.parametrize("op", cases.GOOD)
@given(data=st.data())
def test_inputs_are_left_alone_and_their_strides_do_not_matter(op, data):
    args = data.draw(cases.GOOD[op])
    frozen = dict(args)
    for name, value in args.items():
        if isinstance(value, np.ndarray):
            frozen[name] = np.asfortranarray(value.repeat(2, axis=0))[::2]
            frozen[name].flags.writeable = False
    results = [getattr(routing, op)(**given) for given in (args, frozen)]
    for plain, strided in zip(*(r if type(r) is tuple else (r,) for r in results), strict=True):
        assert plain.tobytes() == strided.tobytes()
        assert not any(np.shares_memory(plain, value) for value in args.values())


def test_empty_lists():
    assert_same(routing.number_count([], 2), [0, 0], np.int64)
    assert_same(routing.assign_pos([], [0, 0]), [], np.int64)
    assert_same(routing.assign_pos([-1], []), [], np.int64)
    assert_same(routing.limit_by_capacity([], [], 2), [], np.int64)
    assert_same(routing.prune_gate_by_capacity([], [1], 1, 1), [], np.int64)
    assert routing.random_routing([], [], []).shape == (0, 2)


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        *cases.BAD_SHAPES,
        *cases.BAD_VALUES,
        ("number_count", ([[0], [0, 1]], 2), "numbers is not a rectangular array"),
        ("topk", ([Fraction(1, 2)], 1), "scores has dtype object"),
        ("topk", (1.0, 1), "scores is a scalar"),
    ],
)
def test_bad_input_is_named(op, args, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(routing, op)(**cases.by_name(op, args))
