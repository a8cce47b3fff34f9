"""New parameters. They start without a mesh, drawn from `sm.seed`'s stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from simmesh.layout import Shape
from simmesh.tensor import context, random
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.placing import to_tensor
from simmesh.tensor.tensor import Tensor, as_dtype

# A parameter's first values: a number, an array, or a function of the shape.
Initializer = ArrayLike | Callable[[Shape], ArrayLike]


@contextmanager
def without_first_weights() -> Iterator[None]:
    """Layers made in the block get zeros that take no memory: a checkpoint will replace them."""
    with context.scope(without_first_weights):
        yield


def uniform(bound: float) -> Initializer:
    def draw(shape: Shape) -> ArrayLike:
        if context.is_inside(without_first_weights):
            return 0
        return random.generator().uniform(-bound, bound, shape)

    return draw


def xavier_bound(shape: Shape) -> float:
    """Of the uniform draw that keeps the variance of a product alike forwards and backwards."""
    fan_in, fan_out = (*shape, *shape, 1, 1)[:2]
    return math.sqrt(6 / max((fan_in + fan_out) * math.prod(shape[2:]), 1))


def create_parameter(
    shape: Sequence[int],
    dtype: DTypeLike | None = None,
    *,
    attr: Initializer | None = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Tensor:
    """A parameter of this `shape` and `dtype` (float32), with no mesh.

    attr, default_initializer: its first values, as a number, an array, or a function of the
        shape. `attr` goes first, so that a layer can pass on its user's choice.
    is_bias: without either, start with zeros, in place of Xavier's uniform draw.

    >>> sm.nn.create_parameter([2], default_initializer=0.5).numpy()
    array([0.5, 0.5], dtype=float32)
    """
    if attr is False:
        raise ValueError("this parameter cannot be left out: give first values, or None")
    shape = tuple(shape)
    first = default_initializer if attr is None or attr is True else attr
    if first is None:
        first = 0 if is_bias else uniform(xavier_bound(shape))
    values = first(shape) if callable(first) else first
    parameter = to_tensor(values, as_dtype(dtype or "float32"), requires_grad=True)
    if parameter.shape != shape:
        if parameter.ndim:
            raise ValueError(f"a parameter of shape {shape} got first values of {parameter.shape}")
        parameter.value = DistArray.without_mesh(np.broadcast_to(parameter.numpy(), shape))
    return parameter
