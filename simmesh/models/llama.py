"""The decoder of every family, as a single-device model. Nothing here knows of a mesh."""

from __future__ import annotations

from typing import Any

import numpy as np

from simmesh.models.attention import Attention, LatentAttention
from simmesh.models.config import LlamaConfig
from simmesh.moe import MoELayer, TopKGate
from simmesh.nn import Embedding, Layer, LayerList, Linear, RMSNorm, TiedLinear
from simmesh.tensor.ops.elementwise import silu
from simmesh.tensor.placing import to_tensor
from simmesh.tensor.tensor import Tensor, as_tensor


class SwiGLU(Layer):
    def __init__(self, width: int, inner: int, bias: bool = False, dtype: str = "float32") -> None:
        self.gate_proj = Linear(width, inner, bias, dtype)
        self.up_proj = Linear(width, inner, bias, dtype)
        self.down_proj = Linear(inner, width, bias, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return as_tensor(self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x)))


def _mixture_of_experts(config: LlamaConfig) -> MoELayer:
    width, inner, dtype = config.hidden_size, config.expert_size, config.dtype
    options: dict[str, Any] = {
        "renormalize": "before_drop",
        "balance_loss": "pooled" if config.router_aux_loss_coef else None,
        "z_loss": bool(config.router_z_loss_coef),
        **config.router,
    }
    n_expert, topk = config.num_local_experts, config.num_experts_per_tok
    gate = TopKGate(width, n_expert, topk=topk, dtype=dtype, **options)
    bias = config.mlp_bias if config.expert_bias is None else config.expert_bias
    experts = [SwiGLU(width, inner, bias, dtype) for _ in range(n_expert)]
    if config.n_shared_experts is None:
        return MoELayer(width, experts, gate)
    shared = SwiGLU(width, inner * config.n_shared_experts, config.mlp_bias, dtype)
    return MoELayer(width, experts, gate, shared)


class DecoderLayer(Layer):
    def __init__(self, config: LlamaConfig, index: int) -> None:
        width, dtype = config.hidden_size, config.dtype
        attention = LatentAttention if config.kv_lora_rank else Attention
        self.input_layernorm = RMSNorm(width, config.rms_norm_eps, dtype)
        self.self_attn = attention(config, config.window_of(index))
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps, dtype)
        self.mlp = (
            _mixture_of_experts(config)
            if config.num_local_experts and index not in config.dense_layers
            else SwiGLU(width, config.intermediate_size, config.mlp_bias, dtype)
        )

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
        self.layers = LayerList(DecoderLayer(config, n) for n in range(config.num_hidden_layers))
        self.norm = RMSNorm(width, config.rms_norm_eps, dtype)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.embed_tokens(input_ids)
        if self.embed_positions:
            x = x + self.embed_positions(np.arange(input_ids.shape[1]))
        for block in self.layers:
            x = block(x)
        return as_tensor(self.norm(x))


class TiedHead(TiedLinear):
    """The embedding's weight, and perhaps a bias of its own."""

    def __init__(self, embedding: Embedding, bias: bool) -> None:
        super().__init__(embedding)
        zeros = np.zeros(len(self.weight))
        self.bias = to_tensor(zeros, self.weight.dtype, requires_grad=True) if bias else None

    def forward(self, x: Any) -> Tensor:
        return super().forward(x) if self.bias is None else super().forward(x) + self.bias


class Llama(Layer):
    """From token ids [batch, length] to logits [batch, length, vocabulary].

    `config` makes it any of the families of docs/models.md. Its weights are drawn from `sm.seed`.
    """

    def __init__(self, config: LlamaConfig) -> None:
        self.config, self.model = config, Decoder(config)
        self.lm_head = (
            TiedHead(self.model.embed_tokens, config.lm_head_bias)
            if config.tie_word_embeddings
            else Linear(config.hidden_size, config.vocab_size, config.lm_head_bias, config.dtype)
        )

    def forward(self, input_ids: Any) -> Tensor:
        ids = as_tensor(input_ids)
        if ids.ndim != 2:
            raise ValueError(f"input_ids must be [batch, length], not {ids}")
        return as_tensor(self.lm_head(self.model(ids)))

    @property
    def gates(self) -> list[TopKGate]:
        """The routers, in the order of their layers."""
        return [self.model.layers[index].mlp.gate for index in self.config.moe_layers]
