"""The routing kernels beside the same job in CuPy's and PyTorch's own ops, and a plain copy.

Run it with `python benchmarks/routing_gpu.py`. PyTorch's columns are blank if it is missing. A time
is the median between two CUDA events round one call on an idle GPU, so it includes the Python, the
allocations and our validity checks. Every result is compared with CuPy's before it is timed.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

import kernels_cupy

try:
    import torch
except ImportError:
    torch = None
else:
    torch = torch if torch.cuda.is_available() else None

Job = Callable[[], object]

K = 1024
ROUTINGS = list(itertools.product([4 * K, 64 * K, K * K], [8, 64, 256], [2, 8]))
MOVES = [  # tokens, top-k, width
    (4 * K, 2, 1024),
    (4 * K, 8, 7168),
    (64 * K, 2, 1024),
    (64 * K, 2, 4096),
    (64 * K, 8, 7168),
    (256 * K, 2, 7168),
    (K * K, 2, 1024),
    (K * K, 8, 1024),
]
rng = cupy.random.default_rng(0)


def microseconds(*jobs: Job | None) -> list[float]:
    """Each job's median time, after a warm-up. They take turns, so a slow spell hits them all."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(5):
        for job, samples in zip(jobs, times, strict=True):
            samples += burst(job) if job else [math.nan]
    return [statistics.median(samples) for samples in times]


def burst(job: Job) -> list[float]:
    """The times of as many runs as fit in 15 ms, and at least one."""
    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    job()
    deadline = time.perf_counter() + 0.015
    while not times or time.perf_counter() < deadline:
        cupy.cuda.Device().synchronize()
        start.record()
        job()
        end.record()
        end.synchronize()
        times.append(1e3 * cupy.cuda.get_elapsed_time(start, end))
    return times


def in_torch(job: Callable[..., object], *arrays: Any) -> Job | None:
    """`job` on tensors that share the arrays' memory."""
    return partial(job, *map(torch.from_dlpack, arrays)) if torch else None


def release_memory() -> None:
    cupy.get_default_memory_pool().free_all_blocks()
    if torch:
        torch.cuda.empty_cache()


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'--:|' * len(columns)}")


def row(*cells: object) -> None:
    texts = (f"{c:,.0f}" if isinstance(c, int | float) else str(c) for c in cells)
    print(f"| {' | '.join('' if text == 'nan' else text for text in texts)} |", flush=True)


def time_grouping(n_token: int, n_expert: int, topk: int) -> None:
    ids = rng.integers(n_expert, size=n_token * topk)
    one_call = partial(kernels_cupy.group_by_expert, ids, n_expert)

    def three_calls() -> tuple[Any, Any]:
        counts = kernels_cupy.number_count(ids, n_expert)
        return counts, kernels_cupy.assign_pos(ids, counts.cumsum())

    def with_cupy() -> tuple[Any, Any]:
        return cupy.bincount(ids, minlength=n_expert), ids.argsort(kind="stable")

    def with_torch(key: str, ids: Any) -> tuple[Any, Any]:
        return ids.bincount(minlength=n_expert), ids.to(getattr(torch, key)).argsort(stable=True)

    assert all(map(cupy.array_equal, one_call() + three_calls(), with_cupy() * 2))
    torch_jobs = (in_torch(partial(with_torch, key), ids) for key in ("int64", "uint8"))
    one, three, *peers, narrowed = microseconds(one_call, three_calls, with_cupy, *torch_jobs)
    ours = (f"{time:.0f} ({np.nanmin(peers) / time:.1f}x)" for time in (one, three))
    row(n_token, n_expert, topk, *ours, *peers, narrowed)


def time_topk(n_token: int, n_expert: int, topk: int) -> None:
    scores = rng.standard_normal((n_token, n_expert), np.float32)
    with_ours = partial(kernels_cupy.topk, scores, topk)

    def with_cupy() -> Any:
        return (-scores).argsort(kind="stable")[:, :topk]

    assert cupy.array_equal(with_ours()[1], with_cupy())
    ours, *peers = microseconds(with_ours, with_cupy, in_torch(lambda t: t.topk(topk), scores))
    row(n_token, n_expert, topk, f"{ours:,.0f} ({np.nanmin(peers) / ours:.1f}x)", *peers)


def time_copy(n_byte: int) -> float:
    """A device-to-device copy that reads and writes `n_byte` in all."""
    source = rng.random(n_byte // 8, np.float32)
    target = cupy.empty_like(source)
    return microseconds(lambda: target.data.copy_from_device_async(source.data, source.nbytes))[0]


def time_moving(n_token: int, topk: int, width: int) -> None:
    n_byte = 2 * width * n_token * (1 + topk)  # each token once and each slot once
    release_memory()
    if 3 * n_byte > cupy.cuda.Device().mem_info[0]:
        row("too large for this GPU", n_token, topk, width)
        return
    copy = time_copy(n_byte)
    release_memory()
    x = rng.standard_normal((n_token, width), np.float32).astype(np.float16)
    weights = rng.random((n_token, topk), np.float32).astype(np.float16)
    _, pos = kernels_cupy.group_by_expert(rng.integers(64, size=(n_token, topk)), 64)

    def report(op: str, ours: float, *peers: float) -> None:
        row(op, n_token, topk, width, ours, *peers, copy, n_byte / ours / 1e3, f"{copy / ours:.0%}")
        release_memory()

    release_memory()
    report("permute", *time_permute(x, pos, topk))
    report("combine", *time_combine(kernels_cupy.permute(x, pos, topk), pos, weights))


def time_permute(x: Any, pos: Any, topk: int) -> list[float]:
    ours = partial(kernels_cupy.permute, x, pos, topk)
    assert cupy.array_equal(ours()[::97], x[pos[::97] // topk])
    with_torch = in_torch(lambda x, pos: x.index_select(0, pos // topk), x, pos)
    return microseconds(ours, lambda: x.take(pos // topk, axis=0), with_torch)


def time_combine(rows: Any, pos: Any, weights: Any) -> list[float]:
    ours = partial(kernels_cupy.combine, rows, pos, weights)
    inverse = pos.argsort().reshape(weights.shape)  # the peers get this for free

    def with_cupy() -> Any:
        return sum(w[:, None] * rows[r] for w, r in zip(weights.T, inverse.T, strict=True))

    def with_torch(rows: Any, inverse: Any, weights: Any) -> Any:
        bag = torch.nn.functional.embedding_bag  # a fused gather and weighted sum
        return bag(inverse, rows, per_sample_weights=weights, mode="sum")

    assert cupy.allclose(ours()[::97], with_cupy()[::97], rtol=0.01, atol=0.01)
    return microseconds(ours, with_cupy, in_torch(with_torch, rows, inverse, weights))


def main() -> None:
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}, PyTorch {torch.__version__ if torch else 'missing'}")
    sizes, peers = ("Tokens", "Experts", "Top-k"), ("CuPy", "PyTorch")
    ours = "group_by_expert", "Three calls"
    table("Count plus positions, int64, in µs", *sizes, *ours, *peers, "PyTorch, uint8 keys")
    for shape in ROUTINGS:
        time_grouping(*shape)
    table("Top-k, float32, in µs", *sizes, "Ours", *peers)
    for shape in ROUTINGS:
        time_topk(*shape)
    columns = "Op", "Tokens", "Top-k", "Width", "Ours", "CuPy", "PyTorch", "Copy"
    table("Permute and combine, float16, in µs", *columns, "GB/s", "Of copy")
    for shape in MOVES:
        time_moving(*shape)


if __name__ == "__main__":
    main()
