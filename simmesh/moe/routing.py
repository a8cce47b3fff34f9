"""The routing ops of a Mixture of Experts, on plain NumPy arrays.

Each token picks `topk` experts. Choice `j` of token `t` is *slot* `t * topk + j`, and an id of -1
marks a dropped slot. Wherever slots compete, it is first come, first served. No op changes its
input. `kernels_cupy` has the same functions for CuPy arrays.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kernels_cupy import checks
from kernels_cupy.checks import DROPPED

__all__ = [
    "assign_pos",
    "combine",
    "combine_grad",
    "group_by_expert",
    "limit_by_capacity",
    "number_count",
    "permute",
    "permute_grad",
    "prune_gate_by_capacity",
    "random_routing",
    "topk",
    "topk_grad",
]

Array = NDArray[Any]

_CHUNK = 1 << 18  # elements that stay in the CPU's cache over several passes


def number_count(numbers: ArrayLike, upper_range: int) -> Array:
    """How many slots chose each expert. Ids outside [0, upper_range) are skipped."""
    numbers = _ints("numbers", numbers)
    checks.number_count(numbers, upper_range)
    return _histogram(numbers, upper_range).astype(numbers.dtype, copy=False)


def assign_pos(x: ArrayLike, cum_count: ArrayLike) -> Array:
    """The slots grouped by expert, ascending within each, without the dropped ones.

    `cum_count` is `number_count(x, n_expert).cumsum()`, and gives the result its dtype.
    """
    x, cum_count = _ints("x", x), _ints("cum_count", cum_count)
    checks.assign_pos(x, cum_count)
    checks.valid_ids("x", x, cum_count.size)
    pos, counts = _stable_order(x, cum_count.size)
    checks.valid_cum_count(cum_count, counts)
    return pos.astype(cum_count.dtype, copy=False)


def group_by_expert(x: ArrayLike, n_expert: int) -> tuple[Array, Array]:
    """`number_count` and `assign_pos` in one go: the counts and the positions, in `x`'s dtype."""
    x = _ints("x", x)
    checks.group_by_expert(x, n_expert)
    checks.valid_ids("x", x, n_expert)
    pos, counts = _stable_order(x, int(n_expert))
    return counts.astype(x.dtype, copy=False), pos.astype(x.dtype, copy=False)


def limit_by_capacity(expert_count: ArrayLike, capacity: ArrayLike, n_worker: int) -> Array:
    """How many slots each worker may send to each expert. Lower workers are served first.

    Worker `w` asks for `expert_count[w * n_expert + e]` of expert `e`'s `capacity[e]`.
    """
    expert_count, capacity = _ints("expert_count", expert_count), _ints("capacity", capacity)
    checks.limit_by_capacity(expert_count, capacity, n_worker)
    checks.valid_counts("expert_count", expert_count)
    checks.valid_counts("capacity", capacity)
    asked = expert_count.reshape(n_worker, capacity.size).astype(np.uint64)
    # A sum passes every capacity before it can wrap round, and the running maximum holds it there.
    asked_before = np.maximum.accumulate(asked.cumsum(axis=0) - asked, axis=0)
    limit = capacity.astype(np.uint64)
    granted: Array = np.minimum(asked, limit - np.minimum(limit, asked_before))
    return granted.astype(expert_count.dtype, copy=False).reshape(expert_count.shape)


def prune_gate_by_capacity(
    gate_idx: ArrayLike, expert_count: ArrayLike, n_expert: int, n_worker: int
) -> Array:
    """`gate_idx` with all but the first `expert_count[e]` slots of each expert `e` dropped."""
    gate_idx, expert_count = _ints("gate_idx", gate_idx), _ints("expert_count", expert_count)
    checks.prune_gate_by_capacity(gate_idx, expert_count, n_expert, n_worker)
    checks.valid_ids("gate_idx", gate_idx, expert_count.size)
    checks.valid_counts("expert_count", expert_count)
    pos, counts = _stable_order(gate_idx, expert_count.size)
    cutoff = counts.cumsum() - counts + np.minimum(counts, expert_count.ravel())
    pruned = gate_idx.flatten()
    pruned[pos[np.arange(pos.size) >= cutoff.repeat(counts)]] = DROPPED
    return pruned.reshape(gate_idx.shape)


