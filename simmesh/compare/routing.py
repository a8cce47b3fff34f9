"""Tell a route that flipped between near-equal scores from a token that went astray."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from simmesh.formats.precision import lowest, precision_of
from simmesh.formats.stored import Array


@dataclass(frozen=True)
class RouteChanges:
    """The tokens whose experts differ, numbered in row-major order."""

    flipped: tuple[int, ...]  # within the rounding of the scores
    misrouted: tuple[int, ...]


def classify_routes(
    reference_ids: Array,
    ids: Array,
    reference_scores: Array,
    scores: Array | None = None,
    precision: DTypeLike | None = None,
) -> RouteChanges:
    """Sort the tokens on which two runs' top-k routing differs.

    Scores are [..., experts]. Ids are [..., k], or [...] for top-1. A token has flipped if what it
    chose scores, in the reference, within rounding of what the reference chose. With the run's own
    `scores` the test is sharper: its choice must also be the best by those.
    """
    tokens, experts = reference_scores.shape[:-1], reference_scores.shape[-1]
    if ids.shape != reference_ids.shape or tokens not in (ids.shape, ids.shape[:-1]):
        raise ValueError(
            f"ids of shapes {reference_ids.shape} and {ids.shape} do not go with scores of shape "
            f"{reference_scores.shape}: give [tokens, k] ids and [tokens, experts] scores"
        )
    k = 1 if tokens == ids.shape else ids.shape[-1]
    wanted, chosen = (each.reshape(-1, k).astype(np.int64) for each in (reference_ids, ids))
    changed = np.flatnonzero((wanted != chosen).any(axis=1))
    wanted, chosen = wanted[changed], chosen[changed]
    both = np.concatenate([wanted, chosen], axis=1)
    legal = ((both >= 0) & (both < experts)).all(axis=1)
    legal &= (np.diff(np.sort(chosen, axis=1), axis=1) != 0).all(axis=1)
    wanted, chosen = wanted.clip(0, experts - 1), chosen.clip(0, experts - 1)

    dtypes = [reference_scores.dtype, scores is not None and scores.dtype, precision]
    rounding = lowest(precision_of(d) for d in dtypes if d is not None and d is not False)
    table = reference_scores.reshape(-1, experts)[changed].astype(np.float64)
    size = np.abs(table).max(axis=1, initial=0, where=np.isfinite(table) & (table > -9e3))
    # Each of two scores may be off by a unit, and without a second opinion we allow half of that.
    margin = size * rounding.unit * (1 if scores is None else 2)
    legal &= _gap(table, wanted, chosen) <= margin
    if scores is not None:
        own = scores.reshape(-1, experts)[changed].astype(np.float64)
        # A softmax taken after the dump can round two neighbouring scores to one.
        legal &= _lead(own, wanted, chosen) <= 2 * size * rounding.eps
    return RouteChanges(tuple(changed[legal].tolist()), tuple(changed[~legal].tolist()))


def _differences(scores: Array, wanted: Array, chosen: Array) -> tuple[Array, Array]:
    """Score of the reference's choice minus the run's, slot by slot; and if it is a mere swap."""
    theirs, ours = (np.take_along_axis(scores, ids, axis=1) for ids in (wanted, chosen))
    swap = (np.sort(wanted, axis=1) == np.sort(chosen, axis=1)).all(axis=1, keepdims=True)
    # Top-k need not be sorted, so different experts are paired by score and not by slot.
    return np.where(swap, theirs - ours, np.sort(theirs, axis=1) - np.sort(ours, axis=1)), swap


def _gap(scores: Array, wanted: Array, chosen: Array) -> Array:
    gaps: Array = np.abs(_differences(scores, wanted, chosen)[0]).max(axis=1, initial=0)
    return gaps


def _lead(scores: Array, wanted: Array, chosen: Array) -> Array:
    """By how much the reference's experts beat the chosen ones."""
    differences, swap = _differences(scores, wanted, chosen)
    leads: Array = np.where(swap, 0, differences).max(axis=1, initial=0)
    return leads


def is_top_k(ids: Array, scores: Array) -> bool:
    """Whether these are the scores that the ids were chosen by."""
    tokens, experts = scores.shape[:-1], scores.shape[-1]
    k = 1 if tokens == ids.shape else ids.shape[-1]
    if not ids.size or k >= experts or ids.min() < 0 or ids.max() >= experts:
        return False
    table = scores.reshape(-1, experts).astype(np.float64)
    chosen = np.sort(np.take_along_axis(table, ids.reshape(-1, k).astype(np.int64), axis=1), axis=1)
    ranked = np.sort(table, axis=1)
    # Scores that are all equal, a mask say, would excuse any choice.
    decisive = (ranked[:, -1] > ranked[:, 0]).mean() > 0.5
    return bool(decisive and np.array_equal(chosen, ranked[:, -k:]))
