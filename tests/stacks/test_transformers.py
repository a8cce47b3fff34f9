"""Every family against live transformers, on random tiny configs and random meshes."""

import dataclasses
import json
import os

import numpy as np
import pytest
import torch
import transformers

from golden.record_models import FAMILIES, config_of, draw_config, random_model, record
from simmesh.models import causal_lm_loss, config_file, families, next_token_labels
from simmesh.models.pretrained import Checkpoint
from tests.models.folders import require_agreement, verify_folder, worst_error

SEEDS = int(os.environ.get("SIMMESH_MODEL_SEEDS", 5))


def draw_flags(config, seed):
    """A mesh of up to 24 ranks that the model can fill, and any of the plan's options."""
    rng = np.random.default_rng([len(config.model_type), seed])
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", 2)
    choices = {
        "dp": [2, 3],
        rng.choice(["mp", "tp"]): [2, 3],
        "cp": [2, 4],
        "pp": range(2, config.num_hidden_layers + 1),
        "ep": [n for n in (2, 3, 4) if experts % n == 0],
    }
    sizes = {}
    for dim in rng.permutation(list(choices)):
        size = rng.choice(choices[dim])
        if size * np.prod([*sizes.values(), 1]) <= 24:
            sizes[dim] = size
    flags = f"--mesh {','.join(f'{dim}={size}' for dim, size in sizes.items())}"
    flags += f" --micro-batches {rng.integers(1, 4)}"
    flags += f" --sharding-level {rng.integers(4)}" if "dp" in sizes else ""
    return flags + " --sequence-parallel" * bool({"mp", "tp"} & set(sizes) and rng.integers(2))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_every_gradient(tmp_path, record_property, family, seed):
    config = config_of(family, draw_config(family, seed))
    record(config, tmp_path, fused=seed % 2)
    assert verify_folder(tmp_path, draw_flags(config, seed), tmp_path / "dump") == 0
    record_property("error", require_agreement(tmp_path, tmp_path / "dump"))


def other_values(key, value):
    """Values other than this one, of which some should make a config that transformers takes."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2, value + 1, value - 1] if value else [1, 0.5]
    by_name = {
        "hidden_act": ["gelu"],
        "layer_types": [["sliding_attention", "full_attention"]],
        "mlp_only_layers": [[0]],
        "rope_parameters": [{"rope_type": "dynamic", "factor": 2.0, "rope_theta": 50.0}],
        "rope_scaling": [{"type": "yarn", "factor": 3.0}],
        "dtype": ["float64"],
        "architectures": [["LlamaForSequenceClassification"]],
        "transformers_version": ["4.0.0"],
        "problem_type": ["regression"],
        "id2label": [{"0": "a", "1": "b"}],
        "label2id": [{"a": 0}],
    }
    return by_name.get(key, [2, 2.0, True])


# Keys that transformers reads without declaring them.
UNDECLARED = {
    "head_dim": 8,
    "rope_theta": 70.0,
    "rope_scaling": None,
    "original_max_position_embeddings": 8,
    "partial_rotary_factor": 0.25,
    "is_causal": True,
    "sliding_window": 2,
    "layer_types": None,
}
IDS = np.random.default_rng(0).integers(6, size=(2, 9))


def their_results(folder, keys):
    """Save a model of this config.json, or return None if transformers cannot run it."""
    (folder / "config.json").write_text(json.dumps(keys))
    try:
        model = random_model(transformers.AutoConfig.from_pretrained(folder)).float()
        output = model(torch.tensor(IDS), labels=torch.tensor(IDS), return_dict=True)
        output.loss.backward()
        model.save_pretrained(folder)
    except Exception:
        return None
    (folder / "config.json").write_text(json.dumps(keys))
    results = {"logits": output.logits, "loss": output.loss}
    results["embedding"] = model.model.embed_tokens.weight.grad
    return {name: tensor.detach().numpy() for name, tensor in results.items()}


def our_results(folder):
    model = Checkpoint(folder, "float32").load()
    loss = causal_lm_loss(model, (IDS, next_token_labels(IDS)))
    loss.backward()
    results = {
        "logits": model(IDS),
        "loss": loss,
        "embedding": model.model.embed_tokens.weight.grad,
    }
    return {name: tensor.numpy() for name, tensor in results.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_that_transformers_has_is_implemented_or_refused_by_name(tmp_path, family):
    config = config_of(family, draw_config(family, 0, layers=2))
    base = json.loads(config.to_json_string(use_diff=False))
    declared = [field.name for field in dataclasses.fields(config)]
    compared = []
    for key in dict.fromkeys([*declared, *config.attribute_map, *UNDECLARED]):
        # An alias takes the place of the key that it stands for.
        same = {key, config.attribute_map.get(key)}
        same |= {alias for alias, target in config.attribute_map.items() if target == key}
        others = {name: value for name, value in base.items() if name not in same}
        for value in other_values(key, getattr(config, key, UNDECLARED.get(key))):
            if theirs := their_results(tmp_path, others | {key: value}):
                break
        try:
            unread = Checkpoint(tmp_path, "float32").file.unread
            assert key not in declared or key not in unread
            if not theirs:
                continue  # transformers runs this config with no other value
            ours = our_results(tmp_path)
        except ValueError as refusal:
            assert key in str(refusal) or "rope_type" in str(refusal)
            continue
        assert worst_error(theirs, ours)[0] <= 1e-4, (key, value)
        compared.append(key)
    assert len(compared) > 0.7 * len(declared)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_is_left_out_has_the_default_of_transformers(tmp_path, family):
    full = json.loads(config_of(family, {}).to_json_string(use_diff=False))
    bare = {key: full[key] for key in ("model_type", *config_file.SIZES)}
    configs = []
    for keys in full, bare:
        (tmp_path / "config.json").write_text(json.dumps(keys))
        config = config_file.read_config(tmp_path / "config.json").config
        windows = [config.window_of(n) for n in range(config.num_hidden_layers)]
        resolved = {"head_dim": config.head_size, "num_key_value_heads": config.kv_heads}
        configs.append((dataclasses.replace(config, **resolved, full_attention_layers=()), windows))
    assert configs[0] == configs[1]
    # Some defaults, such as a window that is switched off, do not show in the model.
    table = families.FAMILIES[family]
    declared = {field.name: field.default for field in dataclasses.fields(config_of(family, {}))}
    for name, default in declared.items():
        key = table.aliases.get(name, name)
        assert (table.defaults.get(key, default) or None) == (default or None), name
