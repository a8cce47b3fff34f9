"""Checkpoints that two ranks of each real stack saved hold the tensors that the stack had."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import simmesh as sm
from simmesh.formats import read_ranks, read_tensors
from tests.stacks.launch import paddle_ranks, torch_ranks

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    torch_ranks(HERE / "checkpoint_worker.py", 2, folder, timeout=400)
    return folder


@pytest.fixture(scope="module")
def saved_by_paddle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    paddle_ranks(HERE / "paddle_files_worker.py", 2, folder)
    return folder


def assert_holds(path, expected):
    tensors = read_tensors(path, widen=True).tensors
    for name, array in np.load(expected).items():
        np.testing.assert_array_equal(tensors[name].load(), array, name)


def assert_judged(ranks, expected, mesh, folder):
    """The checkpoint matches its tensors, and does not match once any one of them is changed."""
    arrays = dict(np.load(expected))
    assert sm.check(expected, ranks, mesh).ok
    for name, array in arrays.items():
        np.savez(folder / "wrong.npz", **arrays | {name: array + 1})
        assert sm.check(folder / "wrong.npz", ranks, mesh, precision="fp32").first.name == name


@pytest.mark.parametrize(
    "variant",
    [
        *("safetensors", "threads", "file_each", "no_collectives", "idle_rank"),
        *("hf_shards", "hf_joined", "hf_whole"),
    ],
)
def test_pytorchs_distributed_checkpoints(saved, tmp_path, variant):
    assert_holds(saved / f"dcp_{variant}", saved / f"dcp_{variant}.npz")
    assert_judged(saved / f"dcp_{variant}", saved / f"dcp_{variant}.npz", "dp=2", tmp_path)


def test_copies_that_differ_are_not_taken_for_one(saved, tmp_path):
    np.savez(tmp_path / "reference.npz", w=np.arange(12, dtype="float32").reshape(4, 3))
    assert not sm.check(tmp_path / "reference.npz", saved / "dcp_copies_differ", "dp=2").ok
    assert "different copies" in read_tensors(saved / "dcp_copies_differ").skipped["w"]


def test_dtensors_bring_their_ranks_and_their_whole_norm(saved):
    first, second = (file.tensors for file in read_ranks(saved / "dtensors").files.values())
    assert "stage" not in first and second["stage"].claim.ranks == (1,)
    assert first["backwards"].claim.ranks == (1, 0)
    for tensors in (first, second):
        assert tensors["norm"].claim.placements == ("R",)
        np.testing.assert_allclose(tensors["norm"].load(), np.linalg.norm(range(12)), 1e-6)


@pytest.mark.parametrize(
    ("name", "within", "mesh"),
    [
        ("trainer", "checkpoint-1", "dp=2"),
        ("accelerate", "", "dp=2"),
        ("sharded_tensors", "", "dp=2"),
        ("megatron_torch", "", "tp=2"),
        ("megatron_torch", "iter_0000010", "dp=2,tp=2"),
        ("megatron_dist", "", "tp=2"),
        ("deepspeed_0", "", "dp=2"),
        ("deepspeed_2", "global_step1", "dp=2"),
    ],
)
def test_the_trainers_checkpoints(saved, tmp_path, name, within, mesh):
    assert_judged(saved / name / within, saved / f"{name}.npz", mesh, tmp_path)


@pytest.mark.parametrize("name", ["trainer/checkpoint-1", "megatron_dist", "deepspeed_0"])
def test_a_checkpoint_serves_as_the_reference(saved, tmp_path, name):
    assert sm.check(shutil.copytree(saved / name, tmp_path / "copy"), saved / name, "tp=1,dp=2").ok


def test_zero_3_gives_its_flat_buffers_and_not_its_placeholders(saved):
    files = read_ranks(saved / "deepspeed_3", sm.ProcessMesh.parse("dp=2")).files
    flat = [
        file.tensors["optimizer_state_dict.fp32_flat_groups.0"].load() for file in files.values()
    ]
    weight = np.load(saved / "deepspeed_3.npz")["module.0.weight"]
    np.testing.assert_array_equal(np.concatenate([part[:6] for part in flat]), weight.ravel())
    assert "ZeRO-3" in files[0].skipped["module.0.weight"]


@pytest.mark.parametrize("variant", ["auto", "flex", "safetensors", "copies"])
def test_paddles_distributed_checkpoints(saved_by_paddle, tmp_path, variant):
    path = saved_by_paddle / f"paddle_{variant}"
    assert_holds(path, f"{path}.npz")
    assert_judged(path, f"{path}.npz", "mp=2", tmp_path)


@pytest.mark.parametrize(
    "name",
    [*(f"binary_{d}" for d in ("float32", "bfloat16", "int64", "float16")), "nested_2", "nested_4"],
)
def test_paddles_plain_files(saved_by_paddle, name):
    assert_holds(saved_by_paddle / name, saved_by_paddle / f"{name}.npz")
