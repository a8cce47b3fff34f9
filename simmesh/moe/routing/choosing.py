"""Choosing experts by score: top-k, its gradient, and GShard's random routing."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.checks import DROPPED
from simmesh.moe.routing.arrays import CHUNK, Array, accumulator, floats, ints


@explained
def topk(scores: ArrayLike, k: int) -> tuple[Array, Array]:
    """The `k` largest scores on the last axis, descending, and their int64 indices.

    Ties go to the lower index. -inf is a score like any other; NaN is an error.
    """
    scores = floats("scores", scores)
    checks.topk(scores, k)
    table = scores.reshape(-1, scores.shape[-1])
    values = np.empty((len(table), k), scores.dtype)
    indices = np.empty((len(table), k), np.int64)
    step = max(1, CHUNK // table.shape[1])
    for start in range(0, len(table), step):
        part = slice(start, start + step)
        chunk = np.ascontiguousarray(table[part], accumulator(scores))
        if np.isnan(chunk.max()):
            checks.valid_scores("scores", scores)
        indices[part] = _largest(chunk, int(k))
        values[part] = np.take_along_axis(table[part], indices[part], axis=1)
    shape = (*scores.shape[:-1], k)
    return values.reshape(shape), indices.reshape(shape)


@explained
def topk_grad(grad: ArrayLike, indices: ArrayLike, n_expert: int) -> Array:
    """The gradient of `topk`'s scores, given that of its values."""
    grad, indices = floats("grad", grad), ints("indices", indices)
    checks.topk_grad(grad, indices, n_expert)
    checks.valid_ids("indices", indices, n_expert)
    # An index of -1 lands in a spare last column.
    total = np.zeros((*grad.shape[:-1], int(n_expert) + 1), accumulator(grad))
    tokens = np.indices(grad.shape[:-1], sparse=True)
    for choice in range(grad.shape[-1]):
        total[(*tokens, indices[..., choice])] += grad[..., choice]
    return total[..., :n_expert].astype(grad.dtype)


@explained
def random_routing(
    topk_idx: ArrayLike, topk_value: ArrayLike, prob: ArrayLike, topk: int = 2
) -> Array:
    """GShard's rule: drop a token's second choice where twice its score is below `prob`."""
    topk_idx = ints("topk_idx", topk_idx, empty=(0, 2))
    topk_value, prob = floats("topk_value", topk_value, empty=(0, 2)), floats("prob", prob)
    checks.random_routing(topk_idx, topk_value, prob, topk)
    checks.valid_ids("topk_idx", topk_idx, None)
    checks.valid_scores("topk_value", topk_value)
    checks.valid_scores("prob", prob)
    routed = topk_idx.copy()
    with np.errstate(over="ignore"):  # an infinity compares as the true product would
        routed[2 * topk_value[:, 1].astype(np.float64) < prob.astype(np.float64), 1] = DROPPED
    return routed


def _largest(scores: Array, k: int) -> Array:
    """The indices of each row's top k, found by striking out its maximum k times."""
    if 16 * k >= scores.shape[1]:  # so many passes would cost more than one sort
        return _descending(scores, k)
    left, row_start = scores.flatten(), np.arange(0, scores.size, scores.shape[1])
    indices = np.empty((k, len(scores)), np.int64)
    for index in indices:
        left.reshape(scores.shape).argmax(axis=1, out=index)  # it takes the first of equals
        best = left[row_start + index]
        left[row_start + index] = -np.inf
    # A score of -inf looks like one already struck out, so rows that reach one are sorted.
    if (reached := best == -np.inf).any():
        indices.T[reached] = _descending(scores[reached], k)
    return indices.T


def _descending(scores: Array, k: int) -> Array:
    """The first k of each row's stable argsort, from the largest down."""
    if scores.dtype == np.float64:
        return (-scores).argsort(axis=1, kind="stable")[:, :k]
    # NumPy sorts values with SIMD, so pack each score and its index into one integer.
    bits = (0 - scores).view(np.int32)  # unlike negation, this leaves no -0.0
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64)  # ordered as the floats are
    keys <<= 32
    keys |= np.arange(scores.shape[1])
    keys.sort(axis=1)
    return keys[:, :k] & 0xFFFFFFFF
