"""What `verify` compares, what it says of that, and what it refuses."""

import json

import pytest

import simmesh as sm
from simmesh import nn
from simmesh.cli.main import main
from simmesh.formats.safetensors import read_safetensors
from simmesh.formats.spans import Span
from tests.training.scenarios import CASES, WIDTH, Function, build_of, job, megatron, mlp, mse

pytestmark = pytest.mark.one_process


class Idle(sm.optim.AdamW):
    def step(self):
        pass


CLIP = sm.optim.ClipGradByGlobalNorm
OPTIMIZERS = {
    "right": lambda p: sm.optim.AdamW(1e-3, p),
    "idle": lambda p: Idle(1e-3, p),
    "fast": lambda p: sm.optim.AdamW(2e-3, p),
    "clipped": lambda p: sm.optim.AdamW(1e-3, p, grad_clip=CLIP(0.01)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_are_compared(name, dtype):
    def build(mesh):
        model = mlp()
        optimizer = OPTIMIZERS[name if mesh.size > 1 else "right"](model.parameters())
        return job(mesh, model, megatron(), optimizer)

    first = sm.verify(build, "dp=2,mp=2", steps=1, dtype=dtype).first
    assert (first and first.cause) == (None if name == "right" else "wrong_update")


@pytest.mark.parametrize("guarded", [True, False])
def test_a_plan_is_held_to_the_model_without_it(guarded):
    def build(mesh):
        mixing = Function(lambda x: sm.softmax(x @ x.swapaxes(1, 2)) @ x)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), mixing, nn.Linear(WIDTH, WIDTH))
        plan = {"0": sm.SequenceParallelBegin(), "2": sm.SequenceParallelEnd()}
        plan |= {"1": sm.SequenceParallelDisable()} if guarded else {}
        return job(mesh, model, plan, shape=(4, 6, WIDTH))

    first = sm.verify(build, "dp=2,mp=2").first
    assert (first and first.name) == (None if guarded else "1")
    assert sm.verify(build, "dp=2,mp=2", reference=build).ok


def test_frozen_weights_take_the_dtype_and_count_as_memory():
    report = sm.verify(build_of(CASES["frozen_weights"][0]), "dp=2,mp=1", dtype="bfloat16")
    assert report.memory["parameters"] == dict.fromkeys([0, 1], 2 * 32 * WIDTH + 32 + WIDTH)
    assert str(report.coverage) == "4 parameters, 4 activations, 3 gradients, 3 updates on 2 ranks"


def test_a_mesh_that_is_not_used_is_refused_and_an_idle_dim_is_noted():
    with pytest.raises(ValueError, match="splits nothing"):
        sm.verify(lambda mesh: job(mesh, mlp(), dims=None), "dp=2,mp=2")
    report = sm.verify(lambda mesh: job(mesh, mlp()), "dp=2,mp=2")
    assert report.ok and report.notes == ["Nothing was split along mesh dim mp."]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gradients_that_are_all_nan_are_refused():
    def loss(model, x):
        return mse(model, x) + sm.sqrt((0 * model(x)).sum())

    with pytest.raises(ValueError, match="NaN or infinite"):
        sm.verify(lambda mesh: job(mesh, mlp(), loss=loss), "dp=2")


SCENARIO = """
from simmesh.formats.safetensors import read_safetensors
from simmesh.formats.spans import Span
from tests.training.scenarios import build_of, running_mean
MESH, build = "dp=2,mp=2", build_of(running_mean)
"""


def test_every_output_says_what_was_covered(tmp_path, capsys):
    file, page = tmp_path / "scenario.py", tmp_path / "page.html"
    file.write_text(SCENARIO)
    assert main(["verify", str(file), "--html", str(page)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    compared = "4 parameters, 1 buffer, 6 activations, 3 gradients"
    assert compared in text and text.endswith("(1 process); 1 undecided")
    assert compared in page.read_text() and "rounding: tensor grad.0.2.bias" in page.read_text()

    assert main(["verify", str(file), "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["scenarios"]
    coverage = result["coverage"]
    assert (coverage["gradients"], coverage["ranks"], coverage["steps"]) == (3, [0, 1, 2, 3], 2)
    assert result["undecided"] == ["grad.0.2.bias"] and result["notes"]
    assert coverage["measured_steps"] == 1  # the second step knows that gradient's noise


def test_a_dump_has_roles_that_no_name_changes(tmp_path):
    def build(mesh):
        model = nn.Layer()
        model.grad = mlp()
        return job(mesh, model, megatron("grad."), loss=lambda net, x: mse(net.grad, x))

    sm.verify(build, "dp=2,mp=2", dump=tmp_path)
    for file in ("reference", "ranks/rank3"):
        origins = read_safetensors(Span.of(tmp_path / f"{file}.safetensors")).notes.origins
        roles = [origins[name].role for name in ("grad.0", "loss", "grad.grad.0.weight")]
        assert roles == ["activation", "loss", "gradient"]
        assert origins["grad.grad.0.weight"].of == "grad.0.weight"
