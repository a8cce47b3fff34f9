"""How far pieces are from the reference: over the whole tensor, and row by row.

A row lies along the last axis, so it is one token of an activation. In bf16 one wrong token among
hundreds moves the whole tensor less than rounding does, but it stands out among the rows.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from simmesh.formats.precision import is_exact
from simmesh.formats.stored import Array, Shape

Axes = tuple[slice | Array, ...]  # the indices of a block along each axis

_CHUNK = 1 << 16  # elements compared at a time, so that the temporaries stay in the cache
_LONG_VECTOR = 1 << 20
_MASK = -9e3  # attention masks are -1e4 or lower


@dataclass(frozen=True)
class Copy:
    """One copy of a block, and the ranks that hold it or that it is the reduction of."""

    ranks: tuple[int, ...]
    values: Array
    slack: Array | None = None  # the rounding of its Partial addends, element by element


@dataclass(frozen=True)
class Errors:
    """Relative L2 errors. For integers, the share of the elements that differ."""

    whole: float
    worst: float  # of the rows
    rows: Array
    by_rank: dict[int, float]


def as_index(axes: Axes) -> tuple[Any, ...]:
    """The NumPy index that takes these indices along each axis."""
    if sum(not isinstance(axis, slice) for axis in axes) <= 1:
        return (*axes, ...)
    return np.ix_(*(np.arange(a.start, a.stop) if isinstance(a, slice) else a for a in axes))


def wide_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """A dtype of 32 bits or more that holds the values of all these."""
    if any(dtype.kind == "c" for dtype in dtypes):
        return np.dtype(np.complex128)
    return np.dtype(np.float64 if any(dtype.itemsize > 4 for dtype in dtypes) else np.float32)


class Yardstick:
    """A reference tensor, made ready to measure blocks against. Use it with warnings off."""

    def __init__(self, reference: Array, piece_dtype: np.dtype[Any], gradient: bool) -> None:
        self.shape = reference.shape
        self.exact = is_exact(reference.dtype)
        self.dtype = wide_dtype(reference.dtype, piece_dtype)
        # The elements of a vector are its rows: one loss or one id for each token.
        self._as_column = reference.ndim <= 1 and reference.size <= _LONG_VECTOR
        self.reference = self.with_rows(reference)
        self.zoom, self._mask_size = 1.0, 0.0
        self._ordinary = True
        self.norms = self._row_norms()  # squared, as are the scales
        self.total = float(self.norms.sum(dtype=np.float64))
        if not self.exact and not 1e-20 < self.total < -_MASK * -_MASK:
            self._survey()
        self.scales = np.maximum(self.norms, max(self._row_floor(gradient), 1e-37))

    def with_rows(self, array: Array) -> Array:
        """The array with at least two axes, the last of which runs along a row."""
        if self._as_column:
            return array.reshape(-1, 1)
        return array[None] if array.ndim == 1 else array

    @property
    def rms(self) -> float:
        return math.sqrt(self.total / max(self.reference.size, 1)) / self.zoom

    @property
    def has_masks(self) -> bool:
        return not self._ordinary

    def masks(self, expected: Array) -> Array:
        """Where these reference values are infinite, NaN, or the huge negatives of a mask."""
        wide = expected.astype(self.dtype, copy=False)
        masks: Array = ~np.isfinite(wide) | ((wide.real <= _MASK) & bool(self._mask_size))
        return masks

    def rms_error(self, errors: Errors) -> float:
        return errors.whole * math.sqrt(max(self.total, 1e-37) / self.reference.size) / self.zoom

    def _row_norms(self) -> Array:
        norms = np.empty(self.reference.shape[:-1], np.finfo(self.dtype).dtype)
        if self.exact:
            norms.fill(self.reference.shape[-1])
            return norms
        for at in _chunks(self.reference.shape):
            norms[at] = _row_squares(self.tame(self.reference[at], self.reference[at])[1])
        return norms

    def _survey(self) -> None:
        """Look for what would swamp a norm: infinities, masks, and squares out of range."""
        peak, mask = 0.0, math.inf
        for at in _chunks(self.reference.shape):
            values = self.reference[at].astype(self.dtype, copy=False)
            sizes, finite, low = np.abs(values), np.isfinite(values), values.real <= _MASK
            self._ordinary &= bool(finite.all())
            peak = max(peak, float(sizes.max(initial=0, where=finite & ~low)))
            mask = min(mask, float(sizes.min(initial=np.inf, where=finite & low)))
        if mask < math.inf and mask > 16 * peak:
            self._mask_size = peak / 16 or 1.0
        elif mask < math.inf:
            peak = max(peak, mask)
        if peak and not 1e-8 < peak < 1e8:
            limit = np.finfo(self.dtype).maxexp - 2
            self.zoom = 2.0 ** min(max(-math.frexp(peak)[1], -limit), limit)
        self._ordinary &= self.zoom == 1 and not self._mask_size
        if not self._ordinary:
            self.norms = self._row_norms()
            self.total = float(self.norms.sum(dtype=np.float64))

    def tame(self, values: Array, expected: Array) -> tuple[Array, Array]:
        """Both arrays in the working dtype, with nothing in them that would swamp a norm."""
        actual = values.astype(self.dtype, copy=False)
        wanted = expected.astype(self.dtype, copy=False)
        if self._ordinary:
            return actual, wanted
        finite = np.isfinite(wanted)
        same = (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))
        actual = np.where(finite, actual, np.where(same, 0, np.nan).astype(self.dtype))
        wanted = np.where(finite, wanted, 0)
        if self._mask_size:  # shrink each mask to the size of an ordinary value
            masked = wanted.real <= _MASK
            # Each dtype's own lowest number is the same mask: -65504 in fp16, -3e38 in fp32.
            both_lowest = (values.dtype == np.float16) & (actual.real <= -65000) & (wanted < -1e38)
            ratio = np.where(both_lowest & np.isfinite(actual), 1, actual / wanted)
            actual = np.where(masked, ratio * self._mask_size, actual)
            wanted = np.where(masked, self._mask_size, wanted)
        return actual * self.zoom, wanted * self.zoom

    def _row_floor(self, gradient: bool) -> float:
        """A small row carries the rounding of its neighbours, so it is measured by their size."""
        mean = self.total / max(self.norms.size, 1)
        if gradient or not self.total or self.norms.max() < 4 * mean:
            return mean
        # A few huge tokens, which trained models have, must not excuse all the others.
        live = self.norms[self.norms > 0]
        ninth_decile = live.size * 9 // 10 - (live.size > 1)
        return min(mean, 4 * float(np.partition(live, ninth_decile)[ninth_decile]))

    def measure(
        self, blocks: Iterable[tuple[Axes, Iterable[Copy]]], give_up: float = math.inf
    ) -> Errors:
        """The errors of blocks that tile the tensor. Of a block's copies, the worst counts.

        It stops at the first block with a row error above `give_up`.
        """
        squares = np.zeros_like(self.norms)
        by_rank: dict[int, float] = {}
        for axes, copies in blocks:
            if len(self.shape) < 2:
                along = axes[0] if axes else slice(0, 1)
                axes = (along, slice(0, 1)) if self._as_column else (slice(0, 1), along)
            rows = as_index(axes[:-1])
            expected, scales = self.reference[as_index(axes)], self.scales[rows]
            worst, error = None, 0.0
            for copy in copies:
                row_squares = self._squares(copy, expected)
                error = self._root((row_squares / scales).max(initial=0))
                by_rank.update(dict.fromkeys(copy.ranks, error))
                worst = row_squares if worst is None else np.maximum(worst, row_squares)
            squares[rows] += worst
            if error > give_up:
                return Errors(math.inf, math.inf, squares, by_rank)
        whole = self._root(float(squares.sum(dtype=np.float64)) / max(self.total, 1e-37))
        squares /= self.scales
        errors = squares if self.exact else np.sqrt(squares, out=squares)
        errors[np.isnan(errors)] = np.inf
        return Errors(whole, float(errors.max(initial=0)), errors, by_rank)

    def measure_whole(self, values: Array, slack: Array | None = None) -> Errors:
        axes = tuple(slice(0, n) for n in self.shape)
        return self.measure([(axes, [Copy((), values, slack)])])

    def _root(self, ratio: float) -> float:
        if math.isnan(ratio):
            return math.inf
        return float(ratio) if self.exact else math.sqrt(ratio)

    def _squares(self, copy: Copy, expected: Array) -> Array:
        """Each row's sum of squared differences."""
        values = self.with_rows(copy.values)
        squares = np.empty(values.shape[:-1], self.norms.dtype)
        for at in _chunks(values.shape):
            if self.exact:
                squares[at] = (values[at] != expected[at]).sum(axis=-1)
                continue
            actual, wanted = self.tame(values[at], expected[at])
            difference = actual - wanted
            if copy.slack is not None:
                slack = self.with_rows(copy.slack)[at] * self.zoom
                difference = np.maximum(np.abs(difference) - slack, 0)
            squares[at] = _row_squares(difference)
        return squares


def _row_squares(values: Array) -> Array:
    squares: Array = np.vecdot(values, values).real
    return squares


def _chunks(shape: Shape) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into runs of whole rows."""
    size = math.prod(shape)
    if size <= _CHUNK:
        yield (...,)
    elif len(shape) == 2 or size // shape[0] <= _CHUNK:
        step = max(1, _CHUNK * shape[0] // size)
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))
    else:
        yield from ((i, *rest) for i in range(shape[0]) for rest in _chunks(shape[1:]))
