"""Whole rows, which are tokens as a rule, that were lost or changed places."""

import math
from functools import partial

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, spell_rows
from simmesh.compare.evidence import Suspect
from simmesh.formats.stored import Array

_PROBES = 256  # rows whose new place is looked up
_FEATURES = 64  # columns that the lookup goes by


def rows_dropped(suspect: Suspect) -> Cause | None:
    """Some rows are zero and the others are right."""
    actual, expected = suspect.actual, suspect.expected
    if expected.dtype == bool or actual[suspect.worst_row].any():
        return None
    zero = ~np.asarray(actual.any(axis=-1))
    dropped: Array = zero & expected.any(axis=-1)
    # A count or an id that is wrong may well be 0.
    by_chance = suspect.evidence.stick.exact and actual.shape[-1] == 1 and dropped.sum() < 3
    restore = partial(np.copyto, src=expected, casting="unsafe", where=dropped[..., None])
    if zero.all() or by_chance or not suspect.mended_by(restore):
        return None
    return Cause(
        "rows_dropped",
        f"{spell_rows(suspect, dropped)} are zero, and the others are right.",
        "Look at expert capacity (its size, and the group that shares it), at padding masks, and "
        "at split sizes that leave a remainder.",
    )


def rows_permuted(suspect: Suspect) -> Cause | None:
    """The rows are the reference's, in another order."""
    wrong = suspect.wrong_rows
    if wrong.sum() < 2 or suspect.expected.dtype == bool or suspect.in_place:
        return None
    width = suspect.actual.shape[-1]
    limit = 0.0 if suspect.evidence.stick.exact else suspect.match.row
    if width > _FEATURES and not _moved(suspect, slice(_FEATURES // 2), 1.5 * limit, 4):
        return None  # a quick no, from a few columns
    if not (example := _moved(suspect, slice(None), limit, _PROBES)):
        return None
    return Cause(
        "rows_permuted",
        f"It has the right rows in the wrong order: {spell_rows(suspect, wrong).lower()} moved. "
        f"Counting straight through, row {example[0]} holds the reference's row {example[1]}.",
        "Look for a permutation that is applied where its inverse should be, or for pieces that "
        "are gathered in another order than they were cut.",
    )


def _moved(suspect: Suspect, columns: slice, limit: float, count: int) -> tuple[int, int] | None:
    """A row and where it came from, if the rows' sizes agree and `count` rows are all found."""
    actual, expected = (
        _finite(suspect, side[..., columns]).reshape(suspect.wrong_rows.size, -1)
        for side in (suspect.actual, suspect.expected)
    )
    width = actual.shape[1]
    scale = math.sqrt(suspect.evidence.stick.scales.min() * width / suspect.actual.shape[-1])
    rows = np.arange(len(actual))
    if width < 4:  # among many short rows, every one has a near neighbour by chance
        rounding = suspect.evidence.precision.unit / 2
        rows = np.flatnonzero(suspect.wrong_rows | (suspect.errors.rows > rounding))
        actual, expected = actual[rows], expected[rows]
        limit = min(limit, 0.1 / math.sqrt(len(rows)), rounding)
    sizes = [np.sort(side[:, 0] if width == 1 else _norms(side)) for side in (actual, expected)]
    if not (np.abs(sizes[0] - sizes[1]) <= limit * np.maximum(np.abs(sizes[1]), scale)).all():
        return None
    moved = np.flatnonzero(suspect.wrong_rows.ravel()[rows])
    probes = moved[:: -(-len(moved) // count)]
    for sought, among in ((actual[probes], expected), (expected[probes], actual)):
        gaps = _norms(sought - among[_nearest(sought, among)])
        # Rows that are all alike are near to each other anyway: the match must be much nearer.
        before = _norms(actual[probes] - expected[probes])
        if not (gaps <= np.minimum(limit * np.maximum(_norms(sought), scale), before / 3)).all():
            return None
    return int(rows[probes[0]]), int(rows[_nearest(actual[probes[:1]], expected)[0]])


def _finite(suspect: Suspect, side: Array) -> Array:
    """The values, with one ordinary number for every mask and infinity."""
    stick = suspect.evidence.stick
    if stick.exact:
        return side.astype(np.float64)
    side = side.astype(stick.dtype, copy=False)
    return np.where(stick.masks(side), -stick.rms, side) * stick.zoom if stick.has_masks else side


def _norms(rows: Array) -> Array:
    norms: Array = np.sqrt(np.vecdot(rows, rows).real)
    return norms


def _nearest(rows: Array, among: Array) -> Array:
    """For each row, the index of the nearest one in `among`."""
    width = rows.shape[1]
    if width > _FEATURES:  # a random projection keeps distances, sparse rows' too
        basis = np.random.default_rng(0).standard_normal((width, _FEATURES), np.float32)
        rows, among = rows @ basis, among @ basis
    rows, among = (side.astype(np.promote_types(side.dtype, np.float64)) for side in (rows, among))
    lengths = np.vecdot(among, among).real
    return np.array([np.argmin(lengths - 2 * (among @ row.conj()).real) for row in rows])
