"""`sm.Recorder` under each wrapper, and on tensors that are no plain arrays."""

import dataclasses

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import simmesh as sm
from simmesh.formats import read_tensors
from tests.stacks import launch


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrappers")
    launch.torch_ranks("tests/stacks/recorder_worker.py", 2, root, timeout=400)
    return root


@pytest.mark.parametrize(
    "name", ["ddp", "fsdp1", "fsdp1_original", "fsdp2", "zero1", "zero2", "zero3", "megatron"]
)
def test_the_real_gradients_are_found(dumps, name):
    right, halved = (
        sm.check(dumps / "reference.safetensors", dumps / name / side, "dp=2")
        for side in ("right", "halved")
    )
    assert right.ok, right
    assert sum(f.matches for f in right.tensors if f.role == "gradient") == 8
    assert (halved.first.role, halved.first.factor) == ("gradient", 0.5), halved


def saved(recorder, folder, **tensors):
    recorder.save(folder / "dump.safetensors", **tensors)
    file = read_tensors(folder / "dump.safetensors")
    return {name: tensor.load() for name, tensor in file.tensors.items()}


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor


class Normed(nn.BatchNorm1d):
    def forward(self, x):
        return Output(super().forward(x))


def test_inputs_buffers_and_dataclasses_are_taken(tmp_path):
    model, x = Normed(3), torch.randn(5, 3)
    recorder = sm.Recorder(model)
    model(x).hidden.square().sum().backward()
    values = saved(recorder, tmp_path)
    np.testing.assert_array_equal(values["input.0"], x)
    np.testing.assert_allclose(values["update.running_mean"], 0.1 * x.mean(0), rtol=1e-5)
    assert {"running_var", "out.hidden", "grad.weight"} <= set(values)


def test_gradients_that_are_gone_are_an_error(tmp_path):
    model = nn.Linear(3, 2)
    recorder = sm.Recorder(model)
    model(torch.ones(3)).sum().backward()
    model.zero_grad()
    with pytest.raises(ValueError, match="no parameter has a gradient"):
        saved(recorder, tmp_path)


@pytest.mark.parametrize("framework", [torch, paddle])
def test_a_sparse_gradient_is_the_dense_one(tmp_path, framework):
    table = framework.nn.Embedding(5, 2, sparse=True)
    recorder = sm.Recorder(table)
    table(getattr(framework, "to_tensor", torch.tensor)([3, 1, 3])).sum().backward()
    expected = np.repeat([[0], [1], [0], [2], [0]], 2, axis=1)
    np.testing.assert_array_equal(saved(recorder, tmp_path)["grad.weight"], expected)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_paddles_narrow_floats_keep_their_values(tmp_path, dtype):
    tensor = paddle.to_tensor([1.0, -0.5, 3.0]).astype(dtype)
    assert saved(sm.Recorder(), tmp_path, t=tensor)["t"].astype(float).tolist() == [1, -0.5, 3]
