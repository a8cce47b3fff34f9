import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.cli.main import main
from simmesh.formats import read_tensors, write_safetensors
from simmesh.models import (
    Llama,
    LlamaConfig,
    causal_lm_loss,
    llama_config,
    next_token_labels,
    valid_tokens,
)
from simmesh.testing import meshes
from tests.support import ROOT, calls

MODELS = ROOT / "golden/models"


def load(path):
    return {name: tensor.load() for name, tensor in read_tensors(path).tensors.items()}


def verify_folder(folder, flags, dump, inputs):
    return main(
        ["verify", str(folder), *flags.split(), "--inputs", str(inputs), "--dump", str(dump)]
    )


@pytest.mark.one_process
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
    ],
)
def test_logits_loss_and_gradients_are_those_of_transformers(tmp_path, name, flags):
    recorded = MODELS / name / "expected.safetensors"
    assert verify_folder(MODELS / name, flags, tmp_path, recorded) == 0
    expected, reference = load(recorded), load(tmp_path / "reference.safetensors")
    del expected["input_ids"]
    for key, array in expected.items():
        assert np.linalg.norm(reference[key] - array) <= 1e-4 * np.linalg.norm(array), key
    # The ranks' own pieces, straight against transformers.
    report = sm.check(
        recorded,
        tmp_path / "ranks",
        layout=tmp_path / "layout.toml",
        tolerance=1e-4,
        ignore=["input_ids"],
    )
    assert report.ok and {finding.name for finding in report.tensors} == set(expected)


@st.composite
def jobs(draw):
    experts = draw(st.booleans())
    mesh = draw(
        meshes(
            max_size=12, dim_names=draw(st.permutations(["dp", "mp", "pp", "ep"][: 3 + experts]))
        )
    )
    config = LlamaConfig(
        vocab_size=7,
        hidden_size=4,
        intermediate_size=5,
        num_hidden_layers=mesh.get_dim_size("pp"),
        num_key_value_heads=2,
        head_dim=2,
        positions=draw(st.sampled_from(["rotary", "learned"])),
        max_position_embeddings=3,
        attention_bias=draw(st.booleans()),
        tie_word_embeddings=draw(st.booleans()),
        num_local_experts=max(2, mesh.get_dim_size("ep")) if experts else 0,
        dtype="float64",
    )
    return (
        mesh,
        config,
        draw(st.booleans()),
        draw(st.integers(0, 3)),
        draw(st.integers(1, 3)),
        draw(st.booleans()),
    )


@settings(max_examples=settings().max_examples // 3)
@given(jobs())
def test_three_adamw_steps_equal_the_single_rank_run(job):
    mesh, config, sequence_parallel, level, micro_batches, in_two_calls = job
    rng = np.random.default_rng(0)
    batches = [(ids, next_token_labels(ids)) for ids in rng.integers(0, 7, (3, 5, 3))]
    for _, labels in batches:
        labels[rng.random(labels.shape) < 0.3] = -100

    def plain(_):
        model, rate = Llama(config), sm.optim.LinearWarmup(0.05, 2, 0.01)
        optimizer = sm.optim.AdamW(
            rate, model.parameters(), grad_clip=sm.optim.ClipGradByGlobalNorm(0.5)
        )
        return sm.Scenario(model, optimizer, batches, causal_lm_loss)

    def parallel(mesh):
        scenario = plain(mesh)
        plan = llama_config(scenario.model, mesh, sequence_parallel, level)
        if in_two_calls:
            sm.parallelize_model(scenario.model, mesh, **plan)
            sm.parallelize_optimizer(scenario.optimizer)
        else:
            sm.parallelize(scenario.model, scenario.optimizer, mesh, plan)
        data_dims = [name for name in mesh.dim_names if name in ("dp", "ep")]
        loader = sm.shard_dataloader(batches, mesh, shard_dims=data_dims)
        return sm.Scenario(
            scenario.model, scenario.optimizer, loader, causal_lm_loss, micro_batches, valid_tokens
        )

    report = sm.verify(parallel, mesh, reference=plain)
    assert report.ok, report.first
    np.testing.assert_allclose(report.losses, report.reference_losses, rtol=1e-12)
    assert len(report.losses) == 3 and not set(report.not_compared) - {"model.embed_positions"}


def activation_traffic(blocks, sequence_parallel):
    """(forward, backward) counts of the collectives that are as large as an activation."""
    model = Llama(LlamaConfig(num_hidden_layers=blocks, num_key_value_heads=2))
    sm.parallelize(model, None, "mp=2", llama_config(model, "mp=2", sequence_parallel))
    ids = np.zeros((3, 6), int)
    with sm.trace() as forward:
        loss = causal_lm_loss(model, (ids, ids))
    with sm.trace() as backward:
        loss.backward()
    counts = []
    for log in (forward, backward):
        assert all("(3, 6, 32)" in c.what for c in log.collectives if c.kind != "all_reduce")
        log.collectives = [c for c in log.collectives if "(3, 6, 32)" in c.what]
        counts.append(log.counts())
    return counts


@pytest.mark.parametrize("blocks", [1, 3])
def test_the_trace_is_the_textbooks(blocks):
    n = 2 * blocks + 1  # and one for the embedding, or the head
    assert activation_traffic(blocks, False) == [{"all_reduce": n}] * 2
    assert activation_traffic(blocks, True) == [{"all_gather": n, "reduce_scatter": n}] * 2


def test_stage_2_reduce_scatters_every_gradient():
    model = Llama(LlamaConfig())
    sm.parallelize(model, None, "dp=2", llama_config(model, "dp=2", sharding_level=2))
    ids = sm.shard_tensor(np.zeros((2, 3), int), "dp=2", "S0")
    loss = causal_lm_loss(model, (ids, ids))
    with sm.trace() as log:
        loss.backward()
    assert calls(log) == [("reduce_scatter", "dp")] * len(model.parameters())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS / "mixtral", tmp_path / "model")


@pytest.mark.one_process
def test_a_bfloat16_checkpoint_in_several_files(folder):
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


@pytest.mark.one_process
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "architecture gpt2"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 9}}, "rope scaling"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has no use for"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
        ({"intermediate_size": 25}, "needs floats of shape (25, 32)"),
        ({"rms_norm_eps": "1e-5"}, "must give rms_norm_eps as a number"),
        ({"vocab_size": None}, "must give vocab_size"),
    ],
)
def test_what_is_not_implemented_is_refused(folder, capsys, change, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    assert verify_folder(folder, "", folder / "dump", folder / "expected.safetensors") == 2
    assert message in capsys.readouterr().err
