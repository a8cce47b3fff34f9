"""From a live run of each stack, through the recorder, to the verdict."""

import pytest

from tests.stacks import launch


@pytest.fixture(scope="module")
def torch_dumps(tmp_path_factory):
    root = tmp_path_factory.mktemp("torch")
    launch.torch_ranks("tests/stacks/torch_worker.py", 4, root)
    return root


@pytest.fixture(scope="module")
def jax_dumps(tmp_path_factory):
    root = tmp_path_factory.mktemp("jax")
    launch.one_process(
        "tests/stacks/jax_worker.py", root, JAX_NUM_CPU_DEVICES="30", JAX_PLATFORMS="cpu"
    )
    return root


@pytest.fixture(scope="module")
def paddle_dumps(tmp_path_factory):
    root = tmp_path_factory.mktemp("paddle")
    launch.paddle_ranks("tests/stacks/paddle_worker.py", 3, root)
    return root


def first_of(report):
    first = report["tensors"][report["first"]]
    return report["status"], first["name"], first["cause"], first["mesh_dim"], first["factor"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pytorch_fsdp_with_tensor_parallelism_matches(torch_dumps, dtype):
    report = launch.check(torch_dumps / dtype, "--mesh", "dp=2,tp=2")
    assert (report["status"], report["precision"], report["only_on_ranks"]) == (0, dtype, [])
    assert report["tensors"]["1.q.out"]["placements"] == "S0,S2"
    assert report["tensors"]["grad.1.up.weight"]["placements"] == "S0/2,S0"
    names = list(report["tensors"])
    in_order = ["1.up.out", "1.out", "4.out", "loss", "grad.4.q.weight", "grad.1.q.weight"]
    assert sorted(in_order, key=names.index) == in_order
    assert not any("#" in name for name in names)  # recomputed layers are recorded once


@pytest.mark.parametrize("form", ["pickled", "checkpoint"])
def test_pytorchs_own_files_match(torch_dumps, form):
    report = launch.check(torch_dumps / form, "--mesh", "dp=2,tp=2")
    assert report["status"] == 0
    assert len(report["tensors"]) == 68


def test_pytorch_gradients_summed_in_place_of_averaged(torch_dumps):
    report = launch.check(torch_dumps / "summed", "--mesh", "dp=2,tp=2")
    assert first_of(report) == (1, "grad.5.bias", "scaled", None, 2)
    assert "dp or tp" in report["tensors"]["grad.5.bias"]["message"]


def test_jax_on_three_mesh_dims_matches(jax_dumps):
    report = launch.check(jax_dumps / "none", "--mesh", "dp=2,sp=3,tp=5")
    assert (report["status"], report["precision"]) == (0, "bfloat16")
    assert report["tensors"]["layers.0.up"]["placements"] == "S1@1,R,S1@0"


def test_jax_bias_added_before_the_psum(jax_dumps):
    report = launch.check(jax_dumps / "bias", "--mesh", "dp=2,sp=3,tp=5")
    assert first_of(report) == (1, "out.0", "addend_repeated", "tp", None)


def test_paddle_plans_match(paddle_dumps):
    report = launch.check(paddle_dumps / "plans", "--mesh", "mp=3")
    assert (report["status"], report["only_on_ranks"]) == (0, [])
    assert report["tensors"]["grad.0.up.weight"]["placements"] == "S1"


def test_paddle_data_parallel_matches(paddle_dumps):
    report = launch.check(paddle_dumps / "data", "--mesh", "dp=3")
    assert (report["status"], report["only_on_ranks"]) == (0, [])
    assert report["tensors"]["0.up.out"]["placements"] == "S0"


def test_paddle_without_the_all_reduce(paddle_dumps):
    report = launch.check(paddle_dumps / "unreduced", "--mesh", "mp=3")
    assert first_of(report) == (1, "0.down.out", "unreduced", "mp", None)
