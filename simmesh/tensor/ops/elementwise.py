"""Ops that work element by element, broadcasting as NumPy does."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.comm.device import Array, beside, to_host
from simmesh.comm.reductions import is_narrow
from simmesh.tensor.dispatch import Op
from simmesh.tensor.tensor import Tensor, as_dtype, as_operands, as_tensor

ONE, TWO, THREE = "...->...", "...,...->...", "...,...,...->..."


def _unchanged(g: Array, *_: Array, **__: Any) -> Array:
    return g


def _negated(g: Array, *_: Array) -> Array:
    return -g


def flat(g: Array, *_: Array, **__: Any) -> Array:
    """The gradient of a staircase."""
    return np.zeros_like(g)


def _sigmoid(x: Array) -> Array:
    x = x if x.dtype.kind in "fc" else x.astype(np.float64)
    with np.errstate(over="ignore"):  # an infinity gives the right 0
        return 1 / (1 + np.exp(-x))


def _silu_gradient(g: Array, out: Array, x: Array) -> Array:
    gate = _sigmoid(x)
    return g * (gate + out * (1 - gate))


def _normal_cdf(x: Array) -> Array:
    """NumPy has no erf, so this goes through Python's, element by element."""
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    doubled = map(math.erfc, (to_host(x).astype(np.float64) / -math.sqrt(2)).ravel().tolist())
    return beside(x, np.fromiter(doubled, x.dtype, x.size).reshape(x.shape)) / 2