def random_routing(
    topk_idx: ArrayLike, topk_value: ArrayLike, prob: ArrayLike, topk: int = 2
) -> Array:
    """GShard's rule: drop a token's second choice where twice its score is below `prob`."""
    topk_idx = _ints("topk_idx", topk_idx, empty=(0, 2))
    topk_value, prob = _floats("topk_value", topk_value, empty=(0, 2)), _floats("prob", prob)
    checks.random_routing(topk_idx, topk_value, prob, topk)
    checks.valid_ids("topk_idx", topk_idx, None)
    checks.valid_scores("topk_value", topk_value)
    checks.valid_scores("prob", prob)
    routed = topk_idx.copy()
    with np.errstate(over="ignore"):  # an infinity compares as the true product would
        routed[2 * topk_value[:, 1].astype(np.float64) < prob.astype(np.float64), 1] = DROPPED
    return routed


def topk(scores: ArrayLike, k: int) -> tuple[Array, Array]:
    """The `k` largest scores on the last axis, descending, and their int64 indices.

    Ties go to the lower index. -inf is a score like any other; NaN is an error.
    """
    scores = _floats("scores", scores)
    checks.topk(scores, k)
    table = scores.reshape(-1, scores.shape[-1])
    values = np.empty((len(table), k), scores.dtype)
    indices = np.empty((len(table), k), np.int64)
    step = max(1, _CHUNK // table.shape[1])
    for start in range(0, len(table), step):
        part = slice(start, start + step)
        chunk = np.ascontiguousarray(table[part], _accumulator(scores))
        if np.isnan(chunk.max()):
            checks.valid_scores("scores", scores)
        indices[part] = _largest(chunk, int(k))
        values[part] = np.take_along_axis(table[part], indices[part], axis=1)
    shape = (*scores.shape[:-1], k)
    return values.reshape(shape), indices.reshape(shape)


def topk_grad(grad: ArrayLike, indices: ArrayLike, n_expert: int) -> Array:
    """The gradient of `topk`'s scores, given that of its values."""
    grad, indices = _floats("grad", grad), _ints("indices", indices)
    checks.topk_grad(grad, indices, n_expert)
    checks.valid_ids("indices", indices, n_expert)
    # An index of -1 lands in a spare last column.
    total = np.zeros((*grad.shape[:-1], int(n_expert) + 1), _accumulator(grad))
    tokens = np.indices(grad.shape[:-1], sparse=True)
    for choice in range(grad.shape[-1]):
        total[(*tokens, indices[..., choice])] += grad[..., choice]
    return total[..., :n_expert].astype(grad.dtype)


def permute(x: ArrayLike, pos: ArrayLike, topk: int) -> Array:
    """Each slot's token, in the order of `pos`: `x[pos // topk]`. A -1 gives a row of zeros."""
    x, pos = _host("x", x), _ints("pos", pos)
    checks.permute(x, pos, topk)
    checks.valid_pos(pos, len(x) * int(topk))
    live = pos != DROPPED
    if live.all():
        return x.take(pos // int(topk), axis=0)
    rows = np.zeros((len(pos), *x.shape[1:]), x.dtype)
    rows[live] = x[pos[live] // int(topk)]
    return rows


def permute_grad(grad: ArrayLike, pos: ArrayLike, n_token: int, topk: int) -> Array:
    """The gradient of `permute`'s `x`: each token's rows, summed in slot order."""
    grad, pos = _floats("grad", grad), _ints("pos", pos)
    checks.permute_grad(grad, pos, n_token, topk)
    return combine(grad, pos, np.ones((n_token, topk), np.float32))


def combine(rows: ArrayLike, pos: ArrayLike, weights: ArrayLike) -> Array:
    """For each token, the sum of its slots' rows times their weights, in slot order.

    `rows[i]` belongs to slot `pos[i]`, and slots absent from `pos` add nothing. The arithmetic is
    float32 (float64 for float64 rows), and the result has the dtype of `rows`.
    """
    rows, pos, weights = _floats("rows", rows), _ints("pos", pos), _floats("weights", weights)
    checks.combine(rows, pos, weights)
    checks.valid_pos(pos, weights.size)
    row_of_slot = np.full(weights.size + 1, DROPPED)  # a -1 in pos lands in the spare last entry
    row_of_slot[pos] = np.arange(pos.size)
    total = np.zeros((len(weights), rows.shape[1]), _accumulator(rows))
    choices = row_of_slot[:-1].reshape(weights.shape).T
    for row, weight in zip(choices, weights.T.astype(total.dtype), strict=True):
        live = np.flatnonzero(row != DROPPED)
        total[live] += weight[live, None] * rows[row[live]]
    return total.astype(rows.dtype, copy=False)


def combine_grad(
    grad: ArrayLike, rows: ArrayLike, pos: ArrayLike, weights: ArrayLike
) -> tuple[Array, Array]:
    """The gradients of `combine`'s `rows` and `weights`. An absent slot's weight gets zero."""
    grad, rows = _floats("grad", grad), _floats("rows", rows)
    pos, weights = _ints("pos", pos), _floats("weights", weights)
    checks.combine_grad(grad, rows, pos, weights)
    checks.valid_pos(pos, weights.size)
    live = np.flatnonzero(pos != DROPPED)
    token, choice = np.divmod(pos[live], weights.shape[1])
    upstream = grad[token].astype(_accumulator(rows), copy=False)
    rows_grad = np.zeros(rows.shape, rows.dtype)
    rows_grad[live] = weights[token, choice, None].astype(upstream.dtype) * upstream
    weights_grad = np.zeros(weights.shape, weights.dtype)
    weights_grad[token, choice] = (upstream * rows[live]).sum(axis=1)
    return rows_grad, weights_grad


def _histogram(ids: Array, n_expert: int) -> Array:
    # Read as unsigned, a negative id is huge, so one comparison finds all ids out of range.
    unsigned = ids.ravel().view(f"u{ids.itemsize}")
    counts = np.zeros(int(n_expert) + 1, np.int64)
    step = max(_CHUNK, counts.size)
    for start in range(0, ids.size, step):
        bins = np.minimum(unsigned[start : start + step], int(n_expert))
        counts += np.bincount(bins.view(ids.dtype), minlength=counts.size)
    return counts[:-1]


def _stable_order(ids: Array, n_expert: int) -> tuple[Array, Array]:
    """The live slots in stable order of expert, and how many each expert has."""
    counts = _histogram(ids, n_expert)
    n_live = int(counts.sum())
    # NumPy radix-sorts keys of one or two bytes. -1 wraps round to the largest key, and sorts last.
    n_key = n_expert + (n_live < ids.size)
    keys = ids.ravel().astype(np.min_scalar_type(max(n_key - 1, 0)))
    return keys.argsort(kind="stable")[:n_live], counts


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


def _accumulator(array: Array) -> DTypeLike:
    return np.float64 if array.dtype == np.float64 else np.float32


def _host(name: str, value: ArrayLike) -> Array:
    if hasattr(value, "__cuda_array_interface__"):
        raise ValueError(f"{name} is on a GPU; use kernels_cupy, or copy it to the host first")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def _ints(name: str, value: ArrayLike, empty: tuple[int, ...] = (0,)) -> Array:
    """As an array. An empty list has no dtype or width of its own, so it gets the expected ones."""
    array = _host(name, value)
    if array.size or hasattr(value, "dtype"):
        return array
    return np.empty(empty if array.ndim == 1 else array.shape, np.int64)


def _floats(name: str, value: ArrayLike, empty: tuple[int, ...] = (0,)) -> Array:
    """As an array. A list of whole numbers counts as floats."""
    array = _ints(name, value, empty)
    is_list = not hasattr(value, "dtype")
    return array.astype(np.float64) if is_list and array.dtype.kind == "i" else array
