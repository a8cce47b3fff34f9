"""How far apart a pair's tensors are, where that needs no layout found and no cause named."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from simmesh.comm.device import to_host
from simmesh.comm.reductions import is_float
from simmesh.training.looking import whole
from simmesh.training.pairs import Pair


def _blocks(pair: Pair) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each distinct block of the parallel run, with its part of the reference."""
    assert pair.parallel is not None
    value, reference = pair.parallel, whole(pair.reference)
    spread = value.blocks.spread
    for position in spread.over(spread.varying | value.layout.varying).positions:
        yield to_host(value.blocks.at(position)), reference[*value.layout.index_at(position), ...]


def is_identical(pair: Pair) -> bool:
    """Weights and most of an expert's tensors have the reference's very bits, and they are many."""
    value = pair.parallel
    if value is None or value.shape != pair.reference.shape or value.layout.partials:
        return False
    return all(np.array_equal(ours, theirs) for ours, theirs in _blocks(pair))


def gap(pair: Pair) -> float:
    """The largest error in any element, on any rank."""
    if pair.parallel is None or pair.parallel.shape != pair.reference.shape:
        return math.inf
    if pair.parallel.layout.partials:
        return distance(whole(pair.parallel), whole(pair.reference))
    return max(distance(ours, theirs) for ours, theirs in _blocks(pair))


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest between two elements. It is infinite where only one of them is finite."""
    with np.errstate(all="ignore"):
        gaps = np.abs(ours.astype(np.result_type(float, ours.dtype)) - theirs)
        worst = float(gaps.max(initial=0, where=ours != theirs))
    return math.inf if math.isnan(worst) else worst


def largest(values: np.ndarray) -> float:
    return distance(values, np.zeros(()))


def underflows(pair: Pair) -> bool:
    """Whether both runs' values are so small that they have lost digits, even in float32."""
    if pair.before or not is_float(pair.reference.dtype):
        return False
    reference = whole(pair.reference)
    least = 2.0**-1022 if reference.dtype == np.float64 else 2.0**-126
    if reference.size and abs(float(reference.flat[0])) >= least:
        return False
    return largest(reference) < least and gap(pair) < least
