"""How routing_gpu.py times a job: as a call from Python, and as the replay of a CUDA graph."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy

import kernels_cupy
from benchmarks import routing_peers

torch = routing_peers.torch
if torch and not torch.cuda.is_available():
    torch = None

Run = Callable[[], object]
TURNS, BURST_SECONDS = 5, 0.015


class Job(NamedTuple):
    """The two ways to run a job. None stands for one that it does not allow."""

    call: Run | None = None
    replay: Run | None = None


def ours(function: Callable[..., object], *args: object, **options: object) -> Job:
    call = partial(function, *args, **options)
    return Job(call, kernels_cupy.Graph(call).replay)


def in_torch(
    function: Callable[..., object], *arrays: Any, compiled: bool = False, waits: bool = False
) -> Job:
    """`function` on tensors that share the arrays' memory. If it `waits`, there is no graph."""
    if not torch:
        return Job()
    if compiled:
        torch.compiler.reset()  # or, after a few shapes, it would give up and run eagerly
        function = torch.compile(function, fullgraph=True, dynamic=False)
    call = partial(function, *map(torch.from_dlpack, arrays))
    call()
    if waits:
        return Job(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return Job(call, graph.replay)


def microseconds(*runs: Run | None) -> list[float]:
    """Each run's median time, after a warm-up. They take turns, so a slow spell hits them all."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(TURNS):
        for run, samples in zip(runs, times, strict=True):
            samples += _burst(run) if run else [math.nan]
    return [statistics.median(samples) for samples in times]


def both_ways(*jobs: Job) -> dict[str, list[float]]:
    """The jobs' times by "call" and by "replay"."""
    return {way: microseconds(*(getattr(job, way) for job in jobs)) for way in Job._fields}


def release_memory() -> None:
    cupy.get_default_memory_pool().free_all_blocks()
    if torch:
        torch.cuda.empty_cache()


def _burst(run: Run) -> list[float]:
    """The times of as many runs as fit in a burst, and at least one."""
    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    run()
    deadline = time.perf_counter() + BURST_SECONDS
    while not times or time.perf_counter() < deadline:
        cupy.cuda.Device().synchronize()
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(1e3 * cupy.cuda.get_elapsed_time(start, end))
    return times
