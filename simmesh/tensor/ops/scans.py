"""Ops in which each element of the result depends on others along an axis, which must be whole."""

from __future__ import annotations

import numpy as np

from simmesh.comm.device import Array
from simmesh.tensor.dispatch import Op
from simmesh.tensor.signature import along


def _cumprod_gradient(g: Array, out: Array, x: Array, axis: int) -> Array:
    """By Horner's rule from the far end, since dividing `out` by `x` would fail at a zero."""
    grad, out, x = (np.moveaxis(array, axis, 0) for array in (g.copy(), out, x))
    for n in reversed(range(1, len(x))):
        grad[n - 1] += grad[n] * x[n]
    grad[1:] *= out[:-1]
    return np.moveaxis(grad, 0, axis)


CUMSUM = Op(
    "cumsum",
    np.cumsum,
    (lambda g, out, x, axis: np.flip(np.flip(g, axis).cumsum(axis), axis),),
    along,
    linear=[(0,)],
)
CUMPROD = Op("cumprod", np.cumprod, (_cumprod_gradient,), along)
ARGSORT = Op("argsort", np.argsort, (), along)
