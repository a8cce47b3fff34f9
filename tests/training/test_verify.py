import numpy as np
import pytest

import simmesh as sm
from simmesh.training.builtin import SCENARIOS, Options


class Scale(sm.nn.Layer):
    """x @ weight on each rank's rows, under the given claims for the gradients."""

    def __init__(self, claims=None, bias=False):
        self.weight, self.claims = sm.nn.Linear(4, 4).weight, claims

    def forward(self, x):
        return sm.local_map(lambda a, w: sm.tanh(a @ w), "S0", ["S0", "R"], self.claims)(
            x, self.weight
        )


def scenario(mesh, model, optimizer=None, batches=2):
    data = [np.random.default_rng(n).normal(size=(5, 4)).astype("f") for n in range(batches)]
    optimizer = optimizer or sm.optim.AdamW(0.01, model.parameters())
    loader = sm.shard_dataloader(data, mesh, shard_dims=0)
    return sm.Scenario(model, optimizer, loader, lambda net, x: ((net(x) - 1) ** 2).mean())


def three_layers(middle):
    return lambda mesh: scenario(mesh, sm.nn.Sequential(sm.nn.Linear(4, 4), middle(), Scale()))


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-6), ("float64", 1e-12)])
@pytest.mark.parametrize("name", ["ep", "ep-shared"])
def test_the_demo_nets_match_over_five_steps(name, dtype, rtol):
    mesh = sm.ProcessMesh.parse("ep=4")
    report = sm.verify(SCENARIOS[name].builds(Options(mesh, 5, dtype)).parallel, mesh)
    assert report.ok and len(set(report.losses)) == 5 and not report.not_compared
    np.testing.assert_allclose(report.losses, report.reference_losses, rtol=rtol)


def test_every_kind_of_tensor_is_compared_and_batches_repeat():
    report = sm.verify(three_layers(lambda: sm.nn.Dropout(0.3)), "dp=3", steps=3)
    assert report and len(report.losses) == 3
    assert [finding.name for finding in report.findings][:7] == [
        *("0", "1", "2", "output", "loss"),
        *("grad.2.weight", "grad.0.bias"),
    ]
    assert report.findings[-1].name == "weight.2.weight"


def test_an_unreduced_gradient_is_named_with_its_layer_and_ranks():
    first = sm.verify(three_layers(lambda: Scale(["S0", "R"])), "dp=2").first
    assert (first.step, first.layer, first.name) == (0, "1", "grad.1.weight")
    assert (first.cause, first.ranks) == ("unreduced", (0, 1))


def test_a_spoilt_input_gradient_is_blamed_on_the_layer_that_spoilt_it():
    class Columns(sm.nn.Layer):
        def forward(self, x):
            weight = sm.shard_tensor(np.eye(4, dtype="f") + 1, x.process_mesh, "S1")
            return sm.local_map(lambda a, w: a @ w, "S1", ["R", "S1"], ["R", None])(x, weight)

    first = sm.verify(three_layers(Columns), "mp=2").first
    assert (first.layer, first.name) == ("1", "grad.0.bias")


def test_a_bug_that_starts_late_is_found_at_its_step():
    def build(mesh):
        model = Scale()
        rate = sm.optim.LinearWarmup(0.1 * mesh.size, warmup_steps=2, end_lr=0.1)
        return scenario(mesh, model, sm.optim.SGD(rate, model.parameters()), batches=4)

    report = sm.verify(build, "dp=2")
    assert (report.first.step, report.first.name, len(report.losses)) == (2, "weight.weight", 3)


def test_a_gradient_that_is_pure_noise_raises_no_alarm():
    class Shifted(sm.nn.Layer):
        def __init__(self):
            self.linear, self.shift = sm.nn.Linear(4, 4), sm.nn.Linear(1, 1).bias

        def forward(self, x):
            return sm.softmax(self.linear(x) + self.shift)

    assert sm.verify(lambda mesh: scenario(mesh, Shifted()), "dp=3", steps=6).ok


@pytest.mark.parametrize("as_layer", [False, True])
@pytest.mark.parametrize(
    ("factor", "ok"),
    [(1, True), (1.125, False), (1.001, False), (1 + (np.arange(64, dtype="f") == 9) / 8, False)],
    ids=["right", "a large factor", "a small factor", "one element"],
)
def test_a_relu_that_rounding_switches_raises_no_alarm_and_hides_no_bug(factor, ok, as_layer):
    def build(mesh):
        rng, parallel, layer = np.random.default_rng(0), mesh.size > 1, sm.nn.ReLU()
        weight = sm.to_tensor(np.ones(64), "float32", requires_grad=True)
        x, shift = rng.normal(size=(64, 64)).astype("f"), np.zeros((64, 64), "f")
        # One input is -1e-7 on one rank, and 1e-7 in parallel.
        shift[0, 0], x[0, 0] = -1 + (1e-7 if parallel else -1e-7), 1

        def loss(_, batch):
            scaled = weight * (factor if parallel else 1)
            same_value = scaled - (scaled - weight).detach()
            return (layer if as_layer else sm.relu)(batch * same_value + shift).sum()

        batches = sm.shard_dataloader([x], mesh, shard_dims=0)
        return sm.Scenario(layer, sm.optim.SGD(0.1, [weight]), batches, loss)

    assert sm.verify(build, "dp=2").ok == ok


def test_a_reference_written_apart_sees_what_both_runs_would_share():
    def plain(activation):
        class Plain(Scale):
            def forward(self, x):
                return activation(x @ self.weight)

        return lambda mesh: scenario(mesh, Plain())

    def build(mesh):
        return scenario(mesh, Scale())

    assert sm.verify(build, "dp=2", reference=plain(sm.tanh)).ok
    assert sm.verify(build, "dp=2", reference=plain(sm.relu)).first.name == "output"


def test_first_weights_that_differ_are_a_mismatch():
    def build(mesh):
        sm.seed(mesh.size)
        return scenario(mesh, Scale())

    assert sm.verify(build, "dp=2").first.name == "initial.weight"


def test_numpys_global_generator_is_seeded_and_then_restored():
    def build(mesh):
        model = Scale()
        model.weight.set_value(np.random.rand(4, 4))  # noqa: NPY002
        return scenario(mesh, model)

    before = str(np.random.get_state())  # noqa: NPY002
    assert sm.verify(build, "dp=2").ok
    assert str(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes(dtype):
    report = sm.verify(three_layers(Scale), "dp=2", dtype=dtype)
    assert report.ok
    assert not sm.verify(three_layers(lambda: Scale(["S0", "R"])), "dp=2", dtype=dtype).ok


SHARED = Scale()


def _diverging(mesh):
    model = Scale()
    return sm.Scenario(
        model, sm.optim.SGD(1, [model.weight]), [0], lambda m, _: m.weight.sum() * np.inf
    )


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("must return sm.Scenario", lambda mesh: None),
        ("no batches", lambda mesh: scenario(mesh, Scale(), batches=0)),
        ("very same", lambda mesh: scenario(mesh, SHARED)),
        (
            "must not depend on the mesh",
            lambda m: scenario(m, sm.nn.Sequential(*(Scale() for _ in m.ranks))),
        ),
        (
            "none of the optimizer's",
            lambda m: scenario(m, Scale(), sm.optim.SGD(1, Scale().parameters())),
        ),
        ("proves nothing", _diverging),
    ],
)
def test_a_run_that_would_prove_nothing_is_refused(message, build):
    with pytest.raises(ValueError, match=message):
        sm.verify(build, "dp=2")
