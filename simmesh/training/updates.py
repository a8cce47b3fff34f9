"""An update is the change in a weight or buffer. The weight itself would hide a wrong one.

Storing the new value rounds it, often by as much as the update is large. But both runs start from
the same bits and gradients, so they round alike but for a few elements. Those few are let pass.
"""

from __future__ import annotations

import numpy as np

from simmesh.comm.reductions import is_float
from simmesh.formats.precision import lowest, precision_of
from simmesh.tensor.distarray import DistArray

_ULPS = 2  # by which an element may have been rounded the other way
_FEW, _SHARE = 2, 1 / 16  # a block may have so many of them, or so much of its update in them


def change(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    if not is_float(after.dtype):
        return after
    with np.errstate(invalid="ignore"):
        return np.where(after == before, 0.0, after.astype(np.float64) - before.astype(np.float64))


def changes_by_rank(
    parallel: DistArray, after: np.ndarray, before: np.ndarray
) -> dict[int, np.ndarray]:
    """The change in each rank's block. `after` is the reference's new value."""
    blocks, changes = parallel.locals(), {}
    for position, block in enumerate(blocks.values()):
        if id(block) not in changes:  # replicas share one array
            part = (*parallel.layout.index_at(position), ...)
            settled = _without_flips(block, after[part], before[part])
            changes[id(block)] = change(settled, before[part])
    return {rank: changes[id(block)] for rank, block in blocks.items()}


def _without_flips(ours: np.ndarray, theirs: np.ndarray, before: np.ndarray) -> np.ndarray:
    if not is_float(ours.dtype) or not is_float(theirs.dtype):
        return ours
    stored = lowest(map(precision_of, (ours.dtype, theirs.dtype)))
    gaps, moves = np.abs(change(ours, theirs)), np.abs(change(theirs, before))
    sizes = np.maximum(np.abs(theirs), np.abs(before)).astype(np.float64)
    flipped = (gaps > 0) & (gaps <= _ULPS * np.maximum(stored.eps * sizes, stored.tiny))
    rare = flipped.sum() <= _FEW or gaps[flipped].sum() <= _SHARE * moves.sum()
    if rare or ours.dtype != theirs.dtype:
        return np.where(flipped, theirs.astype(np.float64), ours.astype(np.float64))
    return ours
