"""Causal attention: grouped-query, and DeepSeek's latent form."""

from __future__ import annotations

import math

import numpy as np

from simmesh.models.config import LlamaConfig
from simmesh.models.rope import Rope, latent_sharpening
from simmesh.nn import Layer, Linear, RMSNorm
from simmesh.tensor.ops.elementwise import maximum, minimum, where
from simmesh.tensor.ops.reducing import softmax
from simmesh.tensor.ops.shaping import split, whole_along
from simmesh.tensor.tensor import Tensor, as_tensor

_POSITION = 3  # the axis, once the heads are apart


class Attention(Layer):
    """Several query heads may share one head of keys and values."""

    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        self.config, self.window = config, window
        self.rope = Rope(config) if config.positions == "rotary" else None
        width, size, bias = config.hidden_size, config.head_size, config.attention_bias
        queries, keys = config.num_attention_heads * size, config.kv_heads * size
        self.q_proj = Linear(width, queries, bias, config.dtype)
        self.k_proj = Linear(width, keys, bias, config.dtype)
        self.v_proj = Linear(width, keys, bias, config.dtype)
        self.o_proj = _output_projection(config, queries)
        if config.qk_norm:
            q_size, k_size = (size, size) if config.qk_norm == "head" else (queries, keys)
            self.q_norm = RMSNorm(q_size, config.rms_norm_eps, config.dtype)
            self.k_norm = RMSNorm(k_size, config.rms_norm_eps, config.dtype)

    def forward(self, x: Tensor) -> Tensor:
        config = self.config
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if config.qk_norm == "whole":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (_heads(each, config.kv_heads, config.head_size) for each in (q, k, v))
        if config.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        if (limit := config.clip_qkv) is not None:
            q, k, v = (minimum(maximum(each, -limit), limit) for each in (q, k, v))
        if self.rope:
            q, k = self.rope(q), self.rope(k)
        scores = _products(q, k) / math.sqrt(config.head_size)
        return as_tensor(self.o_proj(_attend(scores, v, self.window)))


class LatentAttention(Layer):
    """Keys and values are unfolded from one narrow vector a token. A rotation would not pass
    through that unfolding, so positions get a small key of their own, which all heads share."""

    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        assert config.kv_lora_rank
        self.config, self.window, self.rope = config, window, Rope(config)
        width, heads, dtype = config.hidden_size, config.num_attention_heads, config.dtype
        plain, rotated, rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank
        # As in transformers, the two norms keep their default epsilon, whatever the config says.
        if config.q_lora_rank:
            self.q_a_proj = Linear(width, config.q_lora_rank, config.attention_bias, dtype)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, 1e-6, dtype)
            self.q_b_proj = Linear(config.q_lora_rank, heads * (plain + rotated), False, dtype)
        else:
            self.q_proj = Linear(width, heads * (plain + rotated), False, dtype)
        self.kv_a_proj_with_mqa = Linear(width, rank + rotated, config.attention_bias, dtype)
        self.kv_a_layernorm = RMSNorm(rank, 1e-6, dtype)
        self.kv_b_proj = Linear(rank, heads * (plain + config.v_head_dim), False, dtype)
        self.o_proj = _output_projection(config, heads * config.v_head_dim)

    def forward(self, x: Tensor) -> Tensor:
        config, heads = self.config, self.config.num_attention_heads
        plain, rotated = config.qk_nope_head_dim, config.qk_rope_head_dim
        if config.q_lora_rank:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            q = self.q_proj(x)
        q, q_position = split(_heads(q, heads, plain + rotated), [plain], axis=-1)
        latent, k_position = split(self.kv_a_proj_with_mqa(x), [-rotated], axis=-1)
        unfolded = self.kv_b_proj(self.kv_a_layernorm(latent))
        k, v = split(_heads(unfolded, heads, plain + config.v_head_dim), [plain], axis=-1)
        by_position = _products(self.rope(q_position), self.rope(_heads(k_position, 1, rotated)))
        scale = latent_sharpening(config.rope_scaling) ** 2 / math.sqrt(plain + rotated)
        scores = (_products(q, k) + by_position) * scale
        return as_tensor(self.o_proj(_attend(scores, v, self.window)))


def _output_projection(config: LlamaConfig, features: int) -> Linear:
    bias = config.attention_bias if config.o_proj_bias is None else config.o_proj_bias
    return Linear(features, config.hidden_size, bias, config.dtype)


def _heads(x: Tensor, kv_heads: int, size: int) -> Tensor:
    """[batch, key head, head within its group, position, feature]."""
    grouped = x.reshape(*x.shape[:2], kv_heads, x.shape[2] // (kv_heads * size), size)
    return grouped.transpose(0, 2, 3, 1, 4)


def _products(q: Tensor, k: Tensor) -> Tensor:
    """Where the sequence is split, each rank keeps its queries and gathers the keys."""
    return q @ whole_along(k, _POSITION).swapaxes(-1, -2)


def _attend(scores: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Mix the values that each position may see, and join the heads."""
    batch, length = len(scores), scores.shape[-1]
    visible = np.tri(length, dtype=bool)
    if window is not None and window < length:
        visible &= ~np.tri(length, k=-window, dtype=bool)
    mixed = softmax(where(visible, scores, -np.inf)) @ whole_along(v, _POSITION)
    mixed = mixed.transpose(0, 3, 1, 2, 4)
    return mixed.reshape(batch, length, math.prod(mixed.shape[2:]))