def _gelu_gradient(g: Array, out: Array, x: Array) -> Array:
    return g * (_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _base_gradient(g: Array, out: Array, x: Array, y: Array) -> Array:
    return g * y * x ** np.where(y == 0, 1, y - 1)


def _exponent_gradient(g: Array, out: Array, x: Array, y: Array) -> Array:
    return g * out * np.log(np.where(x == 0, 1, x).astype(out.dtype))


def _if_chosen(g: Array, out: Array, mine: Array, other: Array) -> Array:
    """All of the gradient for the operand that was picked, and half of it at a tie."""
    return np.where(mine == other, g / 2, g * (mine == out))


def larger(x: Array, y: Array) -> Array:
    """1 where it is x, and -1 where it is y."""
    return 1 * (x > y) - (x < y)


# Linearity is in groups: add is linear in both operands together, multiply in each alone.
ADD = Op("add", np.add, (_unchanged, _unchanged), TWO, linear=[(0, 1)])
SUBTRACT = Op("subtract", np.subtract, (_unchanged, _negated), TWO, linear=[(0, 1)])
NEGATIVE = Op("negative", np.negative, (_negated,), ONE, linear=[(0,)])
MULTIPLY = Op(
    "multiply",
    np.multiply,
    (lambda g, out, x, y: g * y, lambda g, out, x, y: g * x),
    TWO,
    linear=[(0,), (1,)],
)
DIVIDE = Op(
    "divide",
    np.true_divide,
    (lambda g, out, x, y: g / y, lambda g, out, x, y: -g * out / y),
    TWO,
    linear=[(0,)],
)
WHERE = Op(
    "where",
    np.where,
    (None, lambda g, out, c, *_: np.where(c, g, 0), lambda g, out, c, *_: np.where(c, 0, g)),
    THREE,
    linear=[(1, 2)],
)
POWER = Op("power", np.power, (_base_gradient, _exponent_gradient), TWO)
SQUARE = Op("square", np.square, (lambda g, out, x: 2 * g * x,), ONE)
SQRT = Op("sqrt", np.sqrt, (lambda g, out, x: g / (2 * out),), ONE)
EXP = Op("exp", np.exp, (lambda g, out, x: g * out,), ONE)
LOG = Op("log", np.log, (lambda g, out, x: g / x,), ONE)
TANH = Op("tanh", np.tanh, (lambda g, out, x: g * (1 - out * out),), ONE)
ABS = Op("abs", np.abs, (lambda g, out, x: g * np.sign(x),), ONE, branch=np.sign)
RELU = Op(
    "relu",
    lambda x: np.maximum(x, 0),
    (lambda g, out, x: g * (x > 0),),
    ONE,
    branch=lambda x: x > 0,
)
SIGMOID = Op("sigmoid", _sigmoid, (lambda g, out, x: g * out * (1 - out),), ONE)
SILU = Op("silu", lambda x: x * _sigmoid(x), (_silu_gradient,), ONE)
GELU = Op("gelu", lambda x: x * _normal_cdf(x), (_gelu_gradient,), ONE)
EITHER = (_if_chosen, lambda g, out, x, y: _if_chosen(g, out, y, x))
MAXIMUM = Op("maximum", np.maximum, EITHER, TWO, branch=larger)
MINIMUM = Op("minimum", np.minimum, EITHER, TWO, branch=larger)
REMAINDER = Op(
    "remainder",
    np.remainder,
    (_unchanged, lambda g, out, x, y: -g * (x // y)),
    TWO,
    branch=np.floor_divide,
)
FLOOR_DIVIDE = Op("floor_divide", np.floor_divide, (flat, flat), TWO, branch=np.floor_divide)
CAST = Op(
    "astype", lambda x, dtype: x.astype(dtype), (_unchanged,), ONE, dtype=lambda _, dtype: dtype
)

LESS = Op("less", np.less, (), TWO)
LESS_EQUAL = Op("less_equal", np.less_equal, (), TWO)
EQUAL = Op("equal", np.equal, (), TWO)
NOT_EQUAL = Op("not_equal", np.not_equal, (), TWO)
AND = Op("and", np.bitwise_and, (), TWO)
OR = Op("or", np.bitwise_or, (), TWO)
XOR = Op("xor", np.bitwise_xor, (), TWO)
LEFT_SHIFT = Op("left_shift", np.left_shift, (), TWO)
RIGHT_SHIFT = Op("right_shift", np.right_shift, (), TWO)
INVERT = Op("invert", np.invert, (), ONE)


def binary(op: Op, x: Any, y: Any) -> Tensor:
    return op(*as_operands(x, y))


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    wanted = as_dtype(dtype)
    return x if wanted == x.dtype else CAST(x, dtype=wanted)


def widened(x: Tensor) -> Tensor:
    """float32 in place of a narrower dtype, so that what is composed of ops is rounded once."""
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def power(x: Tensor, exponent: Any) -> Tensor:
    if type(exponent) is int and exponent == 2 and x.dtype != bool:
        return SQUARE(x)
    return POWER(*as_operands(x, exponent))


def sqrt(x: Any) -> Tensor:
    """The square root of each element of `x`."""
    return SQRT(as_tensor(x))


def exp(x: Any) -> Tensor:
    """e to the power of each element of `x`."""
    return EXP(as_tensor(x))


def log(x: Any) -> Tensor:
    """The natural logarithm of each element of `x`."""
    return LOG(as_tensor(x))


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent of each element of `x`."""
    return TANH(as_tensor(x))


def relu(x: Any) -> Tensor:
    """`x` where it is above 0, and 0 elsewhere. The slope at 0 is 0."""
    return RELU(as_tensor(x))


def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return SIGMOID(as_tensor(x))


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    return SILU(as_tensor(x))


def gelu(x: Any, approximate: bool | str = False) -> Tensor:
    """`x` times the standard normal CDF of `x`. `approximate` (True or "tanh") is GPT-2's form."""
    if approximate not in (False, "none", True, "tanh"):
        raise ValueError(f'approximate is {approximate!r}, not a boolean, "none" or "tanh"')
    given = as_tensor(x)
    if approximate in (False, "none"):
        return GELU(given)
    wide = widened(given) * 1.0
    y = wide * sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
    return y.astype(given.dtype) if is_narrow(given.dtype) else y


def maximum(x: Any, y: Any) -> Tensor:
    """The larger of `x` and `y`, element by element. At a tie each gets half the gradient."""
    return MAXIMUM(*as_operands(x, y))


def minimum(x: Any, y: Any) -> Tensor:
    """The smaller of `x` and `y`, element by element. At a tie each gets half the gradient."""
    return MINIMUM(*as_operands(x, y))


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere."""
    return WHERE(as_tensor(condition).astype(bool), *as_operands(x, y))
