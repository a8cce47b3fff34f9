"""A few places by which two arrays that share values can be recognised, without comparing them all.

A landmark is the largest value of a stretch, with the values that follow it. A value that is the
largest in a stretch of a piece is likely to be so in a stretch of the reference too, however the
piece was cut, so both sides choose the same landmarks without knowing of each other.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from simmesh.compare.measure import probes
from simmesh.formats.stored import Array

WINDOW = 4  # values in a landmark
_LANDMARKS = 256  # in a small array
_STRETCH = 1024  # in a large one there is a landmark for so many values
_COMMON = 8  # a landmark that more tensors share tells nothing


def as_numbers(array: Array) -> Array:
    """The array in a dtype that NumPy computes with, and that has no NaN or infinity."""
    if array.dtype.kind == "c":
        array = array.real
    wide = np.float32 if array.dtype.itemsize <= 4 and array.dtype.kind not in "iu" else np.float64
    numbers: Array = np.fmin(np.fmax(array.astype(wide, copy=False), -1e15), 1e15)
    return numbers


def _stretch(size: int) -> int:
    return min(max(size // _LANDMARKS, 1), _STRETCH)


def peaks(array: Array, stretch: int) -> Array:
    """The flat index of the largest value in each stretch."""
    flat = array.reshape(-1)
    if stretch == 1:
        return np.arange(flat.size)
    if flat.dtype.itemsize == 2:  # positive 16-bit floats sort as their bits do, and much faster
        flat = flat.view(np.int16)
    whole = flat[: flat.size - flat.size % stretch].reshape(-1, stretch)
    found: Array = whole.real.argmax(axis=1) + np.arange(len(whole)) * stretch
    return found


def windows(array: Array, starts: Array, step: int) -> tuple[Array, Array]:
    """(starts, values) of the windows, in steps of `step`, that fit and are not constant."""
    starts = starts[starts + (WINDOW - 1) * step < array.size]
    values = as_numbers(array.reshape(-1)[starts[:, None] + step * np.arange(WINDOW)])
    telling = (values[:, 1:] != values[:, :-1]).sum(axis=1) >= WINDOW - 2
    return starts[telling], values[telling]


def anchors(
    piece: Array, reference: Array, steps: tuple[int, int], allowed: float
) -> Iterator[tuple[int, int]]:
    """Pairs of flat indices at which both have the same window, to within `allowed`."""
    stretch = _stretch(min(piece.size, reference.size))
    sides = [
        windows(x, peaks(x, stretch), step)
        for x, step in zip((piece, reference), steps, strict=True)
    ]
    flipped = piece.size > reference.size
    (few_starts, few), (many_starts, many) = sides[::-1] if flipped else sides
    if not len(many):
        return
    order = many[:, -1].argsort()  # peaks are all alike, and the values after them are not
    many_starts, many = many_starts[order], many[order]
    some = slice(None, None, max(1, len(few) // _LANDMARKS))
    few_starts, few = few_starts[some], few[some]
    lows = np.searchsorted(many[:, -1], few[:, -1] - allowed, "left")
    highs = np.searchsorted(many[:, -1], few[:, -1] + allowed, "right")
    found = []
    for at in np.flatnonzero(highs > lows).tolist():
        gaps = np.abs(many[lows[at] : highs[at]] - few[at]).max(axis=1)
        if (gap := gaps.min()) <= allowed:
            found.append((gap, int(few_starts[at]), int(many_starts[lows[at] + gaps.argmin()])))
    for _, ours, theirs in sorted(found):
        yield (theirs, ours) if flipped else (ours, theirs)


def _keys(array: Array, stretch: int) -> Array:
    """The landmarks along the rows and down the columns, each as one number.

    That is the window rounded to bf16, so that it survives a cast and float32's rounding.
    """
    starts = peaks(array, stretch)
    steps = (1, array.shape[-1]) if array.ndim > 1 else (1,)
    values = np.concatenate([windows(array, starts, step)[1] for step in steps])
    bits = values.astype(np.float32).view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    keys = np.sort(np.ascontiguousarray(rounded).view(np.uint64).ravel())
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


class Index:
    """The landmarks of many tensors, to ask which of them a piece has values of."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        found, self._stretches = [], []
        for array in arrays:
            found.append(_keys(array, _stretch(array.size)))
            self._stretches.append(_stretch(array.size))
        keys = np.concatenate([np.zeros(0, np.uint64), *found])
        owners = np.repeat(np.arange(len(found), dtype=np.int32), list(map(len, found)))
        order = keys.argsort()
        self._keys, self._owners = keys[order], owners[order]

    def owners(self, piece: Array) -> dict[int, float]:
        """The tensors that have landmarks of the piece, and the share of those they could have."""
        keys = _keys(np.atleast_1d(piece), stretch := _stretch(piece.size))
        lows, highs = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        counts = np.where(highs - lows > _COMMON, 0, highs - lows)
        at = np.repeat(lows - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        owners, landmarks = self._owners[at], np.repeat(np.arange(len(keys)), counts)
        votes = Counter(owners.tolist())
        if len(votes) > 1:  # a tensor that is only like the best one has some of that one's too
            best = [owner for owner, n in votes.items() if n >= 0.9 * max(votes.values())]
            taken = np.isin(owners, best)
            votes = Counter(owners[taken | ~np.isin(landmarks, landmarks[taken])].tolist())
        least = 1 + (len(self._keys) > _LANDMARKS**2)  # among many, one may agree by chance
        return {
            owner: n / max(len(keys) * min(stretch / self._stretches[owner], 1), _COMMON)
            for owner, n in sorted(votes.items())
            if n >= least
        }


def signature(array: Array) -> object:
    """Something hashable that equal arrays share, and others almost never."""
    return array.shape, array.flat[probes(array.size, _STRETCH)].tobytes()
