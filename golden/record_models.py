"""Tiny checkpoints of every family, with transformers' logits, loss and gradients.

tests/stacks draws them afresh. As a script, this records those in models/.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

FAMILIES = """
    llama mistral qwen2 qwen3 mixtral qwen3_moe olmoe deepseek_v3 glm4_moe ernie4_5_moe
""".split()  # noqa: SIM905


def draw_config(family, seed, layers=None):
    """The keys of a config, with every option drawn at random. Windows and limits all bind."""
    rng = np.random.default_rng([FAMILIES.index(family), seed])

    def pick(*values):
        return values[rng.integers(len(values))]

    def flag():
        return pick(False, True)

    layers, heads, size = layers or pick(2, 3, 4), pick(2, 4, 6), pick(4, 8)
    yarn = {"rope_type": "yarn", "factor": pick(4.0, 40.0), "original_max_position_embeddings": 32}
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ropes = [
        yarn | {"mscale": pick(1.0, 0.7), "mscale_all_dim": pick(1.0, 0.4), "beta_fast": 4},
        {"rope_type": "default"},
        llama3 | pick({}, {"original_max_position_embeddings": 16}),
        {"rope_type": "linear", "factor": 2.5},
        yarn | pick({}, {"attention_factor": 1.3}, {"truncate": False, "beta_slow": 0.5}),
    ]
    common = {
        "vocab_size": pick(17, 24),
        "hidden_size": heads * (size if family == "olmoe" else pick(2, 4)),
        "intermediate_size": pick(6, 7),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": pick(heads, heads // 2, 1),
        "head_dim": size,
        "max_position_embeddings": 64,
        "rms_norm_eps": pick(1e-6, 1e-2),
        "rope_parameters": ropes[seed % len(ropes)] | {"rope_theta": pick(30.0, 1e4)},
        "tie_word_embeddings": flag(),
        "pad_token_id": pick(None, 3),
    }
    biased, window = {"attention_bias": flag()}, {"sliding_window": pick(1, 3, 5)}
    window_flag = window | {"use_sliding_window": seed % 3 < 2}
    kinds = [pick("full_attention", "sliding_attention") for _ in range(layers)]
    qwen = window_flag | ({"layer_types": kinds} if seed % 3 == 1 else {"max_window_layers": 1})
    experts = {"num_experts_per_tok": pick(1, 2, 3), "output_router_logits": seed % 3 < 2}
    softmax = experts | {"num_experts": pick(4, 6), "router_aux_loss_coef": 0.5}
    narrow, renormalized = {"moe_intermediate_size": pick(3, 4)}, {"norm_topk_prob": flag()}
    groups, kept = pick((4, 2), (2, 1), (3, 2), (1, 1))
    sigmoid = experts | narrow | renormalized | biased
    sigmoid |= {
        "n_routed_experts": groups * 3 if groups > 1 else 4,
        "n_group": groups,
        "topk_group": kept,
        "n_shared_experts": pick(0, 1, 2),
        "routed_scaling_factor": pick(1.0, 2.5),
        "first_k_dense_replace": pick(0, 1),
    }
    latent = {
        "num_key_value_heads": heads,
        "q_lora_rank": pick(None, 5),
        "kv_lora_rank": pick(3, 6),
        "qk_nope_head_dim": pick(3, 4),
        "qk_rope_head_dim": size,
        "v_head_dim": pick(2, 5),
        "rope_interleave": flag(),
    }
    ernie = {
        "use_bias": flag(),
        "moe_num_shared_experts": pick(0, 1, 2),
        "moe_layer_start_index": pick(0, 1),
        "moe_layer_end_index": pick(-1, 1),
        "moe_layer_interval": pick(1, 2),
        "moe_norm_min": pick(1e-12, 0.6),
    }
    sparse = {"decoder_sparse_step": pick(1, 2), "mlp_only_layers": pick([], [0], [2, 3])}
    own = {
        "llama": biased | {"mlp_bias": flag()},
        "mistral": window,
        "qwen2": qwen,
        "qwen3": qwen | biased,
        "mixtral": softmax | pick({}, window),
        "qwen3_moe": softmax | narrow | renormalized | biased | window_flag | sparse,
        "olmoe": softmax | renormalized | biased | {"clip_qkv": pick(None, 0.8)},
        "deepseek_v3": sigmoid | latent,
        "glm4_moe": sigmoid | {"use_qk_norm": flag(), "partial_rotary_factor": pick(0.5, 1.0)},
        "ernie4_5_moe": softmax | narrow | ernie,
    }
    return common | own[family]


def random_model(config):
    """Norm weights and biases are random too, and the weights large enough for all to matter."""
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        spread = 0.1 if "e_score" in name else 0.3
        tensor.normal_(float("norm" in name), spread, generator=generator)
    return model


def record(config, folder, fused=False, shape=(5, 9)):
    """Write the checkpoint, and expected.safetensors: input_ids, logits, loss and grad.<name>."""
    model = random_model(config)
    model.save_pretrained(folder, save_original_format=not fused)
    (folder / "generation_config.json").unlink(missing_ok=True)
    ids = torch.from_numpy(np.random.default_rng(0).integers(config.vocab_size, size=shape))
    output = model(input_ids=ids, labels=ids, return_dict=True)
    output.loss.backward()
    expected = {"input_ids": ids, "logits": output.logits.detach(), "loss": output.loss.detach()}
    expected = {name: tensor.numpy() for name, tensor in expected.items()}
    # Saved in place of the weights, the gradients get the file's names and shapes.
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch, save_original_format=not fused)
        gradients = load_file(Path(scratch, "model.safetensors"))
    expected |= {f"grad.{name}": g for name, g in gradients.items() if "e_score" not in name}
    save_file(expected, folder / "expected.safetensors")


def config_of(family, keys):
    return transformers.AutoConfig.for_model(family, **keys)


# Each family that has no older recording, with its seed, and whether its experts are fused.
RECORDED = {
    "qwen2": (2, False),
    "qwen3_moe": (16, True),
    "olmoe": (3, False),
    "deepseek_v3": (0, False),
    "glm4_moe": (4, True),
    "ernie4_5_moe": (1, False),
}

if __name__ == "__main__":
    for family, (seed, fused) in RECORDED.items():
        config = config_of(family, draw_config(family, seed, layers=2))
        record(config, Path(__file__).parent / "models" / family, fused, shape=(3, 9))
