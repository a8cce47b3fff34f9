"""Launchers for padding.cu: grouping that needs no wait for the GPU, and dropping by score."""

from __future__ import annotations

import numpy as np

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.grouping import count_by_tile, tiling
from kernels_cupy.launch import (
    BLOCK,
    IDS,
    DeviceArray,
    Kernels,
    c_type,
    dense,
    empty,
    float_format,
    instances,
    status,
)

KERNELS = Kernels(
    "padding.cu",
    *instances("padded_ends", IDS.values()),
    *instances("place_slots", IDS.values()),
    *instances("pad", IDS.values()),
    *instances("prune_gate_by_score", IDS.values()),
)


@explained
def group_padded(
    x: DeviceArray, n_expert: int, block_size: int
) -> tuple[DeviceArray, DeviceArray, DeviceArray, DeviceArray]:
    """`group_by_expert` in whole blocks of rows: `counts`, `pos`, `ends` and `block_experts`."""
    x = dense("x", x)
    n_block = checks.group_padded(x, n_expert, block_size)
    n_expert, block_size = int(n_expert), int(block_size)
    pos, block_experts = empty(n_block * block_size, x.dtype), empty(n_block, x.dtype)
    counts, ends = _place_slots(x, n_expert, block_size, pos, status.address())
    args = counts, ends, n_expert, pos.size, block_size, pos, block_experts
    KERNELS.launch(f"pad<{c_type(x.dtype)}>", pos.size, *args)
    if status.invalid():
        checks.valid_ids("x", x.get(), n_expert)
    return counts, pos, ends, block_experts


@explained
def prune_gate_by_score(
    gate_idx: DeviceArray, scores: DeviceArray, capacity: DeviceArray
) -> DeviceArray:
    """`gate_idx` with all but the `capacity[e]` highest-scoring slots of each expert dropped."""
    gate_idx, scores = dense("gate_idx", gate_idx), dense("scores", scores)
    capacity = dense("capacity", capacity)
    checks.prune_gate_by_score(gate_idx, scores, capacity)
    pos, pruned, verdict = empty(gate_idx.size, gate_idx.dtype), gate_idx.copy(), status.address()
    _, ends = _place_slots(gate_idx, capacity.size, 1, pos, verdict)
    name = f"prune_gate_by_score<{c_type(gate_idx.dtype)}>"
    capacity = capacity.astype(np.int64, copy=False)
    args = pos, ends, scores, float_format(scores.dtype), capacity, pruned, verdict
    KERNELS.launch(name, capacity.size * BLOCK, *args)
    if status.invalid():
        checks.valid_bids(gate_idx.get(), scores.get(), capacity.get())
    return pruned


def _place_slots(
    ids: DeviceArray, n_expert: int, block_size: int, pos: DeviceArray, verdict: int | None
) -> tuple[DeviceArray, DeviceArray]:
    """Put each slot in its row of `pos`. Returns each expert's count, and where its rows end."""
    counts, table = count_by_tile(ids, n_expert)
    ends, id_type = empty(n_expert, ids.dtype), c_type(ids.dtype)
    KERNELS.launch(f"padded_ends<{id_type}>", BLOCK, counts, n_expert, block_size, ends)
    KERNELS.launch(f"place_slots<{id_type}>", *tiling(ids, n_expert), table, ends, pos, verdict)
    return counts, ends
