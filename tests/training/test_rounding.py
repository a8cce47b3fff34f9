"""Rounding raises no alarm, and hides no bug."""

from functools import partial

import numpy as np
import pytest

import simmesh as sm
from simmesh import nn
from tests.training.scenarios import WIDTH, Function, job, megatron, mlp, mse, normal

pytestmark = pytest.mark.one_process

CHOICES = {
    "relu": lambda x: sm.relu(x),
    "abs": lambda x: abs(x),
    "maximum": lambda x: sm.maximum(x, 0),
    "less": lambda x: sm.where(x > 0, x + 1, x),
    "top_indices": lambda x: x * sm.stack([x, 0 * x]).argmax(0),
}


def across_zero(choose, gap):
    """One element is -gap on one rank, and +gap in parallel."""

    def build(mesh):
        x = normal(0, 8, WIDTH)
        x[0, 0] = gap if mesh.size > 1 else -gap
        weight = sm.to_tensor(np.zeros(WIDTH, "f"), requires_grad=True)
        batches = sm.shard_dataloader([x], mesh, shard_dims="dp")
        optimizer = sm.optim.SGD(0.1, [weight])
        return sm.Scenario(None, optimizer, batches, lambda _, x: choose(x + weight).sum() ** 2)

    return build


@pytest.mark.parametrize("op", CHOICES)
def test_a_close_choice_is_followed_and_a_far_one_is_not(op):
    close = sm.verify(across_zero(CHOICES[op], 1e-7), "dp=2")
    assert close.ok and close.coverage.choices == {op: 1} and close.coverage.measured_steps == 1
    far = sm.verify(across_zero(CHOICES[op], 1e-3), "dp=2")
    assert not far.ok and not far.coverage.choices


def test_a_step_within_the_tight_limits_is_run_once():
    calls = []

    def build(mesh):
        def loss(model, x):
            calls.append(mesh.size)
            return mse(model, x)

        return job(mesh, mlp(), megatron(), loss=loss)

    assert sm.verify(build, "dp=2,mp=2").coverage.measured_steps == 0
    assert calls == [4, 1, 4, 1]


def test_a_step_that_is_run_again_changes_the_models_state_once():
    class Noisy(nn.Layer):
        def __init__(self):
            self.calls, self.generator = 0, np.random.default_rng(0)

        def forward(self, x):
            self.calls += 1
            return self.calls * x * self.generator.normal(size=x.shape).astype(x.dtype)

    layers = []

    def build(mesh):
        layers.append(Noisy())
        return job(mesh, nn.Sequential(mlp(), layers[-1], mlp(nn.ReLU)), megatron("0."))

    report = sm.verify(build, "dp=2,mp=4", dtype="bfloat16")
    assert report.ok and report.coverage.measured_steps == 2
    assert [layer.calls for layer in layers] == [2, 2]


def test_the_rounding_of_the_ranks_terms_counts_where_their_sum_is_small():
    def build(mesh):
        plan = {"0": sm.RowWiseParallel()}
        model = nn.Sequential(nn.Linear(32, 12), Function(lambda y: 6 * sm.tanh(16 * y)))
        return job(mesh, model, plan, loss=lambda net, x: net(x).var(), shape=(64, 32))

    assert sm.verify(build, "dp=1,mp=4", dtype="bfloat16").ok


@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_bfloat16_product_in_a_float32_model(factor):
    class Autocast(nn.Layer):
        def __init__(self, factor):
            self.down, self.factor = nn.Linear(WIDTH, WIDTH, bias=False), factor

        def forward(self, x):
            product = x.astype("bfloat16") @ self.down.weight.astype("bfloat16")
            return self.factor * product.astype("float32")

    def build(mesh):
        return job(mesh, Autocast(factor if mesh.size > 1 else 1), {"down": sm.RowWiseParallel()})

    assert sm.verify(build, "dp=2,mp=2").ok == (factor == 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_optimizer_that_computes_in_bfloat16(dtype):
    class Whitening(sm.optim.Optimizer):
        def update(self, parameter, weight, grad):
            narrow = grad.astype("bfloat16")
            return weight - self.get_lr() * (narrow @ narrow.T @ narrow).astype(weight.dtype)

    def build(rate, mesh):
        model = mlp()
        optimizer = Whitening(rate if mesh.size > 1 else 1, [model[0].weight])
        return job(mesh, model, megatron(), optimizer)

    assert sm.verify(partial(build, 1), "dp=2,mp=2", dtype=dtype).ok
    assert sm.verify(partial(build, 1.2), "dp=2,mp=2", dtype=dtype).first.name == "weight.0.weight"


def test_a_narrower_parallel_run_passes_only_if_that_is_allowed():
    def build(mesh):
        narrow = Function(lambda x: x.astype("bfloat16").astype("float32") if mesh.size > 1 else x)
        return job(mesh, nn.Sequential(mlp(), narrow))

    assert sm.verify(build, "dp=2").first.name == "1"
    assert sm.verify(build, "dp=2", precision="bf16").ok


def test_gradients_that_underflow_are_undecided():
    def build(mesh):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(16)))
        for layer in model:
            layer.weight.set_value(layer.weight.numpy() / 1000)
        return job(mesh, model, {".*": sm.RowWiseParallel()})

    report = sm.verify(build, "dp=2,mp=2")
    assert report.ok and "grad.2.bias" in report.undecided
    assert "grad.4.bias" not in report.undecided and report.coverage.measured_steps == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_that_only_the_reference_rounds_to_zero_is_no_mismatch(dtype):
    def build(mesh):
        weight = sm.to_tensor(np.ones(2), dtype, requires_grad=True)
        terms = np.array([1e-9, -1e-9, 0.7, -0.7], dtype)[:, None]
        batch = sm.shard_tensor(terms[[0, 2, 3, 1]] if mesh.size > 2 else terms, mesh, "S0")
        return sm.Scenario(
            None, sm.optim.SGD(1, [weight]), [batch], lambda _, x: (x * weight).sum() + 1
        )

    report = sm.verify(build, "dp=4")
    assert report.ok and report.undecided == ["grad.parameters.0"]
