"""Launchers for grouping.cu: counting slots by expert, ranking them, and applying capacities."""

from __future__ import annotations

import numpy as np

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.launch import (
    BLOCK,
    IDS,
    WARP,
    DeviceArray,
    Kernels,
    c_type,
    capturing,
    ceil_div,
    dense,
    empty,
    instances,
    status,
    zeros,
)

WINDOW = 1024  # as in ranking.cuh
CHUNK = 2048  # likewise; a tile is a whole number of chunks
MAX_TILES = 256  # enough to fill a GPU, and few enough for each block to sum those before it
ONE_LAUNCH = 16384  # up to this many slots, a second launch costs more than it saves

KERNELS = Kernels(
    "grouping.cu",
    *instances("count", IDS.values()),
    *instances("running_total", IDS.values()),
    *instances("assign_pos", IDS.values(), IDS.values()),
    *instances("prune_gate_by_capacity", IDS.values(), IDS.values()),
    *instances("limit_by_capacity", IDS.values(), IDS.values()),
)


@explained
def number_count(numbers: DeviceArray, upper_range: int) -> DeviceArray:
    """How many slots chose each expert. Ids outside [0, upper_range) are skipped."""
    numbers = dense("numbers", numbers)
    checks.number_count(numbers, upper_range)
    return _totals(numbers, int(upper_range), None)


@explained
def assign_pos(x: DeviceArray, cum_count: DeviceArray) -> DeviceArray:
    """The slots grouped by expert, ascending within each, without the dropped ones.

    This waits for the GPU even when unchecked, since the data decide the result's length.
    """
    x, cum_count = dense("x", x), dense("cum_count", cum_count)
    checks.assign_pos(x, cum_count)
    return _assign(x, cum_count, _table(x, cum_count.size))


@explained
def group_by_expert(x: DeviceArray, n_expert: int) -> tuple[DeviceArray, DeviceArray]:
    """`number_count` and `assign_pos` in one go: the counts and the positions, in `x`'s dtype."""
    x = dense("x", x)
    checks.group_by_expert(x, n_expert)
    n_expert = int(n_expert)
    counts, table = count_by_tile(x, n_expert)
    cum_count = empty(n_expert, x.dtype)
    KERNELS.launch(f"running_total<{c_type(x.dtype)}>", BLOCK, counts, n_expert, cum_count)
    return counts, _assign(x, cum_count, table)


@explained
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


@explained
def prune_gate_by_capacity(
    gate_idx: DeviceArray, expert_count: DeviceArray, n_expert: int, n_worker: int
) -> DeviceArray:
    """`gate_idx` with all but the first `expert_count[e]` slots of each expert `e` dropped."""
    gate_idx, expert_count = dense("gate_idx", gate_idx), dense("expert_count", expert_count)
    checks.prune_gate_by_capacity(gate_idx, expert_count, n_expert, n_worker)
    pruned = empty(gate_idx.shape, gate_idx.dtype)
    name = f"prune_gate_by_capacity<{c_type(gate_idx.dtype)}, {c_type(expert_count.dtype)}>"
    args = _table(gate_idx, expert_count.size), expert_count, pruned, status.address()
    KERNELS.launch(name, *tiling(gate_idx, expert_count.size), *args)
    if status.invalid():
        checks.valid_ids("gate_idx", gate_idx.get(), expert_count.size)
        checks.valid_counts("expert_count", expert_count.get())
    return pruned


def count_by_tile(ids: DeviceArray, n_expert: int) -> tuple[DeviceArray, DeviceArray | None]:
    """Each expert's slots, and from the same launch their `_table`."""
    table = _new_table(ids, n_expert)
    return _totals(ids, n_expert, table), table


def tiling(
    ids: DeviceArray, n_expert: int, tile: int | None = None
) -> tuple[int, DeviceArray, int, int, int]:
    """The threads for a kernel that works by tiles, and the four arguments that it starts with.

    There is a block for each tile and window. Empty input still gets one, to check the counts.
    """
    tile = tile or _tile(ids)
    n_block = (ceil_div(ids.size, tile) or 1) * (ceil_div(n_expert, WINDOW) or 1)
    return n_block * BLOCK, ids, ids.size, tile, n_expert


def _assign(x: DeviceArray, cum_count: DeviceArray, table: DeviceArray | None) -> DeviceArray:
    if capturing.get():
        raise RuntimeError(
            "assign_pos and group_by_expert wait for the length of pos, which a graph cannot do; "
            "use group_padded, with block_size=1 for no padding"
        )
    pos, n_expert = empty(x.size, cum_count.dtype), cum_count.size
    name = f"assign_pos<{c_type(x.dtype)}, {c_type(cum_count.dtype)}>"
    args = table, cum_count, pos, status.address(even_unchecked=True)
    KERNELS.launch(name, *tiling(x, n_expert), *args)
    invalid, size = status.wait()
    if invalid:
        ids = x.get()
        checks.valid_ids("x", ids, n_expert)
        counts = np.bincount(ids[ids != checks.DROPPED], minlength=n_expert)
        checks.valid_cum_count(cum_count.get(), counts)
    return pos if size == pos.size else pos[:size]


def _totals(ids: DeviceArray, n_expert: int, table: DeviceArray | None) -> DeviceArray:
    """Each expert's slots. Also fills `table`, if given."""
    one_block = ids.size <= ONE_LAUNCH  # with no atomics, nothing has to be zeroed first
    totals = (empty if one_block else zeros)(n_expert, ids.dtype)
    tiles = tiling(ids, n_expert, ONE_LAUNCH if one_block else None)
    KERNELS.launch(f"count<{c_type(ids.dtype)}>", *tiles, table, totals)
    return totals


def _table(ids: DeviceArray, n_expert: int) -> DeviceArray | None:
    """Each expert's slots in each tile, or None for an input so small that it needs no table."""
    table = _new_table(ids, n_expert)
    if table is not None:
        KERNELS.launch(f"count<{c_type(ids.dtype)}>", *tiling(ids, n_expert), table, None)
    return table


def _new_table(ids: DeviceArray, n_expert: int) -> DeviceArray | None:
    if ids.size <= ONE_LAUNCH:
        return None
    return empty((ceil_div(ids.size, _tile(ids)), n_expert), np.uint32)


def _tile(ids: DeviceArray) -> int:
    return CHUNK * (ceil_div(ids.size, MAX_TILES * CHUNK) or 1)
