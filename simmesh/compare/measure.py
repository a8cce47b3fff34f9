"""How far pieces are from the reference: over the whole tensor, and row by row.

A row lies along the last axis, so it is one token of an activation. In bf16 one wrong token among
hundreds moves the whole tensor less than rounding does, but it stands out among the rows.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from simmesh.formats.precision import is_exact
from simmesh.formats.stored import Array, Shape

# The indices of a block along each axis. Two of them may also index (all the rows, the columns).
Axes = tuple[slice | Array, ...]

_CHUNK = 1 << 16  # elements compared at a time, so that the temporaries stay in the cache
_LONG_VECTOR = 1 << 20
_SAMPLE = 512  # values, or rows, that stand for the rest
_MASK = -9e3  # attention masks are -1e4 or lower
_GAP = 16  # values so many times above all the others are of another kind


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
    squares: Array = field(default_factory=lambda: np.zeros(1))  # of each row's absolute error
    factors: tuple[Array, ...] = ()  # for some rows, their factor to the reference's, less 1
    crossings: int = 0  # values that are above zero in one run only
    replicas_agree: bool = True

    @cached_property
    def typical(self) -> float:
        """The error of the median row."""
        return median(self.rows)

    @cached_property
    def bulk(self) -> float:
        """The whole error, without the worst sixteenth of the rows."""
        if not 0 < self.whole < math.inf:
            return self.whole
        kept = self.squares.size - self.squares.size // 16
        rest = np.partition(self.squares.ravel(), kept - 1)[:kept].sum(dtype=np.float64)
        return self.whole * math.sqrt(rest / self.squares.sum(dtype=np.float64))


def median(values: Array) -> float:
    return float(np.partition(values.ravel(), values.size // 2)[values.size // 2])


@lru_cache(maxsize=256)
def probes(size: int, count: int) -> Array:
    """Flat indices from all over a tensor, in step with none of its axes."""
    if size <= count:
        return np.arange(size)
    return (np.arange(count) * 0.6180339887498949 % 1 * size).astype(np.int64)


def as_index(axes: Axes) -> tuple[Any, ...]:
    """The NumPy index that takes these indices along each axis."""
    if sum(not isinstance(axis, slice) for axis in axes) <= 1:
        return (*axes, ...)
    if len(axes) == 2:
        return np.ix_(*axes)  # type: ignore[arg-type]
    return np.ix_(*(np.arange(a.start, a.stop) if isinstance(a, slice) else a for a in axes))


def indexable(array: Array, axes: Axes) -> Array:
    """The array, with its leading axes merged if `axes` takes them as one."""
    return array.reshape(-1, array.shape[-1]) if len(axes) < array.ndim else array


def block_of(array: Array, axes: Axes) -> Array:
    block: Array = indexable(array, axes)[as_index(axes)]
    return block


def wide_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """A dtype of 32 bits or more that holds the values of all these."""
    if any(dtype.kind == "c" for dtype in dtypes):
        return np.dtype(np.complex128)
    return np.dtype(np.float64 if any(dtype.itemsize > 4 for dtype in dtypes) else np.float32)


class Yardstick:
    """A reference tensor, made ready to measure blocks against. Use it with warnings off.

    In an `activation`, a few huge values or tokens must not excuse an error in all the others.
    """

    def __init__(self, reference: Array, piece_dtype: np.dtype[Any], activation: bool) -> None:
        self.shape, self._activation = reference.shape, activation
        self.exact = is_exact(reference.dtype)
        self.dtype = wide_dtype(reference.dtype, piece_dtype)
        self.counts_crossings = False
        # The elements of a vector are its rows: one loss or one id for each token.
        self._as_column = reference.ndim <= 1 and reference.size <= _LONG_VECTOR
        self.reference = self.with_rows(reference)
        self.zoom, self._ordinary = 1.0, True
        self._huge, self._shrunk = math.inf, 0.0  # values of the first size count as the second
        self._take_norms()
        if not self.exact and (not 1e-20 < self.total < _MASK**2 or activation):
            self._survey()
        self.scales = np.maximum(self.norms, max(self._row_floor(), 1e-37))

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
        masks: Array = ~np.isfinite(wide) | (wide.real <= min(_MASK, -self._huge))
        return masks

    def rms_error(self, errors: Errors) -> float:
        size = max(self.reference.size, 1)
        return errors.whole * math.sqrt(max(self.total, 1e-37) / size) / self.zoom

    def _take_norms(self) -> None:
        """Each row's, squared, as are the scales."""
        self.norms = np.empty(self.reference.shape[:-1], np.finfo(self.dtype).dtype)
        if self.exact:
            self.norms.fill(self.reference.shape[-1])
        for at in () if self.exact else _chunks(self.reference.shape):
            values = self.reference[at].astype(self.dtype, copy=False)
            self.norms[at] = _row_squares(self.tame(values, values)[1])
        self.total = float(self.norms.sum(dtype=np.float64))

    def _survey(self) -> None:
        """Look for what would swamp a norm: infinities, masks, outliers, squares out of range."""
        sample = self.reference.flat[probes(self.reference.size, _SAMPLE)].astype(self.dtype)
        if self._activation:
            self._find_outliers(np.sort(np.abs(sample[np.isfinite(sample) & (sample != 0)])))
        expected = float(np.vdot(sample, sample).real) * self.reference.size / max(sample.size, 1)
        as_sampled = 1e-20 < self.total < min(_GAP * expected, 1e30) and sample.real.min() > _MASK
        if not as_sampled and not 1e-20 < self.total < _MASK**2:
            self._scan()
        self._ordinary &= self.zoom == 1 and not self._shrunk
        if not self._ordinary:
            self._take_norms()

    def _find_outliers(self, sizes: Array) -> None:
        """Those above a wide gap in the sorted sizes, unless what lies below it is only noise."""
        start = max(sizes.size // 4, _GAP)
        gaps = np.flatnonzero(sizes[start + 1 :] > _GAP * sizes[start:-1]) + start
        if gaps.size and sizes[gaps[0] + 1] < _GAP**3 * sizes[gaps[0]]:
            self._shrunk = float(sizes[gaps[0]])
            self._huge = self._shrunk * math.sqrt(_GAP)

    def _scan(self) -> None:
        peak, mask = 0.0, math.inf
        for at in _chunks(self.reference.shape):
            values = self.reference[at].astype(self.dtype, copy=False)
            sizes, finite, low = np.abs(values), np.isfinite(values), values.real <= _MASK
            self._ordinary &= bool(finite.all())
            peak = max(peak, float(sizes.max(initial=0, where=finite & ~low)))
            mask = min(mask, float(sizes.min(initial=np.inf, where=finite & low)))
        if mask < math.inf and mask > _GAP * peak:
            self._huge, self._shrunk = min(self._huge, mask), self._shrunk or peak / _GAP or 1.0
        elif mask < math.inf:
            peak = max(peak, mask)
        if peak and not 1e-8 < peak < 1e8:
            limit = np.finfo(self.dtype).maxexp - 2
            self.zoom = 2.0 ** min(max(-math.frexp(peak)[1], -limit), limit)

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
        if self._shrunk:
            huge = np.abs(wanted) >= self._huge
            # Each dtype's own lowest number is the same mask: -65504 in fp16, -3e38 in fp32.
            both_lowest = (values.dtype == np.float16) & (actual.real <= -65000) & (wanted < -1e38)
            ratio = np.where(both_lowest & np.isfinite(actual), 1, actual / wanted)
            actual = np.where(huge, ratio * self._shrunk, actual)
            wanted = np.where(huge, self._shrunk, wanted)
        return actual * self.zoom, wanted * self.zoom

    def _row_floor(self) -> float:
        """A small row carries the rounding of its neighbours, so it is measured by their size."""
        mean = self.total / max(self.norms.size, 1)
        if not self._activation or not self.total or self.norms.max() < 4 * mean:
            return mean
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
        factors: list[Array] = []
        self._crossings, agree = 0, True
        for axes, copies in blocks:
            if len(self.shape) < 2:
                along = axes[0] if axes else slice(0, 1)
                axes = (along, slice(0, 1)) if self._as_column else (slice(0, 1), along)
            rows = as_index(axes[:-1])
            by_row = (-1,) if len(axes) < self.reference.ndim else self.norms.shape
            expected, scales = block_of(self.reference, axes), self.scales.reshape(by_row)[rows]
            if len(self.shape) == 1 and not self._as_column:  # a long vector's blocks are its rows
                scales = scales * max(expected.size, 1) / self.reference.size
            worst, head, error = None, None, 0.0
            for copy in copies:
                row_squares = self._squares(copy, expected, factors if worst is None else None)
                error = self._root((row_squares / scales).max(initial=0))
                for rank in copy.ranks:
                    by_rank[rank] = max(error, by_rank.get(rank, 0.0))
                if worst is None:
                    worst, head = row_squares, copy.values.flat[:_GAP].tobytes()
                    continue
                agree &= head == copy.values.flat[:_GAP].tobytes() and (worst == row_squares).all()
                worst = np.maximum(worst, row_squares)
            assert worst is not None
            if len(axes) == 2 and not isinstance(axes[0], slice):  # a row may come twice
                np.add.at(squares.reshape(by_row), axes[0], worst)
            else:
                squares.reshape(by_row)[rows] += worst
            if error > give_up:
                return Errors(math.inf, math.inf, squares, by_rank)
        whole = self._root(float(squares.sum(dtype=np.float64)) / max(self.total, 1e-37))
        errors = squares / self.scales if self.exact else np.sqrt(squares / self.scales)
        errors[np.isnan(errors)] = np.inf
        peak = max(float(errors.max(initial=0)), *by_rank.values(), 0.0)
        return Errors(
            whole, peak, errors, by_rank, squares, tuple(factors), self._crossings, bool(agree)
        )

    def measure_whole(self, values: Array, slack: Array | None = None) -> Errors:
        axes = tuple(slice(0, n) for n in self.shape)
        return self.measure([(axes, [Copy((), values, slack)])])

    def _root(self, ratio: float) -> float:
        if math.isnan(ratio):
            return math.inf
        return float(ratio) if self.exact else math.sqrt(ratio)

    def _squares(self, copy: Copy, expected: Array, factors: list[Array] | None) -> Array:
        """Each row's sum of squared differences. Some rows' factors are added to `factors`."""
        values = self.with_rows(copy.values)
        squares = np.empty(values.shape[:-1], self.norms.dtype)
        for count, at in enumerate(_chunks(values.shape)):
            if self.exact:
                squares[at] = (values[at] != expected[at]).sum(axis=-1)
                continue
            actual, wanted = self.tame(values[at], expected[at])
            difference = actual - wanted
            if factors is not None and count % _GAP == 0:
                factors.append(np.vecdot(wanted, difference).real / _row_squares(wanted))
            if self.counts_crossings and factors is not None:
                self._crossings += int(np.count_nonzero((actual.real > 0) != (wanted.real > 0)))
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
