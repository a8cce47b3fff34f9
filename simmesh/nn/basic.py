"""The usual layers. Their parameters start without a mesh, drawn from `sm.seed`'s stream."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.layout import Shape
from simmesh.nn.layer import Layer
from simmesh.tensor import context, random
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.elementwise import relu, silu, sqrt, tanh, where
from simmesh.tensor.ops.indexing import checked_ids, take
from simmesh.tensor.placing import to_tensor
from simmesh.tensor.tensor import Tensor, as_dtype, as_tensor


@contextmanager
def without_first_weights() -> Iterator[None]:
    """Layers made in the block get zeros that take no memory: a checkpoint will replace them."""
    with context.scope(without_first_weights):
        yield


def _uniform(shape: Shape, bound: float, dtype: DTypeLike) -> Tensor:
    if not context.is_inside(without_first_weights):
        return to_tensor(
            random.generator().uniform(-bound, bound, shape), dtype, requires_grad=True
        )
    zeros = Tensor(DistArray.without_mesh(np.broadcast_to(np.zeros((), as_dtype(dtype)), shape)))
    zeros.requires_grad = zeros.was_parameter = True
    return zeros


class Linear(Layer):
    """`x @ weight + bias`. The weight is `[in_features, out_features]`, as in Paddle.

    `bias` says whether there is one, and `dtype` is that of both parameters.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, dtype: DTypeLike = "float32"
    ) -> None:
        bound = math.sqrt(6 / max(in_features + out_features, 1))
        self.weight = _uniform((in_features, out_features), bound, dtype)
        # Not zeros, which would hide a bias that is added on every rank.
        self.bias = _uniform((out_features,), bound / 2, dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        y: Tensor = x @ self.weight
        return y if self.bias is None else y + self.bias


class Embedding(Layer):
    """Looks up rows of `weight`, which is `[num_embeddings, embedding_dim]` of `dtype`.

    Row `padding_idx` is read as any other, but gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.weight = _uniform((num_embeddings, embedding_dim), 1.0, dtype)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx is {padding_idx}, but there are {num_embeddings} rows")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings

    def forward(self, ids: Any) -> Tensor:
        ids = checked_ids(ids, 0, len(self.weight), "token ids", ValueError)
        rows = take(self.weight, ids, 0)
        if self.padding_idx is None:
            return rows
        return where(ids[..., None] == self.padding_idx, rows.detach(), rows)


class TiedLinear(Layer):
    """`x @ weight.T` with the very weight of `embedding`: the head of a tied model."""

    # Which axes of the weight meet the input and the output. Parallel plans read this.
    weight_axes = (1, 0)

    def __init__(self, embedding: Embedding) -> None:
        self.weight = embedding.weight

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x) @ self.weight.T


class RMSNorm(Layer):
    """`x / sqrt(mean(x^2) + epsilon) * weight`, over the last axis.

    That axis is `width` long. The weight starts as ones of `dtype`.
    """

    def __init__(self, width: int, epsilon: float = 1e-6, dtype: DTypeLike = "float32") -> None:
        self.weight = to_tensor(np.ones(width), dtype, requires_grad=True)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x  # squares overflow float16
        scaled = wide / sqrt((wide**2).mean(-1, keepdims=True) + self.epsilon)
        return scaled.astype(x.dtype) * self.weight


class Dropout(Layer):
    """`sm.dropout` with probability `p` while training, and nothing after `eval()`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return random.dropout(x, self.p) if self.training else x


class ReLU(Layer):
    """`sm.relu` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return relu(x)


class SiLU(Layer):
    """`sm.silu` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return silu(x)


class Tanh(Layer):
    """`sm.tanh` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return tanh(x)
