"""The harness catches what it is there to catch, and what only it can see of the launchers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernels_cupy
from kernels_cupy import grouping
from kernels_cupy.launch import Kernels
from tests.kernels import sweep
from tests.kernels.compare import all_on_device, assert_equals_reference
from tests.kernels.harness import build
from tests.kernels.harness.raw import KernelError, machine
from tests.kernels.harness.streams import CaptureError, waits
from tests.kernels.sweep import ALL_KERNELS

pytestmark = pytest.mark.one_process


def planted(kernels, name, right, wrong):
    """Our kernel `name`, with one piece of its source replaced."""
    assert kernels.source().count(right) == 1
    faulty = Kernels(kernels.file, name)
    faulty.source = lambda: kernels.source().replace(right, wrong)
    return faulty


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("__syncthreads();  // the scan is complete", ""),
        ("__syncwarp();  // all peers have read the counter", ""),
        ("mine[bin] = 0;", "{}"),
    ],
    ids=["missing barrier", "missing warp barrier", "uninitialised shared memory"],
)
def test_a_planted_fault_gives_a_wrong_answer(cupy, monkeypatch, right, wrong):
    op, args = "assign_pos", dict(sweep.slots(1000, 5))["assign_pos"]
    assert_equals_reference(cupy, op, args)
    faulty = planted(grouping.KERNELS, "assign_pos<i64, i64>", right, wrong)
    monkeypatch.setattr(grouping, "KERNELS", faulty)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_equals_reference(cupy, op, args)


@pytest.fixture(scope="module")
def sanitized():
    """Python is slow to start under ASan, so one process runs all kernels, then a faulty one."""
    name, right = "count<i64>", "totals[expert] = "
    faulty = planted(grouping.KERNELS, name, right, "totals[expert + 1] = ")
    for kernels in [*ALL_KERNELS, faulty]:  # g++ itself is slow under ASan
        build.library(kernels.source(), kernels.names, build.SANITIZED)
    script = f"""
import sys
from tests.kernels import sanitized
from kernels_cupy import grouping, launch
cupy = sanitized.sanitized_stand_in()
sanitized.main(cupy)
sys.stdout.flush()
print("now the fault", file=sys.stderr)
grouping.KERNELS = launch.Kernels("grouping.cu", {name!r})
grouping.KERNELS.source = lambda: {faulty.source()!r}
grouping.number_count(cupy.arange(5), 5)
"""

    def library(name):
        return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()

    env = {k: v for k, v in os.environ.items() if not k.startswith(("PMI", "OMPI"))} | {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    return subprocess.run(command, env=env, cwd=root, capture_output=True, text=True, timeout=240)


def test_no_kernel_trips_a_sanitizer_even_on_bad_input(sanitized):
    assert sanitized.stderr.partition("now the fault")[0] == ""
    assert sanitized.stdout == f"{len(list(sweep.every_kernel()))} cases\n"


def test_a_planted_write_out_of_bounds_is_reported(sanitized):
    report = sanitized.stderr.partition("now the fault")[2]
    assert sanitized.returncode != 0
    assert "heap-buffer-overflow" in report
    assert "WRITE of size 8" in report
    assert "grouping.cu:" in report


SAMPLES = """
__global__ void scale(float* x, int factor) { x[threadIdx.x] *= factor; }
__global__ void early_exit() { if (threadIdx.x >= 32) return; __syncthreads(); }
__global__ void lone_shuffle() { if (threadIdx.x) __shfl_sync(~0u, 1, 0); }
__global__ void arrivals(int* n, int* order) {
  order[atomicAdd(n, 1)] = blockIdx.x * 64 + threadIdx.x;
}
"""


@pytest.fixture(scope="module")
def sample(cupy):
    names = ("scale", "early_exit", "lone_shuffle", "arrivals")
    module = cupy.RawModule(code=SAMPLES, name_expressions=names)
    return lambda name, *args, grid=1: module.get_function(name)((grid,), (64,), args)


def test_threads_that_fail_to_meet_are_an_error(sample):
    with pytest.raises(KernelError, match=r"is at a barrier .* but 32 has exited"):
        sample("early_exit")
    with pytest.raises(KernelError, match=r"0 has exited .* but 1 is at a warp op"):
        sample("lone_shuffle")


def test_blocks_warps_and_lanes_are_all_shuffled(cupy, sample):
    order = cupy.empty(16 * 64, np.int32)
    sample("arrivals", cupy.zeros(1, np.int32), order, grid=16)
    order = order.get().reshape(16, 2, 32)
    assert sorted(order.flat) == list(range(order.size))
    for arrivals in (order[:, 0, 0], order[:, :, 0], order):
        assert (np.diff(arrivals) < 0).any()
        assert (np.diff(arrivals) > 0).any()


def test_arguments_are_held_to_the_signature(cupy, sample):
    x, one = cupy.ones(64, np.float32), np.int32(1)
    for args, grid, message in [
        ((x,), 1, "takes 2 arguments, not 1"),
        ((x, 1), 1, "takes int, but was given int"),
        ((x.astype(float), one), 1, r"takes float\*, but was given ndarray float64"),
        ((x.get(), one), 1, r"takes float\*"),
        ((x[::2], one), 1, "would ignore the strides"),
        ((x, one), 0, "0 blocks"),
    ]:
        with pytest.raises(KernelError, match=message):
            sample("scale", *args, grid=grid)


def test_new_memory_is_poisoned(cupy):
    assert (cupy.empty(3, np.int64).get() < -1).all()


def test_the_sweep_launches_every_instantiation_and_waits_only_where_it_must(cupy):
    machine.launched.clear()
    for op, args in sweep.every_kernel():
        args = all_on_device(cupy, args)
        waits.clear()
        with kernels_cupy.unchecked():
            getattr(kernels_cupy, op)(**args)
        assert waits.total() == (op in ("assign_pos", "group_by_expert"))
    assert set(machine.launched) == {name for kernels in ALL_KERNELS for name in kernels.names}


def test_small_input_takes_one_launch_and_one_wait(cupy):
    choices = [*sweep.scores(9, 8, 2, np.float32), *sweep.gates(9, 16, 2, np.float32)]
    for op, args in [*sweep.slots(4096, 8), *choices]:
        machine.launched.clear()
        waits.clear()
        getattr(kernels_cupy, op)(**all_on_device(cupy, args))
        assert len(machine.launched) == (3 if op == "group_by_expert" else 1)
        assert waits.total() == (op != "number_count")


def test_a_capture_runs_nothing_and_refuses_what_would_spoil_a_graph(cupy, sample):
    x, stream = cupy.ones(64, np.float32), cupy.cuda.Stream()
    stream.begin_capture()
    try:
        sample("scale", x, np.int32(2))
        for spoiler in (x.get, stream.synchronize, x.nonzero, x.copy):
            with pytest.raises(CaptureError):
                spoiler()
    finally:
        graph = stream.end_capture()
    assert float(x[0]) == 1
    graph.launch()
    graph.launch()
    assert float(x[0]) == 4


def test_an_array_on_another_gpu_is_refused(cupy):
    with cupy.cuda.Device(1):
        numbers = cupy.arange(3)
    with pytest.raises(ValueError, match="numbers is on GPU 1, but the current one is GPU 0"):
        kernels_cupy.number_count(numbers, 3)
