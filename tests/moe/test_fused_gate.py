"""The fused gate against a loop over tokens in Python's own floats, and finite differences."""

import math
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

from simmesh.moe import routing
from tests.moe import routing_cases as cases
from tests.moe.test_routing import assert_gradient

pytestmark = pytest.mark.one_process


def plain_scores(logits, score):
    if score == "sigmoid":
        return [math.exp(min(x, 0)) / (1 + math.exp(-abs(x))) for x in logits]
    largest = max(logits)
    powers = [math.exp(x - largest) for x in logits]
    total = math.fsum(powers)
    return [power / total for power in powers]


def best(k, keys, among):
    return sorted(among, key=lambda index: -keys[index])[:k]


def plain_choice(logits, scores, k, bias, n_group, topk_group, group_best, wide):
    """One token's experts. `wide` is the type that the arithmetic rounds to."""
    biased = scores if bias is None else [s + wide(b) for s, b in zip(scores, bias, strict=True)]
    size = len(scores) // n_group
    groups = [range(group * size, (group + 1) * size) for group in range(n_group)]
    group_scores = [sum(biased[e] for e in best(group_best, biased, group)) for group in groups]
    allowed = sorted(e for g in best(topk_group, group_scores, range(n_group)) for e in groups[g])
    return best(k, logits if bias is None else biased, allowed)


def rounded_scores(logits, score):
    """The gate's own scores, for every expert."""
    weights, ids = routing.topk_gate(logits, logits.shape[-1], score=score)
    return np.take_along_axis(weights, ids.argsort(), -1)


@given(cases.topk_gate())
def test_the_gate_equals_a_loop_over_tokens(args):
    """Ties turn on the last bit, so choices are held to the rounded scores, and those to math's."""
    weights, ids = routing.topk_gate(**args)
    logits, score, scale = args["logits"], args["score"], args["scale"]
    assert (weights.dtype, ids.dtype) == (logits.dtype, np.int64)
    assert weights.shape == ids.shape == (*logits.shape[:-1], args["k"])
    wide = np.float64 if logits.dtype == np.float64 else np.float32
    scores, stored = rounded_scores(logits.astype(wide), score), ml_dtypes.finfo(logits.dtype)
    eps, tiny = float(np.finfo(wide).eps), float(np.finfo(wide).tiny)
    limit = [args[name] for name in ("k", "bias", "n_group", "topk_group", "group_best")]
    for token in np.ndindex(logits.shape[:-1]):
        row = logits[token].astype(float).tolist()
        # A softmax's x - max(x) rounds, which costs up to 354 units in the last place.
        rtol = eps * (400 if score == "softmax" else 3)
        np.testing.assert_allclose(scores[token], plain_scores(row, score), rtol, 2 * tiny)
        assert ids[token].tolist() == plain_choice(row, list(scores[token]), *limit, wide)
        chosen = [float(scores[token][expert]) for expert in ids[token]]
        total = (math.fsum(chosen) or 1) if args["renormalize"] else 1
        np.testing.assert_allclose(
            weights[token].astype(float),
            [weight / total * scale for weight in chosen],
            float(stored.eps) + len(chosen) * eps,
            float(stored.smallest_subnormal) * 3,
        )


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -87), (np.float64, -708)])
def test_a_sigmoid_is_within_3_units_in_the_last_place(dtype, lowest):
    logits = (np.linspace(-0.4, 1, 999) ** 3 * lowest).astype(dtype)
    for x, ours in zip(logits, rounded_scores(logits, "sigmoid"), strict=True):
        exact = 1 / (1 + Decimal(-float(x)).exp())
        assert abs(Decimal(float(ours)) - exact) <= 3 * Decimal(float(np.spacing(ours)))


def test_the_best_group_need_not_hold_the_best_expert():
    logits, limit = [3.0, -3.0, 1.0, 2.0], {"score": "sigmoid", "n_group": 2, "topk_group": 1}
    assert routing.topk_gate(logits, 2, **limit)[1].tolist() == [3, 2]
    assert routing.topk_gate(logits, 2, group_best=1, **limit)[1].tolist() == [0, 1]


def test_no_bias_is_low_enough_to_let_another_group_in():
    limit = {"bias": [-9, -9, -8, -8], "n_group": 2, "topk_group": 1}
    assert routing.topk_gate(np.zeros(4), 2, **limit)[1].tolist() == [2, 3]


def test_scores_that_round_to_the_same_are_ranked_by_logit():
    weights, ids = routing.topk_gate([50.0, 60.0], 2, score="sigmoid")
    assert (weights.tolist(), ids.tolist()) == ([1, 1], [1, 0])


def test_tokens_beyond_one_chunk():
    logits = np.random.default_rng(0).normal(size=(3000, 64))
    options = {"bias": logits[0] / 50, "n_group": 8, "topk_group": 3}
    whole, tail = (routing.topk_gate(x, 4, **options) for x in (logits, logits[-7:]))
    np.testing.assert_array_equal(np.hstack(whole)[-7:], np.hstack(tail))


@given(cases.token_shapes, cases.weightings, cases.rngs)
def test_the_gradient(shape, weighting, rng):
    logits, upstream = rng.normal(size=(*shape, 12)), rng.normal(size=(*shape, 3))
    options = {"bias": rng.normal(size=12) / 10, "n_group": 4, "topk_group": 2, **weighting}
    ids = routing.topk_gate(logits, 3, **options)[1]
    gradient = routing.topk_gate_grad(upstream, logits, ids, **weighting)
    assert_gradient(
        lambda x: routing.topk_gate(x, 3, **options)[0], logits, upstream, gradient, rng
    )


@given(cases.weightings, cases.rngs)
def test_a_dropped_slot_is_as_if_it_had_never_been_chosen(weighting, rng):
    logits, grad = rng.normal(size=4), rng.normal(size=3)
    np.testing.assert_array_equal(
        routing.topk_gate_grad(grad, logits, [2, -1, 0], **weighting),
        routing.topk_gate_grad(grad[::2], logits, [2, 0], **weighting),
    )
