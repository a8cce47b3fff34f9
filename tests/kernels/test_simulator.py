"""The simulator on CuPy arrays. Under mpirun, blocks also cross processes through the host."""

import json
import sys
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernels_cupy
import simmesh as sm
from simmesh.cli.main import main
from simmesh.moe import routing
from simmesh.moe.capacity import drop_by_position, drop_by_score
from tests.kernels.harness.streams import waits
from tests.moe.cases import GATES, check_against_the_loop, edge_cases, moe_cases
from tests.support import distribute, put_together
from tests.tensor.op_cases import OP_CASES, check_op, placed
from tests.tensor.test_reshard import chains

FEW = settings(max_examples=settings().max_examples // 10)


@pytest.mark.one_process  # the reshards and layers below take blocks across processes
@pytest.mark.parametrize("name", OP_CASES)
@FEW
@given(data=st.data())
def test_ops_stay_on_the_device_and_equal_numpy(cupy, name, data):
    check_op(data.draw(placed(name)), cupy)


@given(chains())
def test_reshards_stay_on_the_device(cupy, drawn):
    case, chain = drawn
    tensor = distribute(*case, xp=cupy)
    for mesh, placements in chain:
        tensor = sm.reshard(tensor, mesh, placements)
        assert all(isinstance(block, cupy.ndarray) for block in tensor.value.blocks.arrays)
    np.testing.assert_array_equal(put_together(tensor), case.array)


def test_a_host_parameter_gets_its_gradient_on_the_host(cupy):
    layer = sm.nn.Linear(2, 1)
    y = layer(sm.shard_tensor(cupy.ones((3, 2), np.float32), "dp=2", "S0"))
    y.sum().backward()
    assert (y.device, layer.bias.grad.device, layer.bias.grad.item()) == ("cuda", "cpu", 3)


@pytest.mark.parametrize("kind", GATES)
@FEW
@given(data=st.data())
def test_moe_layers_equal_a_loop_over_tokens(cupy, kind, data):
    edges = [case for case, _ in edge_cases(kind)]
    check_against_the_loop(data.draw(moe_cases(kind) | st.sampled_from(edges)), cupy)


@pytest.mark.one_process
@pytest.mark.parametrize("n_group", [1, 3])
@pytest.mark.parametrize("placements", ["R, R", "S0, S1", "S1, S1"])
def test_capacities_are_applied_without_leaving_the_device(cupy, placements, n_group):
    rng = np.random.default_rng(0)
    scores, ids = routing.topk(rng.integers(4, size=(3, 7, 5)).astype(ml_dtypes.bfloat16), 2)
    capacity = rng.integers(9 // n_group, size=(n_group, 5))
    by_position, by_score = [], []
    groups = (array.reshape(n_group, -1) for array in (ids, scores))
    for chosen, bids, room in zip(*groups, capacity, strict=True):
        by_position += routing.prune_gate_by_capacity(chosen, room, 5, 1).tolist()
        by_score += routing.prune_gate_by_score(chosen, bids, room).tolist()
    ids, scores = (sm.shard_tensor(cupy.asarray(x), "dp=2,ep=3", placements) for x in (ids, scores))
    fetched = waits["get"]  # only the harness counts these
    results = drop_by_position(ids, capacity), drop_by_score(ids, scores, capacity)
    assert waits["get"] == fetched
    assert [result.numpy().ravel().tolist() for result in results] == [by_position, by_score]


@pytest.mark.one_process
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_scenarios_pass_through_the_kernels(cupy, monkeypatch, capsys, dtype):
    launched = Counter()

    def counting(name, kernel):
        return lambda *args, **options: launched.update([name]) or kernel(*args, **options)

    for name in routing.__all__:
        monkeypatch.setattr(kernels_cupy, name, counting(name, getattr(kernels_cupy, name)))
    names = ["moe-naive", "moe-gshard", "moe-switch", "moe-topk", "ep-shared", "deepseek"]
    status = main(
        ["verify", *names, "--device", "cuda", "--dtype", dtype, "--steps", "1", "--json"]
    )
    assert status == 0, capsys.readouterr()
    assert len(json.loads(capsys.readouterr().out)["scenarios"]) == len(names)
    # group_by_expert does assign_pos's work, autograd the gate's gradient, and no scenario need pad
    # or drop by score.
    optional = {"assign_pos", "group_padded", "prune_gate_by_score", "topk_gate_grad"}
    assert set(launched) >= set(routing.__all__) - optional


@pytest.mark.one_process
def test_without_cupy_or_a_gpu_nothing_falls_back_to_numpy(cupy, monkeypatch, capsys):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    assert main(["verify", "--device", "cuda"]) == 2
    assert "needs a GPU" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["verify", "--device", "cuda"]) == 2
    assert "needs CuPy" in capsys.readouterr().err
