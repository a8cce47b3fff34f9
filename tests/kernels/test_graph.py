"""The whole routing path, forward and back, in one graph: so it never waits for the GPU."""

import numpy as np
import pytest

import kernels_cupy
from kernels_cupy import grouping
from simmesh.moe import routing
from tests.kernels.compare import assert_same_bits

pytestmark = pytest.mark.one_process

K, N_EXPERT = 4, 16


def route(ops, policy, x, logits, bias, capacity):
    """The experts are the identity, and the output is its own gradient."""
    weighting = {"score": "sigmoid", "renormalize": True, "scale": 2.5}
    weights, chosen = ops.topk_gate(logits, K, bias=bias, n_group=4, topk_group=2, **weighting)
    if policy == "score":
        ids = ops.prune_gate_by_score(chosen, weights, capacity)
    else:
        quota = ops.limit_by_capacity(ops.number_count(chosen, N_EXPERT), capacity, 1)
        ids = ops.prune_gate_by_capacity(chosen, quota, N_EXPERT, 1)
    counts, pos, ends, block_experts = ops.group_padded(ids, N_EXPERT, 8)
    rows = ops.permute(x, pos, K)
    y = ops.combine(rows, pos, weights)
    rows_grad, weights_grad = ops.combine_grad(y, rows, pos, weights)
    logits_grad = ops.topk_gate_grad(weights_grad, logits, chosen, **weighting)
    return counts, ends, block_experts, y, ops.permute_grad(rows_grad, pos, len(x), K), logits_grad


def batch(n_token, seed):
    """Rows of width 2, whose dot product has the same bits in any order."""
    rng = np.random.default_rng(seed)
    floats = (
        rng.standard_normal(s, np.float32) for s in [(n_token, 2), (n_token, N_EXPERT), N_EXPERT]
    )
    return *floats, rng.integers(n_token // 2, size=N_EXPERT)


@pytest.mark.parametrize(
    ("policy", "n_token"),
    [("position", 50), ("score", 50), ("score", grouping.ONE_LAUNCH // K + 1)],
)
def test_a_replay_routes_new_input_as_numpy_does(cupy, policy, n_token):
    arrays = [cupy.asarray(array) for array in batch(n_token, 0)]
    graph = kernels_cupy.Graph(route, kernels_cupy, policy, *arrays)
    for seed in (1, 2):
        for array, new in zip(arrays, batch(n_token, seed), strict=True):
            array.set(new)
        expected = route(routing, policy, *batch(n_token, seed))
        assert 0 < expected[0].sum() < n_token * K  # some slots are dropped
        for ours, theirs in zip(graph.replay(), expected, strict=True):
            assert_same_bits(ours.get(), theirs)


def test_bad_values_are_refused_before_the_capture(cupy):
    with pytest.raises(ValueError, match=r"logits\[0\] is nan"):
        kernels_cupy.Graph(kernels_cupy.topk_gate, cupy.asarray([np.nan]), 1)


def test_an_op_that_waits_is_refused_by_name_and_ends_the_capture(cupy):
    ids = cupy.asarray([1, 0])
    with pytest.raises(RuntimeError, match="use group_padded"):
        kernels_cupy.Graph(kernels_cupy.group_by_expert, ids, 2)
    assert kernels_cupy.group_by_expert(ids, 2)[1].tolist() == [1, 0]
