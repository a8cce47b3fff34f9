"""The families of checkpoints: the keys that transformers reads for each, and what they mean."""
# ruff: noqa: C408 - the table reads better with keywords than with quoted keys

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace as Keys
from typing import Any, NamedTuple

Options = dict[str, Any]


class Family(NamedTuple):
    name: str  # its class is this and "ForCausalLM"
    # Its keys beyond COMMON, with transformers' defaults. A field of LlamaConfig passes as it is.
    defaults: Mapping[str, Any]
    # The other fields of LlamaConfig, from the keys.
    options: Callable[[Keys], Options] = lambda keys: {}
    # Other names for its keys.
    aliases: Mapping[str, str] = {}
    # Keys that transformers passes over, though the publisher's code reads them: with the values
    # at which the two agree.
    only: Mapping[str, tuple[object, ...]] = {}
    # Whether its publisher ships that code with the checkpoints, as an `auto_map`.
    ships_code: bool = False


COMMON: Options = dict(
    num_key_value_heads=None,
    head_dim=None,
    max_position_embeddings=2048,
    rms_norm_eps=1e-6,
    rope_theta=1e4,
    tie_word_embeddings=False,
    pad_token_id=None,
)
_WINDOW = dict(max_position_embeddings=32768, use_sliding_window=False, sliding_window=4096)
_QWEN = dict(_WINDOW, num_key_value_heads=32, max_window_layers=28, layer_types=None)
_AUX_LOSS = dict(output_router_logits=False, router_aux_loss_coef=0.001)
_SIGMOID = dict(
    attention_bias=False,
    num_experts_per_tok=8,
    n_shared_experts=1,
    norm_topk_prob=True,
    num_nextn_predict_layers=1,
)
_MTP = {"num_mtp_layers": "num_nextn_predict_layers"}
_SIGMOID_ALIASES = {"num_local_experts": "n_routed_experts", **_MTP}
_SIGMOID_ONLY = dict(scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,))


def _layers(keys: Keys, test: Callable[[int], bool]) -> tuple[int, ...]:
    return tuple(filter(test, range(keys.num_hidden_layers)))


def _qwen_window(keys: Keys) -> Options:
    window, kinds = keys.sliding_window if keys.use_sliding_window else None, keys.layer_types
    if kinds is None:
        full = _layers(keys, lambda n: n < keys.max_window_layers)
        return dict(sliding_window=window, full_attention_layers=full)
    allowed = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if len(kinds) != keys.num_hidden_layers or any(kind not in allowed for kind in kinds):
        raise ValueError(
            f"with use_sliding_window={keys.use_sliding_window} and sliding_window="
            f"{keys.sliding_window}, layer_types needs num_hidden_layers={keys.num_hidden_layers} "
            f"entries of {' or '.join(allowed)}"
        )
    full = _layers(keys, lambda n: kinds[n] == "full_attention")
    return dict(sliding_window=window, full_attention_layers=full)


def _softmax_router(keys: Keys, renormalize: bool, **router: Any) -> Options:
    return dict(
        num_local_experts=keys.num_experts,
        router=dict(router, renormalize="before_drop" if renormalize else None),
        router_aux_loss_coef=keys.router_aux_loss_coef if keys.output_router_logits else 0.0,
    )


def _sigmoid_router(keys: Keys) -> Options:
    return dict(
        num_local_experts=keys.n_routed_experts,
        dense_layers=_layers(keys, lambda n: n < keys.first_k_dense_replace),
        router=dict(
            score="sigmoid",
            renormalize="before_drop" if keys.norm_topk_prob else None,
            scale=keys.routed_scaling_factor,
            selection_bias=True,
            n_group=keys.n_group,
            topk_group=keys.topk_group,
        ),
    )


def _qwen3_moe(keys: Keys) -> Options:
    listed, step = keys.mlp_only_layers or [], keys.decoder_sparse_step
    return dict(
        _softmax_router(keys, keys.norm_topk_prob),
        dense_layers=_layers(keys, lambda n: n in listed or (n + 1) % step != 0),
        sliding_window=keys.sliding_window if keys.use_sliding_window else None,
        qk_norm="head",
    )


def _deepseek(keys: Keys) -> Options:
    if keys.head_dim not in (None, keys.qk_rope_head_dim):
        raise ValueError(
            f"head_dim is {keys.head_dim}, but must be qk_rope_head_dim={keys.qk_rope_head_dim}"
        )
    return dict(_sigmoid_router(keys), num_key_value_heads=None)  # every head has its own keys


