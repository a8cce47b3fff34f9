"""Moving rows between token order and expert order."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.checks import DROPPED
from simmesh.moe.routing.arrays import Array, accumulator, floats, host, ints


@explained
def permute(x: ArrayLike, pos: ArrayLike, topk: int) -> Array:
    """Each slot's token, in the order of `pos`: `x[pos // topk]`. A -1 gives a row of zeros."""
    x, pos = host("x", x), ints("pos", pos)
    checks.permute(x, pos, topk)
    checks.valid_pos(pos, len(x) * int(topk))
    live = pos != DROPPED
    if live.all():
        return x.take(pos // int(topk), axis=0)
    rows = np.zeros((len(pos), *x.shape[1:]), x.dtype)
    rows[live] = x[pos[live] // int(topk)]
    return rows


@explained
def permute_grad(grad: ArrayLike, pos: ArrayLike, n_token: int, topk: int) -> Array:
    """The gradient of `permute`'s `x`: each token's rows, summed in slot order."""
    grad, pos = floats("grad", grad), ints("pos", pos)
    checks.permute_grad(grad, pos, n_token, topk)
    return combine(grad, pos, np.ones((n_token, topk), np.float32))


@explained
def combine(rows: ArrayLike, pos: ArrayLike, weights: ArrayLike) -> Array:
    """For each token, the sum of its slots' rows times their weights, in slot order.

    `rows[i]` belongs to slot `pos[i]`, and slots absent from `pos` add nothing. The arithmetic is
    float32 (float64 for float64 rows), and the result has the dtype of `rows`.
    """
    rows, pos, weights = floats("rows", rows), ints("pos", pos), floats("weights", weights)
    checks.combine(rows, pos, weights)
    checks.valid_pos(pos, weights.size)
    row_of_slot = np.full(weights.size + 1, DROPPED)  # a -1 in pos lands in the spare last entry
    row_of_slot[pos] = np.arange(pos.size)
    total = np.zeros((len(weights), rows.shape[1]), accumulator(rows))
    choices = row_of_slot[:-1].reshape(weights.shape).T
    for row, weight in zip(choices, weights.T.astype(total.dtype), strict=True):
        live = np.flatnonzero(row != DROPPED)
        total[live] += weight[live, None] * rows[row[live]]
    return total.astype(rows.dtype, copy=False)


@explained
def combine_grad(
    grad: ArrayLike, rows: ArrayLike, pos: ArrayLike, weights: ArrayLike
) -> tuple[Array, Array]:
    """The gradients of `combine`'s `rows` and `weights`. An absent slot's weight gets zero."""
    grad, rows = floats("grad", grad), floats("rows", rows)
    pos, weights = ints("pos", pos), floats("weights", weights)
    checks.combine_grad(grad, rows, pos, weights)
    checks.valid_pos(pos, weights.size)
    live = np.flatnonzero(pos != DROPPED)
    token, choice = np.divmod(pos[live], weights.shape[1])
    upstream = grad[token].astype(accumulator(rows), copy=False)
    rows_grad = np.zeros(rows.shape, rows.dtype)
    rows_grad[live] = weights[token, choice, None].astype(upstream.dtype) * upstream
    weights_grad = np.zeros(weights.shape, weights.dtype)
    weights_grad[token, choice] = (upstream * rows[live]).sum(axis=1)
    return rows_grad, weights_grad
