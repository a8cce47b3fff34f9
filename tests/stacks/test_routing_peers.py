"""The GPU benchmark's peers do our ops' jobs, and PyTorch's autograd gives our gate's gradient."""

from functools import partial

import numpy as np
import pytest
import torch

from benchmarks import routing_peers as peers
from simmesh.moe import routing

rng = np.random.default_rng(0)


def traced(function, *arrays, **options):
    """As the benchmark compiles it, in one graph, but with no code generated."""
    torch.compiler.reset()
    compiled = torch.compile(partial(function, **options), fullgraph=True, backend="eager")
    return compiled(*map(torch.as_tensor, arrays))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("limited", [False, True])
def test_the_gate_and_its_gradient(score, renormalize, limited):
    logits, upstream = rng.normal(size=(2, 200, 64))
    bias = rng.normal(size=64) / 50 if limited else None
    weighting = {"score": score, "renormalize": renormalize, "scale": 2.5}
    options = {"k": 6, "n_group": 8, "topk_group": 3 if limited else 8, **weighting}
    leaf = torch.tensor(logits, requires_grad=True)
    weights, ids = traced(peers.gate, leaf, *[bias] * limited, **options)
    by_expert = torch.zeros_like(leaf).scatter(-1, ids, weights)
    by_expert.backward(torch.tensor(upstream))

    weights, ids = routing.topk_gate(logits, bias=bias, **options)
    np.testing.assert_allclose(routing.topk_grad(weights, ids, 64), by_expert.detach(), 1e-14)
    grad = routing.topk_gate_grad(np.take_along_axis(upstream, ids, -1), logits, ids, **weighting)
    np.testing.assert_allclose(grad, leaf.grad, rtol=0, atol=1e-14)


def test_the_other_peers():
    x, scores = rng.normal(size=(2, 20, 5))
    weights, ids = routing.topk(scores, 2)
    counts, pos = routing.group_by_expert(ids, 5)
    rows, inverse = routing.permute(x, pos, 2), pos.argsort().reshape(ids.shape)
    np.testing.assert_array_equal(traced(peers.topk, scores, k=2)[1], ids)
    for group in (peers.group, partial(traced, peers.group_without_waiting)):
        result = group(torch.tensor(ids.ravel()), n_expert=5)
        assert [part.tolist() for part in result] == [counts.tolist(), pos.tolist()]
    np.testing.assert_array_equal(traced(peers.permute, x, pos, topk=2), rows)
    for combine in (peers.combine, peers.combine_in_steps):
        combined = traced(combine, rows, inverse, weights)
        np.testing.assert_allclose(combined, routing.combine(rows, pos, weights), atol=1e-14)
