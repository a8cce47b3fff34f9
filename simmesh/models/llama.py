"""Llama and Mixtral, as single-device models. Nothing here knows of a mesh."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from simmesh.moe import MoELayer, TopKGate
from simmesh.nn import Embedding, Layer, LayerList, Linear, RMSNorm, TiedLinear, cross_entropy
from simmesh.tensor.ops.elementwise import silu, where
from simmesh.tensor.ops.reducing import softmax
from simmesh.tensor.ops.shaping import concatenate, split
from simmesh.tensor.tensor import Tensor, as_tensor

IGNORED = -100


@dataclass(frozen=True)
class LlamaConfig:
    """The names are those of a Hugging Face config.json. With experts, the model is Mixtral."""

    vocab_size: int = 64
    hidden_size: int = 32
    intermediate_size: int = 48
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    positions: Literal["rotary", "learned"] = "rotary"
    sliding_window: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    num_local_experts: int = 0
    num_experts_per_tok: int = 2
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.positions not in ("rotary", "learned"):
            raise ValueError(f'positions is {self.positions!r}, but must be "rotary" or "learned"')
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"{self.num_attention_heads} attention heads cannot share {self.kv_heads} key heads"
            )
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head_dim, not {self.head_size}")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class Attention(Layer):
    """Causal grouped-query attention."""

    def __init__(self, config: LlamaConfig) -> None:
        self.config, width = config, config.hidden_size
        queries = config.num_attention_heads * config.head_size
        keys = config.kv_heads * config.head_size
        self.q_proj = Linear(width, queries, config.attention_bias, config.dtype)
        self.k_proj = Linear(width, keys, config.attention_bias, config.dtype)
        self.v_proj = Linear(width, keys, config.attention_bias, config.dtype)
        self.o_proj = Linear(queries, width, config.attention_bias, config.dtype)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (self.heads(project(x)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.config.positions == "rotary":
            q, k = self.rotate(q), self.rotate(k)
        batch, length, _ = x.shape
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(self.config.head_size)
        weights = softmax(where(np.tri(length, dtype=bool), scores, -np.inf))
        mixed = (weights @ v).transpose(0, 3, 1, 2, 4)
        return as_tensor(self.o_proj(mixed.reshape(batch, length, math.prod(mixed.shape[2:]))))

    def heads(self, x: Tensor) -> Tensor:
        """[batch, key head, head within its group, position, feature]."""
        kv_heads, size = self.config.kv_heads, self.config.head_size
        grouped = x.reshape(*x.shape[:2], kv_heads, x.shape[2] // (kv_heads * size), size)
        return grouped.transpose(0, 2, 3, 1, 4)

    def rotate(self, x: Tensor) -> Tensor:
        """Turn features i and i + size/2 together, by position * theta^(-2i/size)."""
        length, size = x.shape[-2:]
        angles = np.outer(
            np.arange(length), self.config.rope_theta ** (-np.arange(0, size, 2) / size)
        )
        cos, sin = (np.tile(turn(angles), 2).astype(x.dtype) for turn in (np.cos, np.sin))
        first, second = split(x, 2, axis=-1)
        return x * cos + concatenate([-second, first], axis=-1) * sin


class SwiGLU(Layer):
    def __init__(self, width: int, inner: int, bias: bool = False, dtype: str = "float32") -> None:
        self.gate_proj = Linear(width, inner, bias, dtype)
        self.up_proj = Linear(width, inner, bias, dtype)
        self.down_proj = Linear(inner, width, bias, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return as_tensor(self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x)))


def _feed_forward(config: LlamaConfig) -> Layer:
    def mlp() -> SwiGLU:
        return SwiGLU(config.hidden_size, config.intermediate_size, config.mlp_bias, config.dtype)

    if not config.num_local_experts:
        return mlp()
    gate = TopKGate(
        config.hidden_size,
        config.num_local_experts,
        topk=config.num_experts_per_tok,
        renormalize="before_drop",
        balance_loss=None,
        dtype=config.dtype,
    )
    return MoELayer(config.hidden_size, [mlp() for _ in range(config.num_local_experts)], gate)


class DecoderLayer(Layer):
    def __init__(self, config: LlamaConfig) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, config.dtype)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(
            config.hidden_size, config.rms_norm_eps, config.dtype
        )
        self.mlp = _feed_forward(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        return as_tensor(x + self.mlp(self.post_attention_layernorm(x)))


class Decoder(Layer):
    def __init__(self, config: LlamaConfig) -> None:
        width, dtype = config.hidden_size, config.dtype
        self.embed_tokens = Embedding(config.vocab_size, width, config.pad_token_id, dtype)
        learned = config.positions == "learned"
        self.embed_positions = (
            Embedding(config.max_position_embeddings, width, dtype=dtype) if learned else None
        )
        self.layers = LayerList(DecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(width, config.rms_norm_eps, dtype)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.embed_tokens(input_ids)
        if self.embed_positions:
            x = x + self.embed_positions(np.arange(input_ids.shape[1]))
        for block in self.layers:
            x = block(x)
        return as_tensor(self.norm(x))


class Llama(Layer):
    """From token ids [batch, length] to logits [batch, length, vocabulary]."""

    def __init__(self, config: LlamaConfig) -> None:
        self.config, self.model = config, Decoder(config)
        self.lm_head = (
            TiedLinear(self.model.embed_tokens)
            if config.tie_word_embeddings
            else Linear(config.hidden_size, config.vocab_size, False, config.dtype)
        )

    def forward(self, input_ids: Any) -> Tensor:
        ids, window = as_tensor(input_ids), self.config.sliding_window
        if ids.ndim != 2:
            raise ValueError(f"input_ids must be [batch, length], not {ids}")
        if window is not None and ids.shape[1] > window:
            raise ValueError(
                f"sliding_window={window} would bind on {ids.shape[1]} tokens, and is not "
                f"implemented: use sequences of {window} tokens or fewer"
            )
        return as_tensor(self.lm_head(self.model(ids)))


def next_token_labels(input_ids: np.ndarray) -> np.ndarray:
    """Position t is scored against token t + 1, and the last position against nothing."""
    return np.concatenate([input_ids[:, 1:], np.full((len(input_ids), 1), IGNORED)], axis=1)


def causal_lm_loss(model: Layer, batch: tuple[Any, Any]) -> Tensor:
    """The mean cross-entropy of a batch of (input_ids, labels), without labels of -100."""
    input_ids, labels = batch
    return cross_entropy(model(input_ids), labels, IGNORED)


def valid_tokens(batch: tuple[Any, Any]) -> int:
    return int((batch[1] != IGNORED).sum())
