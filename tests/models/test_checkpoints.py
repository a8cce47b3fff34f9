"""Model folders: recorded ones against transformers' results, and those that people mangle."""

import json
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import simmesh as sm
from simmesh.cli.main import main
from simmesh.formats import write_safetensors
from simmesh.models.config_file import read_config
from simmesh.models.shrink import shrink
from tests.models.folders import load, require_agreement, verify_folder
from tests.support import ROOT

pytestmark = pytest.mark.one_process

MODELS = ROOT / "golden/models"
DEEPSEEK = MODELS / "deepseek_v3_671b"
IDS = np.array([[1, 5, 0, 7, 15, 3, 2]])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", "--mesh dp=1"),
        ("llama", "--mesh dp=2,mp=2,pp=2"),
        ("llama", "--mesh mp=4,dp=3 --sequence-parallel --sharding-level 3"),
        ("llama_b", "--mesh pp=2 --micro-batches 3"),
        ("llama_b", "--mesh mp=3"),
        ("llama_b", "--mesh pp=2,dp=2,mp=4 --sequence-parallel --sharding-level 2"),
        ("mixtral", "--mesh ep=4"),
        ("mixtral", "--mesh dp=3,mp=2 --sharding-level 1"),
        ("mixtral", "--mesh dp=2,mp=2,pp=2,ep=2 --sequence-parallel --sharding-level 3"),
        ("qwen2", "--mesh cp=2,tp=2 --sequence-parallel"),
        ("qwen3_moe", "--mesh ep=2,mp=2,dp=2 --sharding-level 3 --micro-batches 2"),
        ("olmoe", "--mesh tp=2,pp=2 --micro-batches 3"),
        ("deepseek_v3", "--mesh ep=2,mp=2,cp=2"),
        ("glm4_moe", "--mesh pp=2,ep=2"),
        ("ernie4_5_moe", "--mesh pp=2,ep=2,mp=2"),
    ],
)
def test_logits_loss_and_gradients_are_those_of_transformers(tmp_path, name, flags):
    assert verify_folder(MODELS / name, flags, tmp_path) == 0
    require_agreement(MODELS / name, tmp_path)


@pytest.fixture
def changed(tmp_path_factory):
    """A copy of a recorded folder, with keys of its config changed, or left out if they are `...`,
    and its tensors passed through a function."""

    def changed(name, keys=None, tensors=None):
        folder = shutil.copytree(MODELS / name, tmp_path_factory.mktemp("copy") / "model")
        config = json.loads((folder / "config.json").read_text()) | (keys or {})
        (folder / "config.json").write_text(
            json.dumps({k: v for k, v in config.items() if v != ...})
        )
        if tensors:
            file = folder / "model.safetensors"
            write_safetensors(file, tensors({k: v.copy() for k, v in load(file).items()}))
        return folder

    return changed


def assert_same_model(folder, other):
    logits = [sm.load_pretrained(each)(IDS).numpy() for each in (folder, other)]
    np.testing.assert_array_equal(*logits)


