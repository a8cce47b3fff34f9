"""Ops that look along whole axes: sums, extremes, softmax and top-k."""

from __future__ import annotations

import math
from functools import partial
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from simmesh.comm.device import Array
from simmesh.comm.reductions import is_float, is_narrow
from simmesh.layout import Shape
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.indexing import take_along_axis
from simmesh.tensor.ops.shaping import first_dtype
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.signature import Signature, letters
from simmesh.tensor.tensor import Axis, Tensor, as_tensor, derive


def _reducing(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Signature:
    kept = letters(len(shape), dict.fromkeys(axes, "_" if keepdims else ""))
    return Signature(f"{letters(len(shape))}->{kept}")


def _along(shape: Shape, axis: int) -> Signature:
    return Signature("{0}->{0}".format(letters(len(shape))), whole=ascii_letters[axis])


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
MAX = Op("max", partial(_extreme, "max"), (), _reducing, reduce_type="max", dtype=first_dtype)
MIN = Op("min", partial(_extreme, "min"), (), _reducing, reduce_type="min", dtype=first_dtype)
SOFTMAX = Op(
    "softmax",
    _softmax,
    (lambda g, out, x, axis: out * (g - (g * out).sum(axis, keepdims=True)),),
    _along,
)
TOP_INDICES = Op(
    "top_indices", _top_indices, (), _picking, dtype=lambda *_, **__: np.dtype(np.int64)
)


def _axes(x: Tensor, axis: Axis) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def sum(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return SUM(x, axes=_axes(x, axis), keepdims=bool(keepdims))


def mean(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """A sum over the global count. The mean of the ranks' means is wrong for uneven shards."""
    if is_narrow(x.dtype):
        return mean(x.astype(np.float32), axis, keepdims).astype(x.dtype)
    x = x if is_float(x.dtype) or x.dtype.kind == "c" else x.astype(np.float64)
    return sum(x, axis, keepdims) / math.prod(x.shape[a] for a in _axes(x, axis))


def extreme(op: Op, x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """The max or min. Elements that tie for it share its gradient equally."""
    axes = _axes(x, axis)
    if not all(x.shape[a] for a in axes):
        raise ValueError(f"{x} has no elements along axis {axis} to take the {op.name} of")
    plain = x.detach()
    peak = op(plain, axes=axes, keepdims=bool(keepdims)).value
    if not x.requires_grad:
        return Tensor(peak)
    peak = redistribute(peak, peak.layout.reduced())
    kept = [1 if a in axes else length for a, length in enumerate(x.shape)]

    def backward(grad: DistArray) -> list[DistArray]:
        hit = (plain == Tensor(peak).reshape(kept)).astype(x.dtype)
        return [(Tensor(grad).reshape(kept) * hit / hit.sum(axes, keepdims=True)).value]

    return derive([peak], [x], backward)[0]


def argmax(x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return argmax(x.reshape(-1), 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = normalize_axis_index(axis, x.ndim)
    if not x.shape[axis]:
        raise ValueError(f"{x} has no elements along axis {axis} to take the argmax of")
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
