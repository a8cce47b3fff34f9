"""The split rule. Indices are kept as runs, so that an axis of any length costs nothing."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import cast

import numpy as np
from numpy.typing import NDArray

from simmesh.layout.placement import Cut

# Indices along one axis, in the order in which a block stores them.
Runs = tuple[range, ...]


def chunk(whole: range, parts: int, index: int) -> range:
    """The split rule: chunks of ceil(n / parts), so 5 over 4 is 2, 2, 1, 0."""
    size = -(-len(whole) // parts)
    return whole[index * size : (index + 1) * size]


@lru_cache(maxsize=16_384)
def piece(length: int, parts: int, index: int, cut: Cut = 1) -> Runs:
    """The indices that position `index` of `parts` takes from an axis of `length`."""
    if isinstance(cut, tuple):
        start = sum(cut[:index])
        return merge([range(start, start + cut[index])])
    sections = (chunk(range(length), cut, section) for section in range(min(cut, length)))
    return merge(chunk(section, parts, index) for section in sections)


@lru_cache(maxsize=1024)
def pieces(length: int, parts: int, cut: Cut = 1) -> tuple[Runs, ...]:
    """Every position's piece. Given lengths say themselves how many positions there are."""
    parts = len(cut) if isinstance(cut, tuple) else parts
    return tuple(piece(length, parts, index, cut) for index in range(parts))


def merge(runs: Iterable[range]) -> Runs:
    """Drop empty runs and join neighbours, so that equal indices give equal runs."""
    merged: list[range] = []
    for run in filter(None, runs):
        if merged and merged[-1].stop == run.start:
            merged[-1] = range(merged[-1].start, run.stop)
        else:
            merged.append(run)
    return tuple(merged)


def count(runs: Runs) -> int:
    return sum(map(len, runs))


def select(runs: Runs, picks: Runs) -> Runs:
    """The entries of `runs` at the offsets `picks`: `runs[picks]`, were both arrays."""
    chosen = []
    for pick in picks:
        offset = 0
        for run in runs:
            chosen.append(run[max(pick.start - offset, 0) : max(pick.stop - offset, 0)])
            offset += len(run)
    return merge(chosen)


def overlap(first: Runs, second: Runs) -> Runs:
    """The indices in both."""
    return merge(range(max(a.start, b.start), min(a.stop, b.stop)) for a in first for b in second)


def locate(runs: Runs, wanted: Runs) -> Runs:
    """The offsets in `runs` of the indices `wanted`: the inverse of `select`."""
    offsets = []
    for want in wanted:
        offset = 0
        for run in runs:
            shift = offset - run.start
            start, stop = max(run.start, want.start), min(run.stop, want.stop)
            offsets.append(range(start + shift, stop + shift))
            offset += len(run)
    return merge(offsets)


def to_array(runs: Runs) -> NDArray[np.int64]:
    return np.concatenate([np.arange(r.start, r.stop, dtype=np.int64) for r in runs or [range(0)]])


def to_index(axes: Iterable[Runs]) -> tuple[slice | NDArray[np.int64], ...]:
    """A NumPy index for these runs along each axis. It is all slices wherever it can be."""
    axes = tuple(axes)
    index = tuple(map(_as_slice, axes))
    if None not in index:
        return cast("tuple[slice, ...]", index)
    return np.ix_(*map(to_array, axes))


def _as_slice(runs: Runs) -> slice | None:
    if len(runs) == 1:
        return slice(runs[0].start, runs[0].stop)
    return None if runs else slice(0)