def test_a_bfloat16_checkpoint_in_several_files(changed):
    folder = changed("mixtral")
    tensors = {
        k: v.astype(ml_dtypes.bfloat16) for k, v in load(folder / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        write_safetensors(folder / file, {k: v for k, v in tensors.items() if files[k] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    weight = sm.load_pretrained(folder).model.layers[1].mlp.experts[3].down_proj.weight.numpy()
    stored = tensors["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    np.testing.assert_array_equal(weight, stored.T.astype(np.float32), strict=True)


def fuse(tensors):
    for mlp in ("model.layers.0.block_sparse_moe", "model.layers.1.block_sparse_moe"):
        w1, w2, w3 = (
            np.stack([tensors.pop(f"{mlp}.experts.{n}.w{i}.weight") for n in range(4)])
            for i in "123"
        )
        tensors[f"{mlp}.experts.gate_up_proj"] = np.concatenate([w1, w3], axis=1)
        tensors[f"{mlp}.experts.down_proj"] = w2
    return {name.replace("block_sparse_moe", "mlp"): array for name, array in tensors.items()}


def head_alone(tensors):
    return {name.replace("model.embed_tokens", "lm_head"): a for name, a in tensors.items()}


def one_more_layer(tensors):
    return tensors | {"model.layers.2.eh_proj.weight": np.ones((2, 2), "float32")}


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("mixtral", {}, fuse),
        ("mixtral", {"num_local_experts": ..., "num_experts": 4}, None),
        ("llama", {"architectures": ["LLaMAForCausalLM"]}, None),
        ("llama_b", {}, head_alone),
        ("deepseek_v3", {"auto_map": {"AutoModel": "own.Model"}}, one_more_layer),
    ],
)
def test_other_spellings_give_the_same_model(changed, name, keys, tensors):
    assert_same_model(changed(name, keys, tensors), MODELS / name)


def test_rope_scaling_hides_rope_parameters(changed):
    both = {"rope_parameters": {"rope_theta": 50.0}, "rope_scaling": {"rope_type": "default"}}
    assert_same_model(changed("llama", both), changed("llama", {"rope_parameters": ...}))


def test_the_weights_are_those_of_the_file_that_the_config_names(changed):
    def stale(tensors):
        return {name: 2 * array for name, array in tensors.items()}

    folder = changed("llama", {"transformers_weights": "new.safetensors"}, stale)
    shutil.copy(MODELS / "llama/model.safetensors", folder / "new.safetensors")
    assert_same_model(folder, MODELS / "llama")


YARN = {"rope_type": "yarn", "factor": 2}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("mixtral", {"model_type": "gpt2"}, "architecture gpt2"),
        ("mixtral", {"model_type": []}, "architecture []"),
        ("mixtral", {"architectures": 5}, "architectures=5"),
        ("mixtral", {"rope_parameters": 5}, "rope_parameters as an object"),
        ("mixtral", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ("mixtral", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ("mixtral", {"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor=0.9"),
        ("mixtral", {"rope_scaling": YARN | {"mscale": "1"}}, "needs mscale as a"),
        ("mixtral", {"rope_scaling": YARN | {"attention_factor": []}}, "needs attention_factor as"),
        ("mixtral", {"pad_token_id": 10**6}, "pad_token_id is 1000000"),
        ("mixtral", {"rope_scaling": {"factor": 2}}, "names no rope_type"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("mixtral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("mixtral", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("mixtral", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("mixtral", {"num_experts": 8}, "num_local_experts is 4, but num_experts"),
        ("mixtral", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ("mixtral", {"num_hidden_layers": 1}, "has no use for"),
        ("mixtral", {"num_hidden_layers": 10**7}, "num_hidden_layers as an integer from 1 to"),
        ("mixtral", {"hidden_size": 10**10}, "files hold only"),
        ("mixtral", {"tie_word_embeddings": True}, "lm_head.weight"),
        ("mixtral", {"intermediate_size": 25}, "needs floats of shape (25, 32)"),
        ("mixtral", {"rms_norm_eps": "1e-5"}, "must give rms_norm_eps as a number"),
        ("mixtral", {"rms_norm_eps": np.nan}, "must give rms_norm_eps as a number"),
        ("mixtral", {"vocab_size": None}, "must give vocab_size"),
        ("mixtral", {"sliding_window": 0}, "sliding_window as a positive integer"),
        ("qwen2", {"layer_types": ["full_attention", {}]}, "layer_types needs"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5, which does not divide the"),
        ("deepseek_v3", {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 4}, "hold only 3"),
    ],
)
def test_what_is_wrong_or_not_implemented_is_refused(changed, capsys, name, keys, message):
    assert main(["verify", str(changed(name, keys))]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_without_weights_runs_on_seeded_ones_and_says_so(changed, capsys):
    folder = changed("ernie4_5_moe", {"moe_capacity": [64]})
    (folder / "model.safetensors").unlink()

    def run(seed):
        assert main(["verify", str(folder), "--mesh", "ep=2", "--seed", seed, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["scenarios"][0]

    first, again, other = map(run, "001")
    assert first["losses"] == again["losses"] != other["losses"]
    assert "random" in first["model_notes"][0] and "moe_capacity" in first["model_notes"][1]


def test_a_tokenizers_batch_is_read_and_its_mask_is_said_to_be_unused(tmp_path, capsys):
    def run(**tensors):
        np.savez(tmp_path / "batch.npz", **tensors)
        flags = ["--mesh", "dp=1", "--inputs", str(tmp_path / "batch.npz"), "--json"]
        main(["verify", str(MODELS / "qwen2"), *flags])
        report = json.loads(capsys.readouterr().out)
        return report.get("error") or report["scenarios"][0]

    bare = run(tokens=IDS.astype("uint16"))
    masked = run(**{"data.attention_mask": IDS > 0, "data.input_ids": IDS})
    assert bare["losses"] == masked["losses"] and not bare["model_notes"]
    assert "not data.attention_mask" in masked["model_notes"][0]
    assert "one tensor named input_ids" in run(attention_mask=np.ones_like(IDS))
    assert "one tensor named input_ids" in run(**{"a.input_ids": IDS, "b.input_ids": IDS})


def test_weights_that_cannot_be_used_are_not_replaced_by_random_ones(changed, capsys):
    folder = changed("llama")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert main(["verify", str(folder)]) == 2
    assert "lacks model.safetensors" in capsys.readouterr().err


def test_deepseek_v3_is_too_large_until_it_is_shrunk(tmp_path, capsys):
    assert main(["verify", str(DEEPSEEK)]) == 2
    assert "671,025,397,760 weights" in capsys.readouterr().err
    assert main(["verify", str(DEEPSEEK), "--shrink", "--mesh", "ep=3"]) == 2
    assert "256 experts, which do not divide over ep=3" in capsys.readouterr().err
    # With fewer experts for speed: tests/stacks/test_shrunk.py runs the whole config.
    keys = json.loads((DEEPSEEK / "config.json").read_text()) | {"n_routed_experts": 16}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    np.save(tmp_path / "ids.npy", [[0, 129279, 5000]])
    flags = ["--shrink", "--mesh", "ep=2,pp=2", "--inputs", str(tmp_path / "ids.npy")]
    assert main(["verify", str(tmp_path), *flags]) == 0
    assert "shrunk from 61 layers" in (out := capsys.readouterr().out) and "modulo 96" in out


@pytest.mark.parametrize("mesh", ["dp=2,mp=2,pp=2", "dp=5,tp=3,pp=4", "mp=8,pp=16", "dp=7"])
def test_shrinking_keeps_the_structure_and_the_remainders(mesh):
    real = read_config(DEEPSEEK / "config.json").config
    real = replace(real, sliding_window=4096, full_attention_layers=tuple(range(50)))
    small, mesh = shrink(real, mesh), sm.ProcessMesh.parse(mesh)
    sizes = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    stages = sizes.pop("pp", 1)
    assert stages <= small.num_hidden_layers < 2 * stages + 3
    assert small.num_hidden_layers % stages == 61 % stages
    for name in ("vocab_size", "hidden_size", "expert_size", "kv_lora_rank", "v_head_dim"):
        assert getattr(small, name) <= 128
        assert all(getattr(small, name) % n == getattr(real, name) % n for n in sizes.values())
    kinds = [(n in small.moe_layers, small.window_of(n)) for n in range(small.num_hidden_layers)]
    assert list(dict.fromkeys(kinds)) == [(False, None), (True, None), (True, 6)]
    for name in ("num_attention_heads", "num_local_experts", "router", "rope_scaling"):
        assert getattr(small, name) == getattr(real, name)


@pytest.mark.parametrize("name", ["llama_b", "mixtral", "deepseek_v3", "glm4_moe"])
def test_the_count_of_weights_is_that_of_the_files(name):
    matrices = [a.size for a in load(MODELS / name / "model.safetensors").values() if a.ndim > 1]
    assert read_config(MODELS / name / "config.json").config.count_weights() == sum(matrices)
