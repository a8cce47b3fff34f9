"""The NumPy routing ops beside the same job in PyTorch: one thread, best CPU time of several runs.

Run it with `python benchmarks/routing_cpu.py`, in an environment that has torch.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from simmesh.moe import routing

MILLION = 1_000_000
rng = np.random.default_rng(0)


def best_ms(*jobs: Callable[[], object], repeats: int) -> list[float]:
    """The jobs take turns, so that a busy spell on the machine slows them all."""
    times = np.empty((repeats, len(jobs)))
    for repeat, index in np.ndindex(times.shape):
        start = time.process_time()
        jobs[index]()
        times[repeat, index] = time.process_time() - start
    return list(1e3 * times.min(axis=0))


def count_and_place(ids: routing.Array, n_expert: int) -> tuple[Any, Any]:
    counts = routing.number_count(ids, n_expert)
    return counts, routing.assign_pos(ids, counts.cumsum())


def in_torch(ids: torch.Tensor, n_expert: int, key: torch.dtype) -> tuple[Any, Any]:
    return torch.bincount(ids, minlength=n_expert), torch.argsort(ids.to(key), stable=True)


def row(job: str, n_expert: int, ours: float, theirs: float) -> None:
    print(f"| {job} | {n_expert} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} |", flush=True)


def against_torch() -> None:
    print("| 1M slots or tokens | Experts | simmesh, ms | PyTorch, ms | Speed-up |")
    print("|---|--:|--:|--:|--:|")
    for n_expert in (64, 256):
        ids = rng.integers(n_expert, size=MILLION)
        jobs = [partial(count_and_place, ids, n_expert)]
        for key in (torch.int64, torch.uint8):
            jobs.append(partial(in_torch, torch.from_numpy(ids), n_expert, key))
        for ours, theirs in zip(jobs[0](), jobs[1](), strict=True):
            np.testing.assert_array_equal(ours, theirs)
        ours, plain, narrowed = best_ms(*jobs, repeats=15)
        row("count plus positions", n_expert, ours, plain)
        row("the same, PyTorch's ids cast to uint8", n_expert, ours, narrowed)
    for n_expert in (64, 256):
        scores = rng.standard_normal((MILLION, n_expert), np.float32)
        for k in (2, 8):
            ours = partial(routing.topk, scores, k)
            theirs = partial(torch.topk, torch.from_numpy(scores), k)
            np.testing.assert_array_equal(ours()[0], theirs()[0])
            row(f"top-{k}", n_expert, *best_ms(ours, theirs, repeats=3))


def scaling() -> None:
    print("\n| 64 experts | Count plus positions, ns a slot | Top-2, ns a token |\n|--:|--:|--:|")
    for n in (MILLION // 10, MILLION, 3 * MILLION, 10 * MILLION):
        ids, scores = rng.integers(64, size=n), rng.random((n, 64), np.float32)
        jobs = partial(count_and_place, ids, 64), partial(routing.topk, scores, 2)
        placing, choosing = (1e6 * ms / n for ms in best_ms(*jobs, repeats=5))
        print(f"| {n:,} | {placing:.1f} | {choosing:.1f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"NumPy {np.__version__}, PyTorch {torch.__version__}\n")
    against_torch()
    scaling()
