"""LlamaConfig: the sizes and options of the decoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kernels_cupy.checks import expert_groups
from simmesh.models.rope import check_scaling


@dataclass(frozen=True)
class LlamaConfig:
    """A model of any of the families in docs/models.md. Most names are those of a config.json.

    vocab_size, hidden_size, intermediate_size, num_hidden_layers, rms_norm_eps: as there.
    num_attention_heads, num_key_value_heads, head_dim: by default each head has its own keys, and
        the heads share out `hidden_size`.
    positions: "rotary", or "learned" for an embedding of `max_position_embeddings` rows.
    rope_theta, rope_scaling: the rotary base, and a dict such as config.json's `rope_scaling`.
    partial_rotary_factor: the share of a head's features that is rotated.
    rope_interleave: turn neighbouring features together, and not i with i + size/2.
    sliding_window, full_attention_layers: a token sees that many, itself included, in all other
        layers.
    attention_bias, mlp_bias, lm_head_bias: which Linears have one.
    o_proj_bias, expert_bias: the same, where they differ from the attention's and the MLPs'.
    qk_norm: an RMSNorm of queries and keys, over each "head" or the "whole" projection.
    clip_qkv: the largest size of an element of the queries, keys and values.
    kv_lora_rank: the width of the latent keys and values. With it, attention is DeepSeek's.
    q_lora_rank: the same for the queries, which are projected directly without it.
    qk_nope_head_dim, qk_rope_head_dim, v_head_dim: there, a key's plain and rotated features, and
        a value's.
    tie_word_embeddings, pad_token_id: whether the head is the embedding; a row with no gradient.
    num_local_experts, num_experts_per_tok, dense_layers: all other layers have that many experts.
    moe_intermediate_size: an expert's inner width, by default `intermediate_size`.
    n_shared_experts: one more MLP, as wide as that many experts, that takes every token.
    router: options of TopKGate. By default it renormalises, as Mixtral's does, and its balance
        loss is "pooled".
    router_aux_loss_coef, router_z_loss_coef: the weights of that loss and the z-loss.
    dtype: of the parameters.
    """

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

    rope_scaling: Mapping[str, Any] | None = field(default=None, hash=False)
    partial_rotary_factor: float = 1.0
    rope_interleave: bool = False
    full_attention_layers: tuple[int, ...] = ()
    o_proj_bias: bool | None = None
    expert_bias: bool | None = None
    lm_head_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None
    clip_qkv: float | None = None

    kv_lora_rank: int | None = None
    q_lora_rank: int | None = None
    qk_nope_head_dim: int = 8
    qk_rope_head_dim: int = 4
    v_head_dim: int = 8

    dense_layers: tuple[int, ...] = ()
    moe_intermediate_size: int | None = None
    n_shared_experts: int | None = None
    router: Mapping[str, Any] = field(default_factory=dict, hash=False)
    router_aux_loss_coef: float = 0.0
    router_z_loss_coef: float = 0.0

    def __post_init__(self) -> None:
        if self.positions not in ("rotary", "learned"):
            raise ValueError(f'positions is {self.positions!r}, but must be "rotary" or "learned"')
        if self.qk_norm not in (None, "head", "whole"):
            raise ValueError(f'qk_norm is {self.qk_norm!r}, but must be None, "head" or "whole"')
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"{self.num_attention_heads} attention heads cannot share {self.kv_heads} key "
                "heads: num_key_value_heads must divide num_attention_heads"
            )
        if self.kv_lora_rank and (self.qk_norm or self.clip_qkv or self.positions != "rotary"):
            raise ValueError("latent attention is rotary, and has neither qk_norm nor clip_qkv")
        if self.positions == "rotary" and (self.head_size % 2 or not self.head_size):
            name = "qk_rope_head_dim" if self.kv_lora_rank else "head_dim"
            raise ValueError(f"rotary positions need an even {name}, not {self.head_size}")
        if not 0 <= self.partial_rotary_factor <= 1:
            raise ValueError(f"partial_rotary_factor is {self.partial_rotary_factor}, not a share")
        if self.sliding_window is not None and self.sliding_window < 1:
            raise ValueError(f"sliding_window is {self.sliding_window}, but must be 1 or more")
        if not -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size:
            raise ValueError(
                f"pad_token_id is {self.pad_token_id}, but vocab_size is only {self.vocab_size}"
            )
        check_scaling(self.rope_theta, self.rope_scaling)
        if self.moe_layers:
            self._check_experts()

    def _check_experts(self) -> None:
        """The gate would refuse these too, but later, and under its own names."""
        n_expert, topk, get = self.num_local_experts, self.num_experts_per_tok, self.router.get
        if topk > n_expert:
            raise ValueError(
                f"num_experts_per_tok is {topk}, but there are only {n_expert} experts"
            )
        try:
            expert_groups(
                n_expert, topk, get("n_group", 1), get("topk_group"), get("group_best", 2)
            )
        except ValueError as error:
            raise ValueError(f"with num_experts_per_tok={topk}, {error}") from None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The features of a head that positions act on."""
        if self.kv_lora_rank:
            return self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def moe_layers(self) -> list[int]:
        """The indices of the layers that have experts."""
        layers = range(self.num_hidden_layers if self.num_local_experts else 0)
        return [index for index in layers if index not in self.dense_layers]

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    def count_weights(self) -> int:
        """The elements of all matrices, known before any memory is spent on them."""
        width, heads, sparse = self.hidden_size, self.num_attention_heads, len(self.moe_layers)
        attention = 2 * width * (heads + self.kv_heads) * self.head_size
        if rank := self.kv_lora_rank:
            queries = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
            attention = (
                (self.q_lora_rank * (width + queries) if self.q_lora_rank else width * queries)
                + width * (rank + self.qk_rope_head_dim)
                + heads * (rank * self.qk_nope_head_dim + (rank + width) * self.v_head_dim)
            )
        experts = self.num_local_experts + (self.n_shared_experts or 0)
        return (
            self.vocab_size * width * (1 if self.tie_word_embeddings else 2)
            + self.num_hidden_layers * attention
            + (self.num_hidden_layers - sparse) * 3 * width * self.intermediate_size
            + sparse * width * (3 * experts * self.expert_size + self.num_local_experts)
        )