def _ernie(keys: Keys) -> Options:
    last = keys.num_hidden_layers if keys.moe_layer_end_index == -1 else keys.moe_layer_end_index
    sparse, step = range(keys.moe_layer_start_index, last + 1), keys.moe_layer_interval
    return dict(
        _softmax_router(keys, True, selection_bias=True, min_sum=keys.moe_norm_min),
        dense_layers=_layers(keys, lambda n: n not in sparse or (n + 1) % step != 0),
        n_shared_experts=keys.moe_num_shared_experts or None,
        attention_bias=keys.use_bias,
        mlp_bias=keys.use_bias,
        lm_head_bias=keys.use_bias,
        expert_bias=False,
        rope_interleave=True,
    )


# fmt: off
FAMILIES = {
    "llama": Family("Llama", dict(attention_bias=False, mlp_bias=False)),
    "mistral": Family(
        "Mistral",
        dict(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096),
        only=dict(layer_types=()),  # with it, transformers builds another model, Ministral
    ),
    "qwen2": Family(
        "Qwen2",
        _QWEN,
        lambda keys: dict(_qwen_window(keys), attention_bias=True, o_proj_bias=False),
    ),
    "qwen3": Family(
        "Qwen3",
        dict(_QWEN, head_dim=128, attention_bias=False),
        lambda keys: dict(_qwen_window(keys), qk_norm="head"),
    ),
    "mixtral": Family(
        "Mixtral",
        dict(_AUX_LOSS, num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5,
             rope_theta=1e6, sliding_window=None, num_experts=8, num_experts_per_tok=2),
        lambda keys: _softmax_router(keys, renormalize=True),
        aliases={"num_local_experts": "num_experts"},
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        dict(_WINDOW, **_AUX_LOSS, num_key_value_heads=4, attention_bias=False, num_experts=128,
             num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=False,
             decoder_sparse_step=1, mlp_only_layers=None),
        _qwen3_moe,
        aliases={"num_local_experts": "num_experts"},
    ),
    "olmoe": Family(
        "Olmoe",
        dict(_AUX_LOSS, router_aux_loss_coef=0.01, max_position_embeddings=4096, rms_norm_eps=1e-5,
             pad_token_id=1, attention_bias=False, clip_qkv=None, num_experts=64,
             num_experts_per_tok=8, norm_topk_prob=False),
        lambda keys: dict(_softmax_router(keys, keys.norm_topk_prob), qk_norm="whole"),
        aliases={"num_local_experts": "num_experts"},
    ),
    "deepseek_v3": Family(
        "DeepseekV3",
        dict(_SIGMOID, max_position_embeddings=4096, q_lora_rank=1536, kv_lora_rank=512,
             qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, rope_interleave=True,
             first_k_dense_replace=3, n_routed_experts=256, moe_intermediate_size=2048, n_group=8,
             topk_group=4, routed_scaling_factor=2.5),
        _deepseek,
        _SIGMOID_ALIASES, _SIGMOID_ONLY, ships_code=True,
    ),
    "glm4_moe": Family(
        "Glm4Moe",
        dict(_SIGMOID, num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5,
             partial_rotary_factor=0.5, use_qk_norm=False, first_k_dense_replace=1,
             n_routed_experts=128, moe_intermediate_size=1408, n_group=1, topk_group=1,
             routed_scaling_factor=1.0),
        lambda keys: dict(
            _sigmoid_router(keys), o_proj_bias=False, qk_norm="head" if keys.use_qk_norm else None
        ),
        _SIGMOID_ALIASES, _SIGMOID_ONLY,
    ),
    "ernie4_5_moe": Family(
        "Ernie4_5_Moe",
        dict(_AUX_LOSS, num_key_value_heads=4, max_position_embeddings=131072, rms_norm_eps=1e-5,
             rope_theta=5e5, tie_word_embeddings=True, pad_token_id=0, use_bias=False,
             num_experts=64, num_experts_per_tok=6, moe_intermediate_size=1536,
             moe_num_shared_experts=2, moe_norm_min=1e-12, moe_layer_start_index=1,
             moe_layer_end_index=-1, moe_layer_interval=1, num_nextn_predict_layers=0),
        _ernie,
        aliases={"moe_num_experts": "num_experts", "moe_k": "num_experts_per_tok", **_MTP},
        only=dict(moe_gate_act=("softmax",)), ships_code=True,
    ),
}
# fmt: on
