"""The properties can fail: each of these faults, planted in the simulator, is caught."""

import dataclasses

import pytest
from hypothesis import Phase, given, settings

import simmesh as sm
from simmesh.comm import along
from simmesh.optim import clipping
from simmesh.tensor.dispatch import OPS
from simmesh.tensor.ops import elementwise
from simmesh.training.builtin import SCENARIOS, Options
from tests.tensor.op_cases import check_op, placed
from tests.tensor.test_reshard import chains, check_chain

pytestmark = pytest.mark.one_process


def assert_caught(strategy, check):
    search = settings(max_examples=200, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match="equal"):
        search(given(strategy)(lambda case: check(case)))()


def verify_demo():
    mesh = sm.ProcessMesh.parse("ep=2")
    return sm.verify(SCENARIOS["ep-shared"].builds(Options(mesh, steps=1)).parallel, mesh)


def test_a_skipped_all_reduce(monkeypatch):
    assert verify_demo().ok
    monkeypatch.setattr(along, "all_reduce", lambda call, blocks, *_: blocks)
    assert_caught(chains(), lambda drawn: check_chain(*drawn))
    first = verify_demo().first
    assert (first.step, first.name, first.cause) == (0, "grad.shared_expert.weight", "unreduced")


def test_a_partial_passed_through_relu(monkeypatch):
    monkeypatch.setitem(OPS, "relu", elementwise.RELU)  # a new Op registers itself
    monkeypatch.setattr(elementwise, "RELU", dataclasses.replace(elementwise.RELU, linear=[(0,)]))
    assert_caught(placed("relu"), check_op)


def test_a_replicated_parameter_counted_twice_in_the_norm(monkeypatch):
    def as_if_split(grad):
        return sm.local_map(lambda g: (g.astype(float) ** 2).sum(), "P")(grad)

    monkeypatch.setattr(clipping, "sum_of_squares", as_if_split)
    first = verify_demo().first
    assert (first.step, first.name) == (0, "clip_norm")
