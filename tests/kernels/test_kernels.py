"""Every kernel against the NumPy reference, in shuffled thread order or on a real GPU."""

import inspect
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernels_cupy
from kernels_cupy import grouping
from simmesh.moe import routing
from tests.kernels import sweep
from tests.kernels.compare import LAYOUTS, all_on_device, assert_equals_reference, assert_same_bits
from tests.kernels.harness.raw import FORWARD, REVERSE, machine
from tests.moe import routing_cases as cases

pytestmark = pytest.mark.one_process


@pytest.mark.parametrize("op", cases.GOOD)
@given(data=st.data(), layout=st.sampled_from(LAYOUTS), order=st.integers(2, 2**32))
def test_equals_the_reference(cupy, op, data, layout, order):
    with machine.ordered(order):
        assert_equals_reference(cupy, op, data.draw(cases.GOOD[op]), layout)


@pytest.mark.parametrize("order", [FORWARD, REVERSE, 7])
def test_every_instantiation(cupy, order):
    with machine.ordered(order):
        for op, args in sweep.every_kernel():
            assert_equals_reference(cupy, op, args)


@pytest.mark.parametrize(
    ("n_slot", "n_expert"),
    [
        (grouping.ONE_LAUNCH, 64),
        (grouping.ONE_LAUNCH + 1, 4096),
        (2000, 10_000),
        (grouping.MAX_TILES * grouping.CHUNK + 1, 256),
    ],
)
def test_where_the_tiling_changes(cupy, n_slot, n_expert):
    for op, args in sweep.slots(n_slot, n_expert):
        assert_equals_reference(cupy, op, args)


def test_choosing_among_thousands_of_experts(cupy):
    for op, args in [*sweep.scores(3, 4097, 8, np.float16), *sweep.gates(3, 4104, 8, np.float32)]:
        assert_equals_reference(cupy, op, args)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_score_has_the_references_bits(cupy, dtype):
    lowest = np.log(np.finfo(dtype).smallest_subnormal)
    logits = np.random.default_rng(0).uniform(-1, 1, (1024, 16)) ** 3 * lowest
    for score in ("sigmoid", "softmax"):
        args = {"logits": logits.astype(dtype), "k": 16, "score": score}
        assert_equals_reference(cupy, "topk_gate", args)


def test_recorded_cases(cupy):
    for case in cases.RECORDED:
        args = {k: np.array(v) if isinstance(v, list) else v for k, v in case["args"].items()}
        assert_equals_reference(cupy, case["op"], args)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("number_count", ([3], 0)),
        ("group_by_expert", ([-1], 0)),
        ("assign_pos", ([-1], np.empty(0, int))),
        ("limit_by_capacity", (np.empty(0, int), np.empty(0, int), 2)),
        ("limit_by_capacity", ([2**63 - 1] * 70, [2**63 - 1], np.int32(70))),
        ("limit_by_capacity", ([[1, 2], [3, 4]], [2, 2], 2)),
        ("prune_gate_by_capacity", ([-1], np.empty(0, int), 0, 1)),
        ("prune_gate_by_capacity", (np.array(0), [0], 1, 1)),
        ("topk_grad", (np.empty((2, 0)), np.empty((2, 0), int), 3)),
        ("permute", (np.empty((0, 2)), [-1], np.int32(2))),
        ("combine", ([[3.0], [np.inf]], [1, -1], [[np.nan, 2]])),
        ("combine", ([[3.0]], [-1], np.empty((2, 0)))),
        ("group_padded", ([-1], 0, 4)),
        ("group_padded", (np.array(1), np.int32(2), np.int8(3))),
        ("prune_gate_by_score", ([-1], [np.nan], np.empty(0, int))),
        ("prune_gate_by_score", (np.array(0), np.array(1.0), [0])),
        ("prune_gate_by_score", ([0, 0, 0], [1, 1 + 2**-52, 1], [1])),
        ("prune_gate_by_score", ([0, 0], -np.array([1 + 2**-23, 1], "f4"), [1])),
        ("prune_gate_by_score", ([0, 0], np.array([1, 1 + 2**-10], "f2"), [1])),
        ("topk_gate", ([np.inf, -np.inf], np.int8(2), {"score": "sigmoid"})),
        ("topk_gate", ([-np.inf, -800], 2, {"score": "sigmoid", "renormalize": True})),
        ("topk_gate", ([1e308, -1e308], 2, {"scale": np.float32(3)})),
        ("topk_gate", ([-np.inf] * 3 + [0], 2, {"n_group": 2, "topk_group": 1})),
        ("topk_gate_grad", (np.empty((2, 0)), np.ones((2, 3)), np.empty((2, 0), int))),
        ("topk_gate_grad", ([np.nan, 1], [0.0, 1.0], [-1, 0])),
    ],
)
def test_degenerate_input(cupy, op, args):
    assert_equals_reference(cupy, op, cases.by_name(op, args))


def test_a_dot_product_does_not_depend_on_layout(cupy):
    args = dict(sweep.rows(4, 2, 512, np.float32))["combine_grad"]
    results = [
        kernels_cupy.combine_grad(**all_on_device(cupy, args, layout))[1].get()
        for layout in LAYOUTS
    ]
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize(("op", "args", "message"), cases.BAD_SHAPES + cases.BAD_VALUES)
def test_errors_are_those_of_the_reference(cupy, op, args, message):
    args = cases.by_name(op, args)
    with pytest.raises(ValueError, match=re.escape(message)) as on_host:
        getattr(routing, op)(**args)
    with pytest.raises(ValueError) as on_gpu:
        getattr(kernels_cupy, op)(**all_on_device(cupy, args))
    assert str(on_gpu.value) == str(on_host.value)


def test_one_bad_value_among_many_is_found(cupy):
    args = dict(sweep.slots(20_000, 1500))["assign_pos"]
    x, cum_count = args["x"].copy(), args["cum_count"].copy()
    x[19_999], cum_count[1400] = 1500, 0
    with pytest.raises(ValueError, match=re.escape("x[19999] is 1500")):
        kernels_cupy.assign_pos(cupy.asarray(x), cupy.asarray(args["cum_count"]))
    with pytest.raises(ValueError, match=re.escape("cum_count[1400] is 0")):
        kernels_cupy.assign_pos(cupy.asarray(args["x"]), cupy.asarray(cum_count))


@pytest.mark.parametrize(("op", "args", "message"), cases.BAD_VALUES)
def test_unchecked_lasts_for_its_block_only(cupy, op, args, message):
    args = all_on_device(cupy, cases.by_name(op, args))
    with kernels_cupy.unchecked():
        getattr(kernels_cupy, op)(**args)
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(kernels_cupy, op)(**args)


def test_host_and_device_arrays_are_told_apart(cupy):
    with pytest.raises(ValueError, match=r"cum_count has type numpy\.ndarray.*cupy\.asarray"):
        kernels_cupy.assign_pos(cupy.asarray([0]), np.array([1]))
    with pytest.raises(ValueError, match="numbers is on a GPU; use kernels_cupy"):
        routing.number_count(cupy.asarray([0]), 1)


@pytest.mark.parametrize("op", routing.__all__)
def test_signatures_match(op):
    ours, theirs = (inspect.signature(getattr(m, op)).parameters for m in (kernels_cupy, routing))
    assert [(p.name, p.kind, p.default) for p in ours.values()] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


def test_the_package_imports_neither_cupy_nor_simmesh():
    script = "import sys, kernels_cupy; print({'cupy', 'simmesh'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
