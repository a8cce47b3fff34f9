"""A right scenario passes, and the same one with a bug fails where the bug is."""

import itertools

import numpy as np
import pytest

import simmesh as sm
from benchmarks.verify_verdicts import PRECISIONS, report_on
from tests.training.scenarios import CASES, build_of

# These replay something that not every process holds, so they run under mpirun too.
SPREAD_OUT = ("own_gate", "choice_in_numpy", "rank_collectives", "running_mean", "master_weights")
RUNS = [
    pytest.param(name, dtype, marks=() if is_spread else pytest.mark.one_process)
    for name in CASES
    for dtype, is_spread in (("float32", False), ("bfloat16", name in SPREAD_OUT))
]


@pytest.mark.parametrize(("name", "dtype"), RUNS)
def test_a_users_scenario(name, dtype):
    scenario, mesh, first = CASES[name]
    right = sm.verify(build_of(scenario), mesh, dtype=dtype)
    assert right.ok, right
    assert len(right.undecided) <= 1 and not right.coverage.needed_plans
    wrong = sm.verify(build_of(scenario, bug=True), mesh, dtype=dtype)
    assert not wrong.ok and wrong.first.name.startswith(first), wrong


@pytest.mark.one_process
@pytest.mark.parametrize("precision", PRECISIONS)
def test_random_nets(precision):
    assert report_on(precision, 6).ok
    for fault in PRECISIONS[precision][2]:
        assert not report_on(precision, 1, fault).ok, fault


@pytest.mark.one_process
def test_an_expert_without_rows_offers_no_choice_to_follow():
    assert report_on("autocast", 42).ok


@pytest.mark.parametrize("late_bug", [False, True])
def test_a_loss_that_advances_an_iterator_keeps_the_runs_in_step(late_bug):
    def build(mesh):
        model = sm.nn.Sequential(*(sm.nn.Linear(8, 8) for _ in range(12)))
        plan = {str(n): sm.RowWiseParallel() for n in range(12)}
        calls = itertools.count(1)
        sm.parallelize_model(model, mesh, mp_config={"parallelize_plan": plan})
        batches = list(np.random.default_rng(0).standard_normal((3, 32, 8), np.float32))

        def loss(model, x):
            warm_up = next(calls)
            factor = 2 if late_bug and warm_up > 2 and mesh.size > 1 else 1
            return (model(x) ** 2).mean() * warm_up * factor

        return sm.Scenario(model, sm.optim.SGD(0.1, model.parameters()), batches, loss)

    report = sm.verify(build, "mp=4", dtype="bfloat16")
    assert report.coverage.repeats is False
    assert (report.ok, len(report.losses)) == ((False, 2) if late_bug else (True, 3))
