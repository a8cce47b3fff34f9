"""Ufuncs, and the functions that work element by element. Only a Partial makes them communicate."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.layout import Layout
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.numpy_api import protocol
from simmesh.tensor.numpy_api.gathering import (
    Function,
    WritableTensor,
    by_gathering,
    require_no_gradient_lost,
)
from simmesh.tensor.numpy_api.protocol import implements
from simmesh.tensor.ops import elementwise, indexing, shaping
from simmesh.tensor.ops.products import matmul
from simmesh.tensor.ops.ufuncs import BY_UFUNC, CLIP_ABOVE, CLIP_BELOW, ELEMENTWISE, ROUND
from simmesh.tensor.placing import reduced
from simmesh.tensor.tensor import Tensor, as_dtype, as_operands, as_tensor

# `array + tensor` comes this way too, so the plain call of a ufunc goes straight to its op.
_DIRECT: dict[np.ufunc, Function] = {
    **{f: partial(elementwise.binary, op) if f.nin == 2 else op for f, op in BY_UFUNC.items()},
    np.matmul: matmul,
    np.divmod: lambda x, y: Tensor.__divmod__(*as_operands(x, y)),
    np.ldexp: lambda x, exponent: BY_UFUNC[np.ldexp](as_tensor(x), as_tensor(exponent)),
}
# The function that a ufunc's method amounts to.
_FOLDS: dict[tuple[np.ufunc, str], Function] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logical_or, "reduce"): np.any,
    (np.logical_and, "reduce"): np.all,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`ufunc.method(*inputs, **kwargs)`, where some argument is a tensor."""
    if method == "__call__" and not kwargs and ufunc in _DIRECT:
        return _DIRECT[ufunc](*inputs)
    if (ufunc, method) in _FOLDS and "out" not in kwargs:
        options = {key: value for key, value in kwargs.items() if (key, value) != ("dtype", None)}
        axis = 0 if np.ndim(inputs[0]) else None
        return protocol.call(_FOLDS[ufunc, method], inputs, {"axis": axis, **options})
    if method == "outer" and "out" not in kwargs:
        x, y = map(as_tensor, inputs)
        return ufunc(shaping.expand_dims(x, tuple(range(-y.ndim, 0))), y, **kwargs)
    if method != "__call__":
        return by_gathering(getattr(ufunc, method), inputs, kwargs)
    if ufunc in protocol.FORMS:
        return protocol.call(ufunc, inputs, kwargs)
    if _is_plain(ufunc) and kwargs.keys() <= {"dtype", "casting"}:
        return _apply(ufunc, inputs, **kwargs)
    return by_gathering(ufunc, inputs, kwargs)


def _is_plain(ufunc: np.ufunc) -> bool:
    """Those that count in last bits are not, since an op computes float16 in float32."""
    counts_bits = ufunc in (np.nextafter, np.spacing)
    return ufunc.nin <= 2 and ufunc.nout == 1 and not ufunc.signature and not counts_bits


def _apply(
    ufunc: np.ufunc, inputs: tuple[Any, ...], dtype: DTypeLike | None = None, **casting: Any
) -> Tensor:
    operands = list(as_operands(*inputs) if len(inputs) == 2 else map(as_tensor, inputs))
    if dtype is not None or casting:
        given = (*(x.dtype for x in operands), None)
        wanted = (*[None] * len(operands), None if dtype is None else as_dtype(dtype))
        loop = ufunc.resolve_dtypes(given, signature=wanted, **casting)
        operands = [x.astype(own) for x, own in zip(operands, loop, strict=False)]
    return BY_UFUNC[ufunc](*operands) if ufunc in BY_UFUNC else _without_gradient(ufunc, *operands)


def _without_gradient(function: Function, *operands: Tensor) -> Tensor:
    result = ELEMENTWISE(*operands, function=function)
    require_no_gradient_lost(function, list(operands), result)
    return result


@implements(np.copy)
def copy(a: Tensor, order: str = "K") -> Tensor:
    return a.reshape(a.shape)


@implements(np.where)
def where(condition: Tensor, *choices: Any) -> Any:
    if len(choices) not in (0, 2):
        raise ValueError("np.where needs a condition and both of x and y, or neither")
    return elementwise.where(condition, *choices) if choices else indexing.nonzero(condition)


@implements(np.clip)
def clip(
    a: Tensor,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tensor:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if a.dtype.kind in "iu":  # a Python integer beyond the dtype's range clips nothing
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    a = a if low is None else CLIP_BELOW(*as_operands(a, low))
    return a if high is None else CLIP_ABOVE(*as_operands(a, high))


@implements(np.round, np.around)
def round_(a: Tensor, decimals: int = 0, out: None = None) -> Tensor:
    return ROUND(a, decimals=decimals)


@implements(np.nan_to_num)
def nan_to_num(
    x: Tensor, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f" or (not copy and isinstance(x, WritableTensor)):
        return x if x.dtype.kind in "biu" else NotImplemented
    x, limits = reduced(x), np.finfo(x.dtype)
    ends = (limits.max if posinf is None else posinf), (limits.min if neginf is None else neginf)
    high, low, middle = (as_tensor(value).astype(x.dtype) for value in (*ends, nan))
    instead = elementwise.where(x == np.inf, high, elementwise.where(x == -np.inf, low, middle))
    return elementwise.where(np.isfinite(x), x, instead)


@implements(np.real, is_view=True)
def real(val: Tensor) -> Tensor:
    return _without_gradient(np.real, val) if val.dtype.kind == "c" else val


@implements(np.imag, is_view=True)
def imag(val: Tensor) -> Tensor:
    return _without_gradient(np.imag, val) if val.dtype.kind == "c" else zeros_like(val)


@implements(np.astype)
def astype(x: Tensor, dtype: DTypeLike, copy: bool = True) -> Tensor:
    return x.astype(dtype)


@implements(np.tril)
def tril(m: Tensor, k: int = 0) -> Tensor:
    return elementwise.where(np.tril(np.ones(m.shape[-2:], bool), k), m, np.zeros((), m.dtype))


@implements(np.triu)
def triu(m: Tensor, k: int = 0) -> Tensor:
    return elementwise.where(np.triu(np.ones(m.shape[-2:], bool), k), m, np.zeros((), m.dtype))


@implements(np.full_like)
def full_like(
    a: Tensor,
    fill_value: Tensor,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Split as `a` is. With another shape, it is replicated on the mesh of `a`."""
    wanted = a.shape if shape is None else np.broadcast_shapes(shape)
    layout = a.layout.reduced() if wanted == a.shape else Layout.replicated(a.layout.mesh, wanted)
    np.broadcast_to(shaping.outline(fill_value.shape), wanted)  # refuses one that does not fit
    everywhere = DistArray.distribute(np.broadcast_to(True, wanted), layout)
    fill = reduced(fill_value).astype(a.dtype if dtype is None else dtype)
    mask = Tensor(everywhere.on_device(a.value.on_gpu))
    return elementwise.where(mask, fill, np.zeros((), fill.dtype))


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return full_like(a, as_tensor(0), *args, **kwargs)


@implements(np.ones_like)
def ones_like(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return full_like(a, as_tensor(1), *args, **kwargs)
