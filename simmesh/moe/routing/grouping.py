"""Counting slots by expert, ranking them, and applying capacities."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.checks import DROPPED
from simmesh.moe.routing.arrays import CHUNK, Array, floats, ints


@explained
def number_count(numbers: ArrayLike, upper_range: int) -> Array:
    """How many slots chose each expert. Ids outside [0, upper_range) are skipped."""
    numbers = ints("numbers", numbers)
    checks.number_count(numbers, upper_range)
    return _histogram(numbers, upper_range).astype(numbers.dtype, copy=False)


@explained
def assign_pos(x: ArrayLike, cum_count: ArrayLike) -> Array:
    """The slots grouped by expert, ascending within each, without the dropped ones."""
    x, cum_count = ints("x", x), ints("cum_count", cum_count)
    checks.assign_pos(x, cum_count)
    checks.valid_ids("x", x, cum_count.size)
    pos, counts = _stable_order(x, cum_count.size)
    checks.valid_cum_count(cum_count, counts)
    return pos.astype(cum_count.dtype, copy=False)


@explained
def group_by_expert(x: ArrayLike, n_expert: int) -> tuple[Array, Array]:
    """`number_count` and `assign_pos` in one go: the counts and the positions, in `x`'s dtype."""
    x = ints("x", x)
    checks.group_by_expert(x, n_expert)
    checks.valid_ids("x", x, n_expert)
    pos, counts = _stable_order(x, int(n_expert))
    return counts.astype(x.dtype, copy=False), pos.astype(x.dtype, copy=False)


@explained
def group_padded(x: ArrayLike, n_expert: int, block_size: int) -> tuple[Array, Array, Array, Array]:
    """`group_by_expert` in whole blocks of rows: `counts`, `pos`, `ends` and `block_experts`.

    >>> counts, pos, ends, block_experts = sm.moe.routing.group_padded([2, 0, 2, 2], 3, 2)
    >>> print(counts, pos, ends, block_experts)
    [1 0 3] [ 1 -1  0  2  3 -1] [2 2 6] [0 2 2]
    """
    x = ints("x", x)
    n_block = checks.group_padded(x, n_expert, block_size)
    counts, slots = group_by_expert(x, n_expert)
    blocks = -(-counts // int(block_size))
    padding = blocks * int(block_size) - counts
    pos = np.full(n_block * int(block_size), DROPPED, x.dtype)
    pos[np.arange(slots.size) + (padding.cumsum() - padding).repeat(counts)] = slots
    block_experts = np.full(n_block, DROPPED, x.dtype)
    block_experts[: blocks.sum()] = np.arange(n_expert).repeat(blocks)
    return counts, pos, (counts + padding).cumsum(dtype=x.dtype), block_experts


@explained
def limit_by_capacity(expert_count: ArrayLike, capacity: ArrayLike, n_worker: int) -> Array:
    """How many slots each worker may send to each expert. Lower workers are served first."""
    expert_count, capacity = ints("expert_count", expert_count), ints("capacity", capacity)
    checks.limit_by_capacity(expert_count, capacity, n_worker)
    checks.valid_counts("expert_count", expert_count)
    checks.valid_counts("capacity", capacity)
    asked = expert_count.reshape(n_worker, capacity.size).astype(np.uint64)
    # A sum passes every capacity before it can wrap round, and the running maximum holds it there.
    asked_before = np.maximum.accumulate(asked.cumsum(axis=0) - asked, axis=0)
    limit = capacity.astype(np.uint64)
    granted: Array = np.minimum(asked, limit - np.minimum(limit, asked_before))
    return granted.astype(expert_count.dtype, copy=False).reshape(expert_count.shape)


@explained
def prune_gate_by_capacity(
    gate_idx: ArrayLike, expert_count: ArrayLike, n_expert: int, n_worker: int
) -> Array:
    """`gate_idx` with all but the first `expert_count[e]` slots of each expert `e` dropped."""
    gate_idx, expert_count = ints("gate_idx", gate_idx), ints("expert_count", expert_count)
    checks.prune_gate_by_capacity(gate_idx, expert_count, n_expert, n_worker)
    checks.valid_ids("gate_idx", gate_idx, expert_count.size)
    checks.valid_counts("expert_count", expert_count)
    pos, counts = _stable_order(gate_idx, expert_count.size)
    cutoff = counts.cumsum() - counts + np.minimum(counts, expert_count.ravel())
    pruned = gate_idx.flatten()
    pruned[pos[np.arange(pos.size) >= cutoff.repeat(counts)]] = DROPPED
    return pruned.reshape(gate_idx.shape)


@explained
def prune_gate_by_score(gate_idx: ArrayLike, scores: ArrayLike, capacity: ArrayLike) -> Array:
    """`gate_idx` with all but the `capacity[e]` highest-scoring slots of each expert dropped.

    >>> sm.moe.routing.prune_gate_by_score([0, 0, 1, 0], [0.2, 0.7, 0.1, 0.2], capacity=[2, 1])
    array([ 0,  0,  1, -1])
    """
    gate_idx, scores = ints("gate_idx", gate_idx), floats("scores", scores)
    capacity = ints("capacity", capacity)
    checks.prune_gate_by_score(gate_idx, scores, capacity)
    checks.valid_bids(gate_idx, scores, capacity)
    pruned = gate_idx.flatten()
    live = np.flatnonzero(pruned != DROPPED)
    best_first = live[(-scores.ravel()[live].astype(np.float64)).argsort(kind="stable")]
    pruned[best_first] = prune_gate_by_capacity(pruned[best_first], capacity, capacity.size, 1)
    return pruned.reshape(gate_idx.shape)


def _histogram(ids: Array, n_expert: int) -> Array:
    # Read as unsigned, a negative id is huge, so one comparison finds all ids out of range.
    unsigned = ids.ravel().view(f"u{ids.itemsize}")
    counts = np.zeros(int(n_expert) + 1, np.int64)
    step = max(CHUNK, counts.size)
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
