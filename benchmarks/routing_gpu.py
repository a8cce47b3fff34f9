"""The routing kernels beside the same job in CuPy, PyTorch and torch.compile, and a plain copy.

Run it with `python -m benchmarks.routing_gpu [TABLE ...]`. A time is the median between two CUDA
events on an idle GPU. Round a call, it includes the Python, the allocations and our validity
checks; round the replay of a graph, none of them. A cell is blank where PyTorch is missing, or
where no graph is made. Our result is compared with another before it is timed beside its peers.
"""

from __future__ import annotations

import itertools
import math
import sys
from functools import partial
from typing import Any

import cupy
import numpy as np

import kernels_cupy
from benchmarks import routing_peers as peers
from benchmarks.routing_timing import Job, both_ways, in_torch, ours, release_memory, torch
from simmesh.moe import routing

K = 1024
TOKENS = [4 * K, 64 * K, K * K]
ROUTINGS = list(itertools.product(TOKENS, [8, 64, 256], [2, 8]))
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
DEEPSEEK = {"score": "sigmoid", "renormalize": True, "scale": 2.5}
GATES = {  # experts, whether there is a bias, and the options
    "Mixtral": (8, False, {"k": 2, "score": "softmax", "renormalize": True}),
    "Qwen3": (128, False, {"k": 8, "score": "softmax", "renormalize": True}),
    "DeepSeek-V3": (256, True, {"k": 8, "n_group": 8, "topk_group": 4, **DEEPSEEK}),
}
rng = cupy.random.default_rng(0)


def row(*cells: object) -> None:
    texts = (f"{c:,.0f}" if isinstance(c, int | float) else str(c) for c in cells)
    print(f"| {' | '.join('' if 'nan' in text else text for text in texts)} |", flush=True)


def against(time: float, rivals: list[float]) -> str:
    """A time, and its speed-up over the fastest rival that ran."""
    ran = [rival for rival in rivals if not math.isnan(rival)]
    return f"{time:,.0f}" + (f" ({min(ran) / time:.1f}x)" if ran else "")


def eager_and_compiled(function: Any, *arrays: Any) -> tuple[Job, Job]:
    return in_torch(function, *arrays), in_torch(function, *arrays, compiled=True)


def time_gate(n_token: int, model: str) -> None:
    n_expert, biased, options = GATES[model]
    logits = rng.standard_normal((n_token, n_expert), np.float32)
    bias = rng.standard_normal(n_expert, np.float32) / 10 if biased else None
    gate = ours(kernels_cupy.topk_gate, logits, bias=bias, **options)
    expected = routing.topk_gate(logits[::97].get(), bias=bias.get() if biased else None, **options)
    assert all(map(np.array_equal, (result[::97].get() for result in gate.replay()), expected))
    rivals = eager_and_compiled(partial(peers.gate, **options), logits, *[bias] * biased)
    for way, (time, *others) in both_ways(gate, *rivals).items():
        row(way, n_token, model, against(time, others), *others)


def time_topk(n_token: int, n_expert: int, topk: int) -> None:
    scores = rng.standard_normal((n_token, n_expert), np.float32)
    with_ours = ours(kernels_cupy.topk, scores, topk)

    def with_cupy() -> Any:
        return (-scores).argsort(kind="stable")[:, :topk]

    assert cupy.array_equal(with_ours.replay()[1], with_cupy())
    rivals = Job(with_cupy), *eager_and_compiled(partial(peers.topk, k=topk), scores)
    for way, (time, *others) in both_ways(with_ours, *rivals).items():
        row(way, n_token, n_expert, topk, against(time, others), *others)


def time_grouping(n_token: int, n_expert: int, topk: int) -> None:
    """In a graph, `group_padded` with blocks of one row does `group_by_expert`'s work."""
    ids = rng.integers(n_expert, size=n_token * topk)
    replay = ours(kernels_cupy.group_padded, ids, n_expert, 1).replay
    one_call = partial(kernels_cupy.group_by_expert, ids, n_expert)

    def three_calls() -> tuple[Any, Any]:
        counts = kernels_cupy.number_count(ids, n_expert)
        return counts, kernels_cupy.assign_pos(ids, counts.cumsum())

    def with_cupy() -> tuple[Any, Any]:
        return cupy.bincount(ids, minlength=n_expert), ids.argsort(kind="stable")

    assert all(map(cupy.array_equal, one_call() + three_calls() + replay()[:2], with_cupy() * 3))
    wide, narrow = (
        in_torch(partial(peers.group, n_expert=n_expert, key=key), ids, waits=True)
        for key in ("int64", "uint8")
    )
    eager, compiled = eager_and_compiled(
        partial(peers.group_without_waiting, n_expert=n_expert), ids
    )
    rivals = Job(with_cupy), Job(wide.call, eager.replay), compiled
    times = both_ways(Job(one_call, replay), Job(three_calls), *rivals, narrow)
    for way, (one, three, *others, narrowed) in times.items():
        own = against(one, others), against(three, others)
        row(way, n_token, n_expert, topk, *own, *others, narrowed)


