"""The rest of NumPy's ufuncs. Each is an op whose kernel is the ufunc itself."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from simmesh.comm.device import Array
from simmesh.tensor.dispatch import Kernel, Op
from simmesh.tensor.ops import elementwise
from simmesh.tensor.ops.elementwise import EITHER, ONE, TWO, flat, larger
from simmesh.tensor.signature import Signature


def _chain(slope: Kernel, g: Array, out: Array, *xs: Array) -> Array:
    return g * slope(out, *xs)


def _op(ufunc: np.ufunc, *slopes: Kernel, **facts: Any) -> Op:
    """`slopes[n](out, *operands)` is the derivative by operand n."""
    gradients = [partial(_chain, slope) for slope in slopes]
    return Op(ufunc.__name__, ufunc, gradients, ONE if ufunc.nin == 1 else TWO, **facts)


def _over_square(x: Array, length: Array) -> Array:
    return _over(_over(x, length), length)


def _over(x: Array, length: Array) -> Array:
    """x / length, where a length of 0 has an x of 0, and gives 0."""
    return x / np.where(length == 0, 1, length)


_DECLARED = [
    _op(np.positive, lambda out, x: 1, linear=[(0,)]),
    _op(np.conjugate, lambda out, x: 1, linear=[(0,)]),
    _op(np.reciprocal, lambda out, x: -out * out),
    _op(np.cbrt, lambda out, x: 1 / (3 * out * out)),
    _op(np.exp2, lambda out, x: out * math.log(2)),
    _op(np.expm1, lambda out, x: np.exp(x)),
    _op(np.log2, lambda out, x: 1 / (x * math.log(2))),
    _op(np.log10, lambda out, x: 1 / (x * math.log(10))),
    _op(np.log1p, lambda out, x: 1 / (1 + x)),
    _op(np.sin, lambda out, x: np.cos(x)),
    _op(np.cos, lambda out, x: -np.sin(x)),
    _op(np.tan, lambda out, x: 1 + out * out),
    _op(np.arcsin, lambda out, x: 1 / np.sqrt(1 - x * x)),
    _op(np.arccos, lambda out, x: -1 / np.sqrt(1 - x * x)),
    _op(np.arctan, lambda out, x: 1 / (1 + x * x)),
    _op(np.sinh, lambda out, x: np.cosh(x)),
    _op(np.cosh, lambda out, x: np.sinh(x)),
    _op(np.arcsinh, lambda out, x: 1 / np.sqrt(x * x + 1)),
    _op(np.arccosh, lambda out, x: 1 / np.sqrt(x * x - 1)),
    _op(np.arctanh, lambda out, x: 1 / (1 - x * x)),
    *(_op(f, lambda out, x: math.pi / 180) for f in (np.deg2rad, np.radians)),
    *(_op(f, lambda out, x: 180 / math.pi) for f in (np.rad2deg, np.degrees)),
    _op(np.hypot, lambda out, x, y: _over(x, out), lambda out, x, y: _over(y, out)),
    _op(
        np.arctan2,
        lambda out, x, y: _over_square(y, np.hypot(x, y)),
        lambda out, x, y: _over_square(-x, np.hypot(x, y)),
        branch=lambda x, y: np.signbit(x),  # it jumps from pi to -pi
    ),
    _op(np.logaddexp, lambda out, x, y: np.exp(x - out), lambda out, x, y: np.exp(y - out)),
    _op(np.logaddexp2, lambda out, x, y: np.exp2(x - out), lambda out, x, y: np.exp2(y - out)),
    _op(np.ldexp, lambda out, x, n: np.ldexp(np.ones_like(out), n)),
    Op("float_power", np.float_power, elementwise.POWER.gradients, TWO),
    # Those with a kink or a jump.
    _op(np.fabs, lambda out, x: np.sign(x), branch=np.sign),
    *(Op(f.__name__, f, [flat], ONE, branch=f) for f in (np.floor, np.ceil, np.trunc, np.rint)),
    Op("sign", np.sign, [flat], ONE, branch=np.sign),
    _op(np.heaviside, lambda *_: 0, lambda out, x, y: x == 0, branch=lambda x, y: np.sign(x)),
    *(Op(f.__name__, f, EITHER, TWO, branch=larger) for f in (np.fmax, np.fmin)),
    _op(
        np.fmod,
        lambda out, x, y: 1,
        lambda out, x, y: np.rint((out - x) / y),
        branch=lambda x, y: np.trunc(x / y),
    ),
    _op(
        np.copysign,
        lambda out, x, y: np.sign(x) * np.sign(out),
        lambda out, x, y: 0,
        branch=lambda x, y: np.sign(x) * np.copysign(1, y),
    ),
]
BY_UFUNC = {
    op.kernel: op
    for op in (*vars(elementwise).values(), *_DECLARED)
    if isinstance(op, Op) and isinstance(op.kernel, np.ufunc)
}

# Unlike maximum and minimum, these give x all of the gradient at a tie, as Paddle and PyTorch do.
_UNLESS_CLIPPED = (lambda g, out, x, y: g * (out == x), lambda g, out, x, y: g * (out != x))
CLIP_BELOW = Op("clip_below", np.maximum, _UNLESS_CLIPPED, TWO, branch=np.less)
CLIP_ABOVE = Op("clip_above", np.minimum, _UNLESS_CLIPPED, TWO, branch=np.greater)
ROUND = Op("round", np.round, [flat], ONE, branch=np.round)
# Any other function of single elements, such as `isnan` or one of SciPy's. It has no gradient.
ELEMENTWISE = Op(
    "elementwise",
    lambda *blocks, function: function(*blocks),
    (),
    lambda *shapes, **_: Signature(",".join(["..."] * len(shapes)) + "->..."),
)
