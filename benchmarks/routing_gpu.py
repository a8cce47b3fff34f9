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


def microseconds(job: Callable[[], object]) -> float:
    """The median of 5 to 200 runs, as many as fit in 0.1 s, after one to warm up."""
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    job()
    times: list[float] = []
    deadline = time.perf_counter() + 0.1
    while len(times) < 5 or (len(times) < 200 and time.perf_counter() < deadline):
        cupy.cuda.Device().synchronize()
        start.record()
        job()
        end.record()
        end.synchronize()
        times.append(1e3 * cupy.cuda.get_elapsed_time(start, end))
    return statistics.median(times)


def in_torch(job: Callable[..., object], *arrays: Any) -> float:
    """The time of `job` on tensors that share the arrays' memory."""
    if torch is None:
        return math.nan
    cupy.get_default_memory_pool().free_all_blocks()
    tensors = [torch.from_dlpack(array) for array in arrays]
    elapsed = microseconds(lambda: job(*tensors))
    torch.cuda.empty_cache()
    return elapsed


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'--:|' * len(columns)}")


def row(*cells: object) -> None:
    texts = (f"{c:,.0f}" if isinstance(c, int | float) else str(c) for c in cells)
    print(f"| {' | '.join('' if text == 'nan' else text for text in texts)} |", flush=True)


def count_and_place(ids: Any, n_expert: int) -> tuple[Any, Any]:
    counts = kernels_cupy.number_count(ids, n_expert)
    return counts, kernels_cupy.assign_pos(ids, counts.cumsum())


def time_grouping(n_token: int, n_expert: int, topk: int) -> None:
    ids = rng.integers(n_expert, size=n_token * topk)

    def with_cupy() -> tuple[Any, Any]:
        return cupy.bincount(ids, minlength=n_expert), ids.argsort(kind="stable")

    def with_torch(key: str) -> Callable[[Any], object]:
        return lambda t: (
            t.bincount(minlength=n_expert),
            t.to(getattr(torch, key)).argsort(stable=True),
        )

    assert all(map(cupy.array_equal, count_and_place(ids, n_expert), with_cupy()))
    ours = microseconds(lambda: count_and_place(ids, n_expert))
    peers = microseconds(with_cupy), in_torch(with_torch("int64"), ids)
    narrowed = in_torch(with_torch("uint8"), ids)
    row(n_token, n_expert, topk, ours, *peers, f"{np.nanmin(peers) / ours:.1f}", narrowed)


def time_topk(n_token: int, n_expert: int, topk: int) -> None:
    scores = rng.standard_normal((n_token, n_expert), np.float32)

    def with_cupy() -> Any:
        return (-scores).argsort(kind="stable")[:, :topk]

    assert cupy.array_equal(kernels_cupy.topk(scores, topk)[1], with_cupy())
    ours = microseconds(lambda: kernels_cupy.topk(scores, topk))
    peers = microseconds(with_cupy), in_torch(lambda t: t.topk(topk), scores)
    row(n_token, n_expert, topk, ours, *peers, f"{np.nanmin(peers) / ours:.1f}")


def time_copy(n_byte: int) -> float:
    """A device-to-device copy that reads and writes `n_byte` in all."""
    source = rng.random(n_byte // 8, np.float32)
    target = cupy.empty_like(source)
    return microseconds(lambda: target.data.copy_from_device_async(source.data, source.nbytes))


def time_moving(n_token: int, topk: int, width: int) -> None:
    n_byte = 2 * width * n_token * (1 + topk)  # each token once and each slot once
    cupy.get_default_memory_pool().free_all_blocks()
    if 3 * n_byte > cupy.cuda.Device().mem_info[0]:
        row("too large for this GPU", n_token, topk, width)
        return
    copy = time_copy(n_byte)
    x = rng.standard_normal((n_token, width), np.float32).astype(np.float16)
    weights = rng.random((n_token, topk), np.float32).astype(np.float16)
    _, pos = count_and_place(rng.integers(64, size=(n_token, topk)), 64)
    cupy.get_default_memory_pool().free_all_blocks()

    def report(op: str, ours: float, *peers: float) -> None:
        speed = n_byte / ours / 1e3
        row(op, n_token, topk, width, ours, *peers, copy, speed, f"{copy / ours:.0%}")

    report("permute", *time_permute(x, pos, topk))
    report("combine", *time_combine(kernels_cupy.permute(x, pos, topk), pos, weights))


def time_permute(x: Any, pos: Any, topk: int) -> tuple[float, float, float]:
    assert cupy.array_equal(kernels_cupy.permute(x, pos, topk)[::97], x[pos[::97] // topk])
    return (
        microseconds(lambda: kernels_cupy.permute(x, pos, topk)),
        microseconds(lambda: x.take(pos // topk, axis=0)),
        in_torch(lambda x, pos: x.index_select(0, pos // topk), x, pos),
    )


def time_combine(rows: Any, pos: Any, weights: Any) -> tuple[float, float, float]:
    inverse = pos.argsort().reshape(weights.shape)  # the peers get this for free

    def with_cupy() -> Any:
        return sum(w[:, None] * rows[r] for w, r in zip(weights.T, inverse.T, strict=True))

    def with_torch(rows: Any, inverse: Any, weights: Any) -> Any:
        bag = torch.nn.functional.embedding_bag  # a fused gather and weighted sum
        return bag(inverse, rows, per_sample_weights=weights, mode="sum")

    combined = kernels_cupy.combine(rows, pos, weights)[::97]
    assert cupy.allclose(combined, with_cupy()[::97], rtol=0.01, atol=0.01)
    return (
        microseconds(lambda: kernels_cupy.combine(rows, pos, weights)),
        microseconds(with_cupy),
        in_torch(with_torch, rows, inverse, weights),
    )


def main() -> None:
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}, PyTorch {torch.__version__ if torch else 'missing'}")
    columns = "Tokens", "Experts", "Top-k", "Ours", "CuPy", "PyTorch", "Speed-up"
    table("Count plus positions, int64, in µs", *columns, "PyTorch, uint8 keys")
    for shape in ROUTINGS:
        time_grouping(*shape)
    table("Top-k, float32, in µs", *columns)
    for shape in ROUTINGS:
        time_topk(*shape)
    columns = "Op", "Tokens", "Top-k", "Width", "Ours", "CuPy", "PyTorch", "Copy"
    table("Permute and combine, float16, in µs", *columns, "GB/s", "Of copy")
    for shape in MOVES:
        time_moving(*shape)


if __name__ == "__main__":
    main()
