"""Read a config.json. Each key is implemented, known to change nothing, refused, or reported."""

from __future__ import annotations

import json
import math
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from simmesh.models.config import LlamaConfig
from simmesh.models.families import COMMON, FAMILIES, Family, Options

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# Options that change the model, with the values at which they do not.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "router_jitter_noise": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "per_layer_config": ({},),
}
# Keys about generation, initialisation, storage and what a call returns.
INERT = """
    _name_or_path transformers_version dtype torch_dtype initializer_range pretraining_tp ep_size
    bos_token_id eos_token_id use_cache return_dict output_hidden_states output_attentions
    output_router_logits chunk_size_feed_forward is_encoder_decoder id2label label2id problem_type
    qk_head_dim
""".split()  # noqa: SIM905
_ROPE = ("rope_parameters", "rope_scaling", "original_max_position_embeddings")
_ABOUT_THE_FOLDER = (
    "model_type",
    "architectures",
    "auto_map",
    "quantization_config",
    "transformers_weights",
)

# The integers that need not be positive, and the limits of those that cost time to build.
_LEAST = {"pad_token_id": -math.inf, "moe_layer_end_index": -1} | dict.fromkeys(
    """max_window_layers first_k_dense_replace moe_layer_start_index num_experts n_shared_experts
    moe_num_shared_experts num_nextn_predict_layers""".split(),  # noqa: SIM905
    0,
)
_MOST = {"num_hidden_layers": 1000, "num_experts": 4096, "n_routed_experts": 4096}
# The keys that may be null, with their type when they are not.
_NULLABLE = {"clip_qkv": float, "layer_types": list, "mlp_only_layers": list} | dict.fromkeys(
    """num_key_value_heads head_dim sliding_window pad_token_id q_lora_rank
    num_nextn_predict_layers""".split(),  # noqa: SIM905
    int,
)


class ConfigFile(NamedTuple):
    given: dict[str, Any]  # as it stands in the file
    family: Family
    config: LlamaConfig
    extra_layers: int  # of multi-token prediction, which transformers does not build
    unread: list[str]  # keys that transformers does not read for this family either


def read_config(path: Path, dtype: str = "float32") -> ConfigFile:
    given = read_json(path)
    try:
        return _interpreted(given, dtype)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path.parent} is not a model folder: it has no {path.name}")
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold one JSON object")
    return found


def _interpreted(given: dict[str, Any], dtype: str) -> ConfigFile:
    family = _family_of(given)
    defaults = {**COMMON, **family.defaults}
    in_rope, scaling = _rope_of(given)
    written = given | in_rope
    for key, neutral in (NEUTRAL | dict(family.only)).items():
        if key not in defaults and written.get(key) is not None and written[key] not in neutral:
            remedy = f"only {neutral[0]!r} is" if neutral else "it is not"
            raise ValueError(f"it has {key}={written[key]!r}, but {remedy} implemented")
    values = defaults | {key: _checked(key, key, given.get(key), 1) for key in SIZES}
    spellings: dict[str, str] = {}
    for name, value in written.items():
        if (key := family.aliases.get(name, name)) not in defaults:
            continue
        if (first := spellings.setdefault(key, name)) != name and written[first] != value:
            raise ValueError(f"{first} is {written[first]!r}, but {name}, its alias, is {value!r}")
        values[key] = _checked(name, key, value, defaults[key])
    options = {f.name: values[f.name] for f in fields(LlamaConfig) if f.name in values}
    options |= family.options(SimpleNamespace(**values))
    if scaling:
        options["rope_scaling"] = _with_context(scaling, given, values["max_position_embeddings"])
    known = {*values, *family.aliases, *family.only, *NEUTRAL, *INERT, *_ROPE, *_ABOUT_THE_FOLDER}
    return ConfigFile(
        given,
        family,
        LlamaConfig(**options, dtype=dtype),
        values.get("num_nextn_predict_layers") or 0,
        [key for key, value in given.items() if key not in known and value is not None],
    )


def _family_of(given: dict[str, Any]) -> Family:
    kind, classes = given.get("model_type"), given.get("architectures")
    if kind not in tuple(FAMILIES):
        raise ValueError(
            f"it describes the architecture {kind}, but the model_type must be one of "
            f"{', '.join(FAMILIES)}"
        )
    wanted = f"{FAMILIES[kind].name}ForCausalLM"
    if classes and str(classes).lower() != str([wanted]).lower():  # once it was LLaMA
        raise ValueError(f"it has architectures={classes!r}, but only {wanted} is implemented")
    return FAMILIES[kind]


def _rope_of(given: dict[str, Any]) -> tuple[Options, Options]:
    """The keys that override the top level's, and the scaling. The older name hides the newer."""
    source = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    if not isinstance(found := given.get(source) or {}, dict):
        raise ValueError(f"it must give {source} as an object, not {found!r}")
    rope = dict(found)
    shared = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", rope.pop("type", None)) or "default"
    if kind != "default":
        return shared, rope | {"rope_type": kind}
    if unused := [key for key, value in rope.items() if value is not None]:
        raise ValueError(f"{source} has {unused[0]}, but names no rope_type that would use it")
    return shared, {}


def _with_context(scaling: Options, given: dict[str, Any], longest: int) -> Options:
    """The scaling, with the length of the context that it stretches."""
    key = "original_max_position_embeddings"
    context = given.get(key) or scaling.get(key) or longest
    if scaling["rope_type"] == "yarn" and scaling.get("factor", 1) is None:
        scaling = scaling | {"factor": longest / _checked(key, key, context, 1)}
    return scaling | {key: context}


def _checked(name: str, key: str, value: Any, default: Any) -> Any:
    """A value of the same kind as its default. `name` is the key as the file spells it."""
    if value is None and key in _NULLABLE:
        return None
    kind: Any = _NULLABLE.get(key, type(default))
    least, most = _LEAST.get(key, 1), _MOST.get(key, 2**40)
    if kind is bool and value in (None, False, True):
        return bool(value)
    if kind is float and type(value) in (int, float) and 0 <= value < 1e300:
        return float(value)
    if type(value) is kind and (kind is list or (kind is int and least <= value <= most)):
        return value
    integer = f"an integer from {least} to {most}" if key in _MOST else "an integer"
    wanted = {
        bool: "true or false",
        float: "a number of 0 or more",
        list: "a list",
        int: "a positive integer" if least == 1 and key not in _MOST else integer,
    }
    raise ValueError(f"it must give {name} as {wanted[kind]}, not {value!r}")
