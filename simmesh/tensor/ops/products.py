"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

from simmesh.comm.device import Array
from simmesh.tensor.dispatch import Op
from simmesh.tensor.tensor import Tensor, as_tensor


def as_rows(x: Array) -> Array:
    """A block as a matrix, with one row for each token."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _project(x: Array, w: Array) -> Array:
    # One large product is faster than one for each leading index.
    return x @ w if x.ndim == 2 else (as_rows(x) @ w).reshape(*x.shape[:-1], w.shape[1])


MATMUL = Op(
    "matmul",
    _project,
    (lambda g, out, x, w: _project(g, w.T), lambda g, out, x, w: as_rows(x).T @ as_rows(g)),
    "...k,kn->...n",
    linear=[(0,), (1,)],
)
BATCHED_MATMUL = Op(
    "batched_matmul",
    lambda x, y: x @ y,
    (lambda g, out, x, y: g @ y.swapaxes(-1, -2), lambda g, out, x, y: x.swapaxes(-1, -2) @ g),
    "...mk,...kn->...mn",
    linear=[(0,), (1,)],
)


def matmul(x: Any, y: Any) -> Tensor:
    """`x @ y`, for vectors, matrices and stacks of them."""
    left, right = as_tensor(x), as_tensor(y)
    if right.ndim == 1:
        return MATMUL(left, right[:, None]).squeeze(-1)
    if right.ndim <= 2:
        return MATMUL(left, right)
    if left.ndim == 1:
        return BATCHED_MATMUL(left[None], right).squeeze(-2)
    return BATCHED_MATMUL(left, right)
