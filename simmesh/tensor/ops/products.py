"""Matrix products."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from simmesh.comm.device import Array
from simmesh.tensor.dispatch import Op
from simmesh.tensor.ops.shaping import first_dtype
from simmesh.tensor.signature import Signature
from simmesh.tensor.tensor import Tensor, as_tensor


def as_rows(x: Array) -> Array:
    """A block as a matrix, with one row for each token."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _project(x: Array, w: Array) -> Array:
    # One large product is faster than one for each leading index.
    return x @ w if x.ndim == 2 else (as_rows(x) @ w).reshape(*x.shape[:-1], w.shape[1])


def _einsum(*xs: Array, subscripts: str) -> Array:
    # Finding an order for BLAS takes longer than a small product does.
    is_large = xs[0].dtype.kind in "fc" and math.prod(x.size for x in xs) > 100_000
    return np.einsum(subscripts, *xs, optimize=is_large and len(xs) > 1)


def _einsum_gradient(n: int, g: Array, out: Array, *xs: Array, subscripts: str) -> Array:
    """Swap operand n with the result. An axis that only it has was summed, so it is broadcast."""
    left, result = subscripts.split("->")
    terms = left.split(",")
    own, terms[n] = terms[n], result
    shared = "".join(letter for letter in own if letter in "".join(terms))
    grad = _einsum(*xs[:n], g, *xs[n + 1 :], subscripts=f"{','.join(terms)}->{shared}")
    key = tuple(slice(None) if letter in shared else None for letter in own)
    return np.broadcast_to(grad[key], xs[n].shape)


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
# The subscripts are the signature: they spell out every axis, and no term has a letter twice.
EINSUM = Op(
    "einsum",
    _einsum,
    lambda n: partial(_einsum_gradient, n),
    lambda *shapes, subscripts: Signature(subscripts),
    linear=lambda count: [(n,) for n in range(count)],
    dtype=first_dtype,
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
