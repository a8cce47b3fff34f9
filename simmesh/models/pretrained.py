"""Read a Hugging Face folder of Llama or Mixtral: config.json and safetensors."""

from __future__ import annotations

import json
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.comm.reductions import is_float
from simmesh.formats import Stored, read_tensors
from simmesh.models.llama import Llama, LlamaConfig
from simmesh.nn.basic import without_first_weights
from simmesh.tensor.distarray import DistArray

# What transformers takes when config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"rms_norm_eps": 1e-6, "rope_theta": 1e4},
    "mixtral": {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
    },
}
# Keys that transformers reads for the other architecture only, and our own.
_UNREAD = {
    "llama": ("num_local_experts", "num_experts_per_tok", "sliding_window", "positions", "dtype"),
    "mixtral": ("attention_bias", "mlp_bias", "positions", "dtype"),
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_OPTIONAL = ("num_key_value_heads", "head_dim", "sliding_window", "pad_token_id")
# Options that change the model, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "router_jitter_noise": (0,),
    "output_router_logits": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_type": ("default",),
    "is_causal": (True,),
    "quantization_config": (),
    "auto_map": (),
}
_EXPERT_WEIGHTS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def load_pretrained(folder: str | os.PathLike[str], dtype: str = "float32") -> Llama:
    """The checkpoint's model, computing in `dtype`. Whatever is not implemented is refused."""
    folder = Path(folder)
    config = read_config(folder / "config.json", dtype)
    stored = _tensors(folder)
    with without_first_weights():
        model = Llama(config)
    parameters = {checkpoint_name(name): p for name, p in model.named_parameters()}
    if absent := [name for name in parameters if name not in stored]:
        raise ValueError(f"{folder} lacks the tensor {absent[0]} ({len(absent)} are missing)")
    for name in stored.keys() - parameters.keys():
        twin = stored["model.embed_tokens.weight"] if name == "lm_head.weight" else None
        if not name.endswith("inv_freq") and not (
            twin and np.array_equal(twin.load(), stored[name].load())
        ):
            raise ValueError(
                f"{folder} has the tensor {name}, which its config.json has no use for"
            )
    for name, parameter in parameters.items():
        flip, entry = is_transposed(name, parameter.ndim), stored[name]
        shape = parameter.shape[::-1] if flip else parameter.shape
        if entry.shape != shape or not is_float(entry.dtype):
            raise ValueError(
                f"{name} in {folder} is {entry.dtype} {entry.shape}, but config.json needs floats "
                f"of shape {shape}"
            )
        array = entry.load().T if flip else entry.load()
        parameter.value = DistArray.without_mesh(array.astype(parameter.dtype, order="C"))
    return model


def checkpoint_name(name: str) -> str:
    """A parameter's name in the files."""
    name = name.replace(".mlp.gate.gate.", ".block_sparse_moe.gate.")
    return re.sub(
        r"\.mlp\.experts\.(\d+)\.(\w+)",
        lambda found: f".block_sparse_moe.experts.{found[1]}.{_EXPERT_WEIGHTS[found[2]]}",
        name,
    )


def is_transposed(name: str, ndim: int) -> bool:
    """The files hold a Linear's weight as [out, in]."""
    return ndim == 2 and "embed_" not in name


def read_config(path: Path, dtype: str) -> LlamaConfig:
    given = _read_json(path)
    kind = given.get("model_type")
    classes = given.get("architectures") or [f"{str(kind).title()}ForCausalLM"]
    if kind not in tuple(_DEFAULTS) or classes != [f"{kind.title()}ForCausalLM"]:
        raise ValueError(
            f"{path} describes the architecture {kind} ({classes[0]}), but only LlamaForCausalLM "
            "and MixtralForCausalLM are implemented"
        )
    for source in ("rope_parameters", "rope_scaling"):
        rope = dict(given.get(source) or {})
        rope_type = rope.pop("rope_type", None) or rope.pop("type", None) or "default"
        if rope_type != "default" or set(rope) - {"rope_theta", "partial_rotary_factor", "type"}:
            raise ValueError(f"{path} has {source} {given[source]}: no rope scaling is implemented")
        given |= rope
    for key, neutral in _NEUTRAL.items():
        if given.get(key) is not None and given[key] not in neutral:
            remedy = f"only {neutral[0]!r} is" if neutral else "it is not"
            raise ValueError(f"{path} has {key}={given[key]!r}, but {remedy} implemented")
    for key in _SIZES:
        if type(given.get(key)) is not int or given[key] < 1:
            raise ValueError(
                f"{path} must give {key} as a positive integer, not {given.get(key)!r}"
            )
    known = {field.name for field in fields(LlamaConfig)} - set(_UNREAD[kind])
    options = _DEFAULTS[kind] | {key: value for key, value in given.items() if key in known}
    for key, value in options.items():
        if not isinstance(value, int | float) and not (value is None and key in _OPTIONAL):
            raise ValueError(f"{path} must give {key} as a number or a boolean, not {value!r}")
    return LlamaConfig(**options, dtype=dtype)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(f"{path.parent} is not a model folder: it has no {path.name}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold one JSON object")
    return found


def _tensors(folder: Path) -> dict[str, Stored]:
    index, names = folder / "model.safetensors.index.json", ["model.safetensors"]
    if not (folder / names[0]).exists() and index.exists():
        names = sorted(set(_read_json(index).get("weight_map", {}).values()))
    for name in names:
        if not (folder / name).is_file():
            raise ValueError(f"{folder} lacks {name}: the weights must be in safetensors files")
    return {key: t for name in names for key, t in read_tensors(folder / name).tensors.items()}
