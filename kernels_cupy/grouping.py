"""Launchers for grouping.cu: counting slots by expert, ranking them, and applying capacities."""

from __future__ import annotations

import numpy as np

from kernels_cupy import checks
from kernels_cupy.launch import (
    BLOCK,
    IDS,
    WARP,
    DeviceArray,
    Kernels,
    c_type,
    ceil_div,
    dense,
    empty,
    instances,
    status,
    zeros,
)

WINDOW = 1024  # as in grouping.cu
MIN_TILE = 1024  # slots
MAX_TILES = 256  # enough to fill a GPU, and few enough for each block to sum those before it
ONE_LAUNCH = 16384  # up to this many slots, a second launch costs more than it saves

KERNELS = Kernels(
    "grouping.cu",
    *instances("number_count", IDS.values()),
    *instances("count_tiles", IDS.values()),
    *instances("assign_pos", IDS.values(), IDS.values()),
    *instances("prune_gate_by_capacity", IDS.values(), IDS.values()),
    *instances("limit_by_capacity", IDS.values(), IDS.values()),
)


def number_count(numbers: DeviceArray, upper_range: int) -> DeviceArray:
    """How many slots chose each expert. Ids outside [0, upper_range) are skipped."""
    numbers = dense("numbers", numbers)
    checks.number_count(numbers, upper_range)
    n_expert = int(upper_range)
    tile, n_tile, n_thread = _tiling(numbers.size, n_expert, min_tile=ONE_LAUNCH)
    totals = (empty if n_tile == 1 else zeros)(n_expert, numbers.dtype)
    name = f"number_count<{c_type(numbers.dtype)}>"
    KERNELS.launch(name, n_thread, numbers, numbers.size, tile, n_expert, totals)
    return totals


def assign_pos(x: DeviceArray, cum_count: DeviceArray) -> DeviceArray:
    """The slots grouped by expert, ascending within each, without the dropped ones.

    This waits for the GPU even when unchecked, since the data decide the result's length.
    """
    x, cum_count = dense("x", x), dense("cum_count", cum_count)
    checks.assign_pos(x, cum_count)
    pos = empty(x.size, cum_count.dtype)
    _rank("assign_pos", x, cum_count, pos, status.address(even_unchecked=True))
    invalid, size = status.wait()
    if invalid:
        ids = x.get()
        checks.valid_ids("x", ids, cum_count.size)
        counts = np.bincount(ids[ids != checks.DROPPED], minlength=cum_count.size)
        checks.valid_cum_count(cum_count.get(), counts)
    return pos if size == pos.size else pos[:size]


def limit_by_capacity(
    expert_count: DeviceArray, capacity: DeviceArray, n_worker: int
) -> DeviceArray:
    """How many slots each worker may send to each expert. Lower workers are served first."""
    expert_count, capacity = dense("expert_count", expert_count), dense("capacity", capacity)
    checks.limit_by_capacity(expert_count, capacity, n_worker)
    granted = empty(expert_count.shape, expert_count.dtype)
    name = f"limit_by_capacity<{c_type(expert_count.dtype)}, {c_type(capacity.dtype)}>"
    args = expert_count, capacity, capacity.size, int(n_worker), granted, status.address()
    KERNELS.launch(name, capacity.size * WARP, *args)
    if status.invalid():
        checks.valid_counts("expert_count", expert_count.get())
        checks.valid_counts("capacity", capacity.get())
    return granted


def prune_gate_by_capacity(
    gate_idx: DeviceArray, expert_count: DeviceArray, n_expert: int, n_worker: int
) -> DeviceArray:
    """`gate_idx` with all but the first `expert_count[e]` slots of each expert `e` dropped."""
    gate_idx, expert_count = dense("gate_idx", gate_idx), dense("expert_count", expert_count)
    checks.prune_gate_by_capacity(gate_idx, expert_count, n_expert, n_worker)
    pruned = empty(gate_idx.shape, gate_idx.dtype)
    _rank("prune_gate_by_capacity", gate_idx, expert_count, pruned, status.address())
    if status.invalid():
        checks.valid_ids("gate_idx", gate_idx.get(), expert_count.size)
        checks.valid_counts("expert_count", expert_count.get())
    return pruned


def _rank(
    kernel: str, ids: DeviceArray, counts: DeviceArray, out: DeviceArray, address: int | None
) -> None:
    """Launch one of the kernels built on `rank_slots`. `counts` has an entry for each expert."""
    tile, n_tile, n_thread = _tiling(ids.size, counts.size, MIN_TILE)
    slots, table = (ids, ids.size, tile, counts.size), None
    if ids.size > ONE_LAUNCH:
        table = empty((n_tile, counts.size), np.uint32)
        KERNELS.launch(f"count_tiles<{c_type(ids.dtype)}>", n_thread, *slots, table)
    name = f"{kernel}<{c_type(ids.dtype)}, {c_type(counts.dtype)}>"
    KERNELS.launch(name, n_thread, *slots, table, counts, out, address)


def _tiling(n_slot: int, n_expert: int, min_tile: int) -> tuple[int, int, int]:
    """Slots to a tile, tiles, and threads. Empty input still gets a block, to check the counts."""
    tile = max(min_tile, ceil_div(n_slot, MAX_TILES * BLOCK) * BLOCK)
    n_tile, n_window = ceil_div(n_slot, tile) or 1, ceil_div(n_expert, WINDOW) or 1
    return tile, n_tile, n_tile * n_window * BLOCK
