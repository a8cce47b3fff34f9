"""Ops that look along whole axes: sums, extremes, softmax and top-k."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from simmesh.comm.device import Array
from simmesh.comm.reductions import is_float, is_narrow
from simmesh.layout import Shape
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.methods import Axis
from simmesh.tensor.ops.elementwise import where
from simmesh.tensor.ops.indexing import take_along_axis
from simmesh.tensor.ops.shaping import expand_dims, first_dtype
from simmesh.tensor.placing import reduced
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.signature import Signature, along, letters
from simmesh.tensor.tensor import Tensor, as_tensor, derive


def _reducing(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Signature:
    kept = letters(len(shape), dict.fromkeys(axes, "_" if keepdims else ""))
    return Signature(f"{letters(len(shape))}->{kept}")


def _picking(shape: Shape, axis: int, k: int) -> Signature:
    term = letters(len(shape), {axis: "_"})
    return Signature(f"{term}->{term}", shape=(*shape[:axis], k, *shape[axis + 1 :]))


def _sum_gradient(g: Array, out: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return np.broadcast_to(g.reshape(kept), x.shape)


def _extreme(name: str, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if all(x.shape[axis] for axis in axes):
        return getattr(x, name)(axes, keepdims=keepdims)
    # An empty shard must lose to every other.
    lowest, highest = (0, 1) if x.dtype == bool else (-np.inf, np.inf)
    if x.dtype.kind in "iu":
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return np.full_like(
        x.sum(axes, keepdims=keepdims), lowest if name == "max" else highest, x.dtype
    )


def _softmax(x: Array, axis: int) -> Array:
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    weights = np.exp(x - _extreme("max", x, (axis,), True))
    return weights / weights.sum(axis, keepdims=True)


def _top_indices(x: Array, axis: int, k: int) -> Array:
    if k == 1:
        return x.argmax(axis, keepdims=True)
    # Sorting the reversed axis upwards puts the lower of two tied indices last.
    order = np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    return x.shape[axis] - 1 - order[(slice(None),) * axis + (slice(k),)]


SUM = Op(
    "sum",
    lambda x, axes, keepdims: x.sum(axes, keepdims=keepdims),
    (_sum_gradient,),
    _reducing,
    linear=[(0,)],
)
PROD = Op(
    "prod",
    lambda x, axes, keepdims: x.prod(axes, keepdims=keepdims),
    (),
    _reducing,
    reduce_type="prod",
)
MAX = Op("max", partial(_extreme, "max"), (), _reducing, reduce_type="max", dtype=first_dtype)
MIN = Op("min", partial(_extreme, "min"), (), _reducing, reduce_type="min", dtype=first_dtype)
SOFTMAX = Op(
    "softmax",
    _softmax,
    (lambda g, out, x, axis: out * (g - (g * out).sum(axis, keepdims=True)),),
    along,
)
TOP_INDICES = Op(
    "top_indices", _top_indices, (), _picking, dtype=lambda *_, **__: np.dtype(np.int64)
)


def axes_of(x: Tensor, axis: Axis) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):  # NumPy lets a number have that axis
        return tuple(range(x.ndim))
    return normalize_axis_tuple(axis, x.ndim)


def sum(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return SUM(x, axes=axes_of(x, axis), keepdims=bool(keepdims))


def mean(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """A sum over the global count. The mean of the ranks' means is wrong for uneven shards."""
    if is_narrow(x.dtype):
        return mean(x.astype(np.float32), axis, keepdims).astype(x.dtype)
    x = x if is_float(x.dtype) or x.dtype.kind == "c" else x.astype(np.float64)
    return sum(x, axis, keepdims) / math.prod(x.shape[a] for a in axes_of(x, axis))


def prod(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    axes, plain = axes_of(x, axis), reduced(x.detach())

    def product_of_the_others(_: Tensor) -> Tensor:
        is_zero = plain == 0
        nonzero = where(is_zero, 1, plain)
        another_is_zero = is_zero.sum(axes, True) > is_zero
        return where(another_is_zero, 0, PROD(nonzero, axes=axes, keepdims=True) / nonzero)

    return _with_slopes(PROD, x, plain, axes, keepdims, product_of_the_others)


def max(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return _peak(MAX, x, axis, keepdims)


def min(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return _peak(MIN, x, axis, keepdims)


def _peak(op: Op, x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """The max or min. Elements that tie for it share its gradient equally."""
    axes, plain = axes_of(x, axis), x.detach()
    if not all(x.shape[a] for a in axes):
        raise ValueError(f"{x} has no elements along axis {axis} to take the {op.name} of")

    def shares(peak: Tensor) -> Tensor:
        hit = (plain == peak).astype(x.dtype)
        return hit / hit.sum(axes, keepdims=True)

    return _with_slopes(op, x, plain, axes, keepdims, shares)


def _with_slopes(
    op: Op,
    x: Tensor,
    plain: Tensor,
    axes: tuple[int, ...],
    keepdims: bool,
    slopes: Callable[[Tensor], Tensor],
) -> Tensor:
    """A reduction whose gradient needs the other ranks' elements, and so is composed of ops.

    `plain` is `x`, detached. `slopes(result)` is the result's derivative by each element.
    """
    found = op(plain, axes=axes, keepdims=bool(keepdims)).value
    if not x.requires_grad:
        return Tensor(found)
    found = redistribute(found, found.layout.reduced())

    def backward(grad: DistArray) -> list[DistArray]:
        g, result = (expand_dims(Tensor(v), () if keepdims else axes) for v in (grad, found))
        return [(g * slopes(result)).value]

    return derive([found], [x], backward)[0]


def argmax(x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None or not x.ndim:
        return argmax(x.reshape(-1), axis or 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = normalize_axis_index(axis, x.ndim)
    if not x.shape[axis]:
        raise ValueError(f"{x} has no elements along axis {axis} to pick an index from")
    found = TOP_INDICES(x, axis=axis, k=1)
    return found if keepdims else found.squeeze(axis)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to add up to 1 along `axis`, which is gathered first if it is split."""
    tensor = as_tensor(x)
    return SOFTMAX(tensor, axis=normalize_axis_index(axis, tensor.ndim))


def topk(x: Any, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest of `x` along `axis`, descending, and their indices. Ties go to the lower."""
    tensor = as_tensor(x)
    axis = normalize_axis_index(axis, tensor.ndim)
    if not 0 <= k <= tensor.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} of {tensor} has {tensor.shape[axis]} entries")
    indices = TOP_INDICES(tensor, axis=axis, k=int(k))
    return take_along_axis(tensor, indices, axis), indices
