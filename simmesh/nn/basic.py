"""The usual layers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.nn.layer import Layer
from simmesh.nn.parameters import Initializer, create_parameter, uniform, xavier_bound
from simmesh.nn.parameters import without_first_weights as without_first_weights
from simmesh.tensor import random
from simmesh.tensor.ops.elementwise import gelu, relu, silu, tanh, where
from simmesh.tensor.ops.indexing import checked_ids, take
from simmesh.tensor.tensor import Tensor, as_tensor


class Linear(Layer):
    """`x @ weight + bias`. The weight is `[in_features, out_features]`, as in Paddle.

    bias: whether there is one. Paddle's `bias_attr=False` says the same.
    dtype: that of both parameters.
    weight_attr, bias_attr: first values, as for `create_parameter`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: DTypeLike = "float32",
        *,
        weight_attr: Initializer | None = None,
        bias_attr: Initializer | None = None,
    ) -> None:
        shape = (in_features, out_features)
        self.weight = create_parameter(shape, dtype, attr=weight_attr)
        self.bias = None
        if bias and bias_attr is not False:
            # Not zeros, which would hide a bias that is added on every rank.
            small = uniform(xavier_bound(shape) / 2)
            self.bias = create_parameter(
                shape[1:], dtype, attr=bias_attr, default_initializer=small
            )

    def forward(self, x: Any) -> Tensor:
        y: Tensor = x @ self.weight
        return y if self.bias is None else y + self.bias


class Embedding(Layer):
    """Looks up rows of `weight`, which is `[num_embeddings, embedding_dim]` of `dtype`.

    Row `padding_idx` is read as any other, but gets no gradient. `weight_attr` gives first
    values, as for `create_parameter`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        dtype: DTypeLike = "float32",
        *,
        weight_attr: Initializer | None = None,
    ) -> None:
        shape = (num_embeddings, embedding_dim)
        self.weight = create_parameter(
            shape, dtype, attr=weight_attr, default_initializer=uniform(1)
        )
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


def one_hot(x: Any, num_classes: int, dtype: DTypeLike = "float32") -> Tensor:
    """For each integer of `x`, `num_classes` numbers of `dtype`: 1 at that index, 0 elsewhere."""
    ids = checked_ids(x, 0, num_classes, "classes", ValueError)
    return (ids[..., None] == np.arange(num_classes)).astype(dtype)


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


class GELU(Layer):
    """`sm.nn.gelu` as a layer, which passes `approximate` on to it."""

    def __init__(self, approximate: bool | str = False) -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)


class Tanh(Layer):
    """`sm.tanh` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return tanh(x)
