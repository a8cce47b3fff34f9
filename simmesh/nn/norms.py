"""Layers that normalise each token. Narrow floats are widened first: squares overflow float16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.nn.layer import Layer
from simmesh.nn.parameters import Initializer, create_parameter
from simmesh.tensor.ops.elementwise import sqrt, widened
from simmesh.tensor.placing import reduced, to_tensor
from simmesh.tensor.tensor import Tensor, as_tensor


class RMSNorm(Layer):
    """`x / sqrt(mean(x^2) + epsilon) * weight`, over the last axis.

    That axis is `width` long. The weight starts as ones of `dtype`.
    """

    def __init__(self, width: int, epsilon: float = 1e-6, dtype: DTypeLike = "float32") -> None:
        self.weight = to_tensor(np.ones(width), dtype, requires_grad=True)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        wide = widened(x)
        scaled = wide / sqrt((wide**2).mean(-1, keepdims=True) + self.epsilon)
        return scaled.astype(x.dtype) * self.weight


class LayerNorm(Layer):
    """`(x - mean(x)) / sqrt(var(x) + epsilon) * weight + bias`, over the last axes.

    normalized_shape: the length of the last axis, or those of the last few.
    bias, dtype: whether there is a bias, and the parameters' dtype.
    weight_attr, bias_attr: False for none, or other first values than ones and zeros.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        weight_attr: Initializer | None = None,
        bias_attr: Initializer | None = None,
    ) -> None:
        self.normalized_shape = shape = tuple(np.ravel(normalized_shape).tolist())
        self.epsilon = epsilon
        self.weight = self.bias = None
        if weight_attr is not False:
            self.weight = create_parameter(shape, dtype, attr=weight_attr, default_initializer=1)
        if bias and bias_attr is not False:
            self.bias = create_parameter(shape, dtype, attr=bias_attr, is_bias=True)

    def forward(self, x: Any) -> Tensor:
        given, count = as_tensor(x), len(self.normalized_shape)
        if given.shape[-count:] != self.normalized_shape:
            raise ValueError(f"LayerNorm needs last axes of {self.normalized_shape}, not {given}")
        wide, axes = reduced(widened(given)), tuple(range(-count, 0))
        centred = wide - reduced(wide.mean(axes, keepdims=True))
        y = centred / sqrt((centred**2).mean(axes, keepdims=True) + self.epsilon)
        y = y if self.weight is None else y * self.weight
        y = y if self.bias is None else y + self.bias
        return y.astype(given.dtype) if y.dtype == wide.dtype else y
