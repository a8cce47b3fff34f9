"""Reductions. Each rank reduces its own block, so along a split axis only the results travel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from simmesh.comm.reductions import is_narrow
from simmesh.tensor.methods import Axis
from simmesh.tensor.numpy_api.protocol import implements
from simmesh.tensor.numpy_api.views import broadcast_to
from simmesh.tensor.ops import elementwise, reducing
from simmesh.tensor.ops.elementwise import maximum, minimum, sqrt
from simmesh.tensor.ops.reducing import MAX, MIN, axes_of
from simmesh.tensor.ops.shaping import expand_dims
from simmesh.tensor.ops.ufuncs import BY_UFUNC
from simmesh.tensor.placing import reduced
from simmesh.tensor.tensor import Tensor, as_tensor


def _masked(a: Tensor, where: Any, neutral: Any) -> Tensor:
    """`a`, with a value that changes no result where it is not to count."""
    if where is True:
        return a
    return elementwise.where(broadcast_to(as_tensor(where), a.shape), a, _as(neutral, a.dtype))


def _count(a: Tensor, axis: Axis, keepdims: bool, where: Any) -> Any:
    if where is True:
        return math.prod(a.shape[n] for n in axes_of(a, axis))
    return broadcast_to(as_tensor(where), a.shape).sum(axis, keepdims)


def _as(x: Any, dtype: DTypeLike | None) -> Tensor:
    return as_tensor(x) if dtype is None else as_tensor(x).astype(dtype)


def _inexact(a: Tensor, dtype: DTypeLike | None = None) -> tuple[Tensor, np.dtype]:
    """`a` as statistics are computed from it, and the dtype to round them to."""
    a = _as(a, np.float64 if dtype is None and a.dtype.kind in "biu" else dtype)
    return a.astype(np.float32) if is_narrow(a.dtype) else a, a.dtype


def _root(squares: Tensor) -> Tensor:
    """The square root, with a slope of 0 at 0: a vector of zeros must not give a NaN gradient."""
    squares = reduced(squares)
    if not squares.requires_grad:
        return sqrt(squares)
    return elementwise.where(squares == 0, 0, sqrt(elementwise.where(squares == 0, 1, squares)))


@implements(np.sum)
def sum_(
    a: Tensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    total = _as(reducing.sum(_masked(_as(a, dtype), where, 0), axis, keepdims), dtype)
    return total if initial is None else total + _as(initial, total.dtype)


@implements(np.prod)
def prod(
    a: Tensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    total = _as(reducing.prod(_masked(_as(a, dtype), where, 1), axis, keepdims), dtype)
    return total if initial is None else total * _as(initial, total.dtype)


def _extreme(along: Callable[..., Tensor], of_two: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def form(
        a: Tensor,
        axis: Axis = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        if initial is None:
            if where is not True:
                raise ValueError(f"a {along.__name__} with `where` needs an `initial` value too")
            return along(a, axis, keepdims)
        if not _count(a, axis, keepdims, True):
            nothing = a.sum(axis, keepdims).astype(a.dtype)  # which keeps the result on the tape
            return nothing + _as(initial, a.dtype)
        return of_two(along(_masked(a, where, initial), axis, keepdims), _as(initial, a.dtype))

    return form


max_ = implements(np.max, np.amax)(_extreme(reducing.max, maximum))
min_ = implements(np.min, np.amin)(_extreme(reducing.min, minimum))


@implements(np.ptp)
def ptp(a: Tensor, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
    a = reduced(a)
    return a.max(axis, keepdims) - a.min(axis, keepdims)


@implements(np.any)
def any_(
    a: Tensor, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    return MAX(_masked(a.astype(bool), where, 0), axes=axes_of(a, axis), keepdims=bool(keepdims))


@implements(np.all)
def all_(
    a: Tensor, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: Any = True
) -> Tensor:
    return MIN(_masked(a.astype(bool), where, 1), axes=axes_of(a, axis), keepdims=bool(keepdims))


@implements(np.count_nonzero)
def count_nonzero(a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return a.astype(bool).sum(axis, keepdims)


@implements(np.mean)
def _mean(
    a: Tensor,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    a, dtype = _inexact(a, dtype)
    total = sum_(a, axis, a.dtype, keepdims=keepdims, where=where)
    count = _as(_count(a, axis, keepdims, where), np.result_type(total.dtype, 1.0))
    return (total / count).astype(dtype)


@implements(np.average)
def average(a: Tensor, axis: Axis = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    weights = as_tensor(weights)
    if weights.shape != a.shape:
        axes = axes_of(a, axis)
        if axis is None or weights.shape != tuple(a.shape[n] for n in axes):
            raise ValueError(f"the weights {weights} fit neither {a} nor its axis {axis}")
        others = [n for n in range(a.ndim) if n not in axes]
        weights = expand_dims(weights.transpose(np.argsort(axes).tolist()), others)
    dtype = np.promote_types(np.float64 if a.dtype.kind in "biu" else a.dtype, weights.dtype)
    shares = reduced(weights.astype(dtype))
    return (a.astype(dtype) * shares).sum(axis, keepdims) / shares.sum(axis, keepdims)


def _spread(finish: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def form(
        a: Tensor,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Tensor:
        """Two passes: the mean of the squares less the square of the mean would cancel."""
        if ddof and correction is not None:
            raise ValueError("ddof and correction mean the same: give one of them")
        a, dtype = _inexact(reduced(a), dtype)
        centre = _mean(a, axis, keepdims=True, where=where) if mean is None else mean
        distances = _masked(a - reduced(as_tensor(centre)), where, 0)
        total = reduced(_squares(distances).sum(axis, keepdims))
        freedom = maximum(_count(a, axis, keepdims, where) - (correction or ddof), 0)
        result = finish(total / freedom.astype(total.dtype))
        return result if dtype.kind == "c" else result.astype(dtype)

    return form


def _squares(x: Tensor) -> Tensor:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2


var = implements(np.var)(_spread(lambda variance: variance))
std = implements(np.std)(_spread(_root))


def _skipping_nan(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def skipping(
        a: Tensor, axis: Axis = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        a = reduced(a)
        return form(a, axis, dtype, keepdims=keepdims, where=a == a)

    return skipping


implements(np.nansum)(_skipping_nan(sum_))
implements(np.nanprod)(_skipping_nan(prod))
implements(np.nanmean)(_skipping_nan(_mean))


def _extreme_of_numbers(form: Callable[..., Tensor], loser: float) -> Callable[..., Tensor]:
    def skipping(a: Tensor, axis: Axis = None, out: None = None, keepdims: bool = False) -> Tensor:
        if a.dtype.kind in "biu":
            return form(a, axis, keepdims=keepdims)
        a = reduced(a)
        found = form(_masked(a, a == a, loser), axis, keepdims=keepdims)
        return elementwise.where(any_(a == a, axis, keepdims=keepdims), found, np.nan)

    return skipping


implements(np.nanmax)(_extreme_of_numbers(max_, -np.inf))
implements(np.nanmin)(_extreme_of_numbers(min_, np.inf))


@implements(np.linalg.vector_norm)
def vector_norm(x: Tensor, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    if isinstance(ord, str):
        raise ValueError(f"a vector has no norm of the order {ord!r}")
    x, dtype = _inexact(x)
    if ord == 2:
        result = _root(_squares(reduced(x)).sum(axis, keepdims))
    elif ord == np.inf:
        result = max_(abs(x), axis, keepdims=keepdims, initial=0)
    elif ord == -np.inf:
        result = abs(x).min(axis, keepdims)
    elif ord == 0:
        result = BY_UFUNC[np.sign](abs(x)).sum(axis, keepdims)
    elif ord == 1:
        result = abs(x).sum(axis, keepdims)
    else:
        result = (abs(x) ** float(ord)).sum(axis, keepdims) ** (1 / float(ord))
    return result if dtype.kind == "c" else result.astype(dtype)


@implements(np.linalg.norm)
def norm(x: Tensor, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) == 2 and ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        return NotImplemented  # the others need singular values
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    found = vector_norm(sums, axis=compared, keepdims=True, ord=math.copysign(np.inf, ord))
    return found if keepdims else found.squeeze(axes)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Tensor, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)
