"""Attention. With the batch or the heads split, it communicates nothing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.nn.basic import Linear
from simmesh.nn.layer import Layer
from simmesh.nn.parameters import Initializer
from simmesh.tensor import random
from simmesh.tensor.ops.elementwise import where, widened
from simmesh.tensor.ops.reducing import softmax
from simmesh.tensor.ops.shaping import expand_dims
from simmesh.tensor.placing import reduced
from simmesh.tensor.tensor import Tensor, as_tensor


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    *,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value` for each head.

    query, key, value: [batch, sequence, heads, width], as in Paddle, and so is the result. With
        fewer key and value heads, each serves a run of query heads.
    attn_mask: True where a query may see a key, or numbers to add to the scores. It broadcasts to
        [batch, heads, queries, keys]. A query that may see none gives zeros.
    dropout_p: the share of the weights to drop, if `training`.
    is_causal: query i sees only keys 0 to i.
    scale: 1 / sqrt(width) by default.

    >>> q = sm.shard_tensor(np.ones((2, 5, 4, 8)), "dp=2,mp=2", "S0,S2")
    >>> sm.nn.scaled_dot_product_attention(q, q, q, is_causal=True)
    Tensor(float64 (2, 5, 4, 8) S0,S2 on dp=2,mp=2)
    """
    given = [as_tensor(x) for x in (query, key, value)]
    if any(x.ndim != 4 or given[0].shape[2] % max(x.shape[2], 1) for x in given):
        raise ValueError(
            "query, key and value must be [batch, sequence, heads, width], and their heads must "
            f"divide the query's, but they are {' and '.join(map(str, given))}"
        )
    q, k, v = (_by_head(widened(x), given[0].shape[2]) for x in given)
    scores = reduced(q @ k.swapaxes(2, 3)) * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    visible: Any = np.tri(*scores.shape[2:], dtype=bool) if is_causal else True
    if attn_mask is not None:
        mask = as_tensor(attn_mask)
        if mask.dtype != bool:
            scores, mask = scores + mask.astype(scores.dtype), mask != -np.inf
        visible = mask & visible
    if visible is True:
        weights = softmax(scores)
    else:  # a finite floor, since a row of -inf would give NaN
        weights = where(visible, softmax(where(visible, scores, np.finfo(scores.dtype).min)), 0)
    weights = random.dropout(weights, dropout_p if training else 0)
    return (weights @ v).swapaxes(1, 2).astype(given[0].dtype)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, heads, sequence, width], with each head repeated on the rank that holds it."""
    batch, length, own, width = x.shape
    if own != heads:
        copies = expand_dims(x, 3) * np.ones((heads // own, 1), x.dtype)
        x = copies.reshape(batch, length, heads, width)
    return x.swapaxes(1, 2)


class MultiHeadAttention(Layer):
    """Attention between the linear maps `q_proj`, `k_proj`, `v_proj` and `out_proj`.

    embed_dim, num_heads: the width of a token, and how many heads share it.
    dropout: the share of the attention weights to drop while training.
    bias_attr, dtype: as for Linear.

    Call it with [batch, sequence, embed_dim]: `layer(query, key, value, attn_mask, is_causal=...)`,
    where `key` and `value` are the query by default.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        *,
        bias_attr: Initializer | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim={embed_dim} does not divide into {num_heads} heads")
        self.num_heads, self.head_dim, self.dropout = num_heads, embed_dim // num_heads, dropout
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(embed_dim, embed_dim, dtype=dtype, bias_attr=bias_attr) for _ in range(4)
        )

    def forward(
        self,
        query: Any,
        key: Any = None,
        value: Any = None,
        attn_mask: Any = None,
        *,
        is_causal: bool = False,
    ) -> Any:
        q = self.q_proj(query)
        k = self.k_proj(query if key is None else key)
        v = self.v_proj(query if value is None else value)
        q, k, v = (x.reshape(*x.shape[:-1], self.num_heads, self.head_dim) for x in (q, k, v))
        y = scaled_dot_product_attention(q, k, v, attn_mask, self.dropout, is_causal, self.training)
        return self.out_proj(y.reshape(*y.shape[:2], self.num_heads * self.head_dim))
