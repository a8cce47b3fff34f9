"""What is too large for the harness, or needs real streams. Collected if SIMMESH_TEST_GPU=1."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernels_cupy
from tests.kernels import sweep
from tests.kernels.compare import assert_equals_reference, assert_same_bits, on_device
from tests.moe.routing_cases import FLOATS

pytestmark = pytest.mark.one_process


@pytest.mark.parametrize("n_expert", [1, 8, 256, 4096])
def test_millions_of_slots_give_the_same_answer_every_time(cupy, n_expert):
    for op, args in [*sweep.slots(3_000_001, n_expert), *sweep.padded(3_000_001, n_expert)]:
        assert_equals_reference(cupy, op, args)
        args = [on_device(cupy, arg) for arg in args.values()]
        first, *others = (getattr(kernels_cupy, op)(*args) for _ in range(20))
        if not isinstance(first, tuple):
            first, others = (first,), [(other,) for other in others]
        assert all(all(map(cupy.array_equal, first, other)) for other in others)


@pytest.mark.parametrize("dtype", FLOATS)
def test_many_tokens(cupy, dtype):
    cases = itertools.chain(sweep.rows(500, 8, 2048, dtype), sweep.scores(20_000, 256, 8, dtype))
    for op, args in [*cases, *sweep.gates(20_000, 256, 8, dtype)]:
        assert_equals_reference(cupy, op, args)


def test_offsets_beyond_32_bits(cupy):
    n_token, topk, width = 2**16 + 1, 8, 2**13  # just over 2**32 elements, 8 GiB
    x = cupy.random.default_rng(0).integers(99, size=(n_token, width), dtype=np.int8).astype("f2")
    pos = cupy.arange(n_token * topk, dtype=np.int32)[::-1]
    rows = kernels_cupy.permute(x, pos, topk)
    assert_same_bits(rows[-1].get(), x[0].get())
    weights = cupy.full((n_token, topk), 1 / topk, np.float32)
    assert cupy.array_equal(kernels_cupy.combine(rows, pos, weights), x)


def test_each_thread_works_on_its_own_stream(cupy):
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() {'
        "  for (long long start = clock64(); clock64() - start < 20000000;) {} }",
        "spin",
    )

    def route(n_slot):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.full(n_slot, -1)
            spin((1,), (1,), ())  # a kernel on any other stream would still see the -1s
            x.fill(1)
            return kernels_cupy.assign_pos(x, kernels_cupy.number_count(x, 2).cumsum()).get()

    sizes = [10, 5000, 70_000, 300] * 3
    with ThreadPoolExecutor(4) as pool:
        for n_slot, pos in zip(sizes, pool.map(route, sizes), strict=True):
            assert_same_bits(pos, np.arange(n_slot))