def time_moving(n_token: int, topk: int, width: int) -> None:
    n_byte = 2 * width * n_token * (1 + topk)  # each token once and each slot once
    if 8 * n_byte > cupy.cuda.Device().mem_info[0]:  # each graph keeps its own result
        row("too large for this GPU", "", n_token, topk, width)
        return
    copies = time_copy(n_byte)
    x = rng.standard_normal((n_token, width), np.float32).astype(np.float16)
    weights = rng.random((n_token, topk), np.float32).astype(np.float16)
    _, pos = kernels_cupy.group_by_expert(rng.integers(64, size=(n_token, topk)), 64)

    def report(op: str, times: dict[str, list[float]]) -> None:
        for way, (time, *others) in times.items():
            (copy,) = copies[way]
            speed = n_byte / time / 1e3, f"{copy / time:.0%}"
            row(way, op, n_token, topk, width, time, *others, copy, *speed)
        release_memory()

    release_memory()
    report("permute", time_permute(x, pos, topk))
    report("combine", time_combine(kernels_cupy.permute(x, pos, topk), pos, weights))


def time_copy(n_byte: int) -> dict[str, list[float]]:
    """A device-to-device copy that reads and writes `n_byte` in all."""
    source = rng.random(n_byte // 8, np.float32)
    target = cupy.empty_like(source)
    return both_ways(ours(target.data.copy_from_device_async, source.data, source.nbytes))


def time_permute(x: Any, pos: Any, topk: int) -> dict[str, list[float]]:
    with_ours = ours(kernels_cupy.permute, x, pos, topk)
    assert cupy.array_equal(with_ours.replay()[::97], x[pos[::97] // topk])
    rivals = eager_and_compiled(partial(peers.permute, topk=topk), x, pos)
    return both_ways(with_ours, Job(lambda: x.take(pos // topk, axis=0)), *rivals)


def time_combine(rows: Any, pos: Any, weights: Any) -> dict[str, list[float]]:
    with_ours = ours(kernels_cupy.combine, rows, pos, weights)
    inverse = pos.argsort().reshape(weights.shape)  # the peers get this for free

    def with_cupy() -> Any:
        return sum(w[:, None] * rows[r] for w, r in zip(weights.T, inverse.T, strict=True))

    assert cupy.allclose(with_ours.replay()[::97], with_cupy()[::97], rtol=0.01, atol=0.01)
    eager = in_torch(peers.combine, rows, inverse, weights)
    compiled = in_torch(peers.combine_in_steps, rows, inverse, weights, compiled=True)
    return both_ways(with_ours, Job(with_cupy), eager, compiled)


def time_the_rest(n_token: int, width: int) -> None:
    """The ops that have no table of their own, on DeepSeek-V3's routing."""
    n_expert, _, options = GATES["DeepSeek-V3"]
    k, logits = options["k"], rng.standard_normal((n_token, n_expert), np.float32)
    weights, ids = kernels_cupy.topk_gate(logits, **options)
    counts, pos = kernels_cupy.group_by_expert(ids, n_expert)
    capacity = cupy.full(n_expert, n_token * k // n_expert)  # about half the experts overflow
    x = rng.standard_normal((n_token, width), np.float32).astype(np.float16)
    rows = kernels_cupy.permute(x, pos, k)
    for op, args in {
        "topk_gate_grad": (weights, logits, ids),
        "topk_grad": (weights, ids, n_expert),
        "random_routing": (ids[:, :2].copy(), weights[:, :2].copy(), weights[:, 2].copy()),
        "number_count": (ids, n_expert),
        "limit_by_capacity": (counts, capacity, 1),
        "prune_gate_by_capacity": (ids, capacity, n_expert, 1),
        "prune_gate_by_score": (ids, weights, capacity),
        "group_padded": (ids, n_expert, 128),
        "permute_grad": (rows, pos, n_token, k),
        "combine_grad": (x, rows, pos, weights),
    }.items():
        job = ours(getattr(kernels_cupy, op), *args, **(DEEPSEEK if op == "topk_gate_grad" else {}))
        row(op, n_token, width, *(time for (time,) in both_ways(job).values()))


_SIZES, _PEERS = "Way|Tokens|Experts|Top-k", "CuPy|PyTorch|torch.compile"
TABLES = {  # the title, the columns, the function that prints rows, and its cases
    "gate": (
        "The fused gate, float32",
        "Way|Tokens|Model|Ours|PyTorch|torch.compile",
        time_gate,
        list(itertools.product(TOKENS, GATES)),
    ),
    "topk": ("Top-k, float32", f"{_SIZES}|Ours|{_PEERS}", time_topk, ROUTINGS),
    "grouping": (
        "Count plus positions, int64",
        f"{_SIZES}|One call|Three calls|{_PEERS}|PyTorch, uint8 keys",
        time_grouping,
        ROUTINGS,
    ),
    "moving": (
        "Permute and combine, float16",
        f"Way|Op|Tokens|Top-k|Width|Ours|{_PEERS}|Copy|GB/s|Of copy",
        time_moving,
        MOVES,
    ),
    "rest": (
        "The other ops, 256 experts, top-8",
        "Op|Tokens|Width|Call|Replay",
        time_the_rest,
        [(4 * K, 7168), (64 * K, 7168)],
    ),
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(TABLES):
        sys.exit(f"there is no table {min(unknown)}; choose among {', '.join(TABLES)}")
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}, PyTorch {torch.__version__ if torch else 'missing'}")
    for name in names or TABLES:
        title, columns, time_case, cases = TABLES[name]
        print(f"\n{title}, in µs\n")
        row(*columns.split("|"))
        print("|" + "--:|" * len(columns.split("|")))
        for case in cases:
            release_memory()
            time_case(*case)


if __name__ == "__main__":
    main(sys.argv[1:])
