"""Where the values of one piece lie in one tensor of the reference.

Both are seen as matrices, with the last axis along the rows. Whatever a stack does to a tensor
(split, fuse, interleave, repeat, transpose, reorder its tokens) leaves some rows and columns of the
piece equal to some rows and columns of the reference. A flat piece has runs of it instead.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from simmesh.compare.align.landmarks import WINDOW, anchors, as_numbers
from simmesh.compare.align.nearest import FEATURES, Rows
from simmesh.compare.measure import Axes, block_of, probes
from simmesh.compare.tiling import lengths_of
from simmesh.formats.stored import Array, Shape

Indices = slice | Array
_ATTEMPTS = 4  # anchors from which a patch is grown, before it is given up
_SHARP = 1e-3  # within a wider limit, a single value has an equal by chance


@dataclass(frozen=True, eq=False)
class Patch:
    """Some rows and columns of a piece, and the `axes` of the reference that they equal.

    The piece is first `transposed` in its last two axes, cut to the flat `span`, and folded to
    `width` columns. `unsure` marks the reference's rows that have an equal, and could be either.
    """

    axes: Axes
    width: int
    source: Axes
    transposed: bool = False
    span: slice | None = None
    unsure: Array | None = None
    picks: Array | None = None  # flat indices into the piece, in place of all of the above

    @property
    def size(self) -> int:
        return math.prod(lengths_of(self.axes))

    def is_upright(self, width: int) -> bool:
        """Whether its rows are rows of a piece of this width."""
        return self.width == width and not (self.span or self.transposed) and self.picks is None

    def take(self, piece: Array) -> Array:
        if self.picks is not None:
            return piece.reshape(-1)[self.picks]
        if self.transposed:
            piece = piece.swapaxes(-1, -2)
        if self.span:
            piece = piece.reshape(-1)[self.span]
        return block_of(piece.reshape(-1, self.width), self.source).reshape(lengths_of(self.axes))

    def within(self, span: slice, shape: Shape) -> Iterator["Patch"]:
        """The parts of it that a flat slice has, of a piece of this shape."""
        places = self.take(np.arange(math.prod(shape)).reshape(shape)) - span.start
        places = places.reshape(-1, places.shape[-1])
        inside = (places >= 0) & (places < span.stop - span.start)
        counts, (*rows, columns) = inside.sum(axis=1), map(spelled_out, self.axes)
        # A slice has whole rows and two partial ones. Rows with the same columns go together.
        kinds = counts * len(columns) + inside.argmax(axis=1)
        for kind in np.unique(kinds[counts > 0]):
            down = np.flatnonzero(kinds == kind)
            across = np.flatnonzero(inside[down[0]])
            axes = (*(compact(each[down]) for each in rows), compact(columns[across]))
            picks = places[np.ix_(down, across)].reshape(lengths_of(axes))
            yield replace(self, axes=axes, picks=picks)


def spelled_out(indices: Indices) -> Array:
    return np.arange(indices.start, indices.stop) if isinstance(indices, slice) else indices


def compact(indices: Array) -> Indices:
    """A slice where one will do, since that indexes without a copy."""
    if indices.size and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def whole_piece(axes: Axes) -> Patch:
    """The patch of a piece that is these rows and columns, and nothing else."""
    *rows, width = lengths_of(axes)
    return Patch(axes, width, (slice(0, math.prod(rows)), slice(0, width)))


def locate(piece: Array, reference: Array, limit: float) -> list[Patch]:
    """The parts of the piece that the reference has, to within the relative error `limit`."""
    if not (piece.size and reference.size and piece.ndim and reference.ndim):
        return []
    sample = as_numbers(reference.flat[probes(reference.size, 256)])
    allowed = limit * float(np.sort(np.abs(sample))[sample.size * 9 // 10])
    if reference.ndim == 1:
        return _in_vector(piece.reshape(-1), reference, limit, allowed)
    best = _runs(piece, reference, allowed) if piece.ndim == 1 else []
    matrix = reference.reshape(-1, reference.shape[-1])
    for transposed, view in _views(piece, matrix.shape[1]):
        if sum(patch.size for patch in best) >= min(piece.size, reference.size):
            break
        for patch in _patches(view, matrix, limit, allowed):
            if patch.size > max(sum(each.size for each in best), min(2 * WINDOW, piece.size) - 1):
                best = [replace(patch, transposed=transposed)]
            if patch.size >= min(piece.size, reference.size):
                break
    return best


def _in_vector(piece: Array, reference: Array, limit: float, allowed: float) -> list[Patch]:
    """In runs or, if that finds more and there are digits enough to tell, element by element."""
    runs = _runs(piece, reference, allowed)
    in_runs = sum(patch.size for patch in runs)
    if in_runs == piece.size or limit > _SHARP:
        return runs
    found = Rows(reference[:, None], limit).find(piece[:, None])
    if (found < 0).any() and (runs or limit * reference.size > _SHARP):
        return runs
    source = slice(0, 1), compact(np.flatnonzero(found >= 0))
    patch = Patch((compact(found[found >= 0]),), piece.size, source)
    return [patch] if patch.size > in_runs else runs


def _views(piece: Array, width: int) -> Iterator[tuple[bool, Array]]:
    """The piece as a matrix: as it is, with its heads merged or split, and transposed."""
    if piece.ndim == 1:
        return
    yield False, piece.reshape(-1, piece.shape[-1])
    if piece.shape[-1] > width and piece.shape[-1] % width == 0:
        yield False, piece.reshape(-1, width)
    if piece.ndim > 2 and piece.shape[-1] < piece.shape[-2] * piece.shape[-1] <= width:
        yield False, piece.reshape(-1, piece.shape[-2] * piece.shape[-1])
    yield True, piece.swapaxes(-1, -2).reshape(-1, piece.shape[-2])


def _patches(piece: Array, reference: Array, limit: float, allowed: float) -> Iterator[Patch]:
    """Patches grown from each guess at some columns, or some rows, that the two have in common."""
    (height, width), (their_height, their_width) = piece.shape, reference.shape
    if width == their_width:
        yield _with_columns(piece, reference, slice(0, width), slice(0, width), limit)
    if height == their_height:
        yield _with_rows(piece, reference, np.arange(height), np.arange(height), limit)
    for down in (False, True):
        steps = (width, their_width) if down else (1, 1)
        for ours, theirs in islice(anchors(piece, reference, steps, allowed), _ATTEMPTS):
            (i, j), (k, m) = divmod(ours, width), divmod(theirs, their_width)
            if down:
                seed = _around(piece[:, j], reference[:, m], i, k, allowed)
            else:
                columns = _around(piece[i], reference[k], j, m, allowed)
                found = Rows(reference[:, columns[1]], limit).find(piece[:, columns[0]])
                seed = np.flatnonzero(found >= 0), found[found >= 0]
            patch = _with_rows(piece, reference, *seed, limit)
            yield patch
            if patch.size > WINDOW * max(lengths_of(patch.axes)):  # no chance likeness
                return


def _around(ours: Array, theirs: Array, i: int, k: int, allowed: float) -> tuple[Array, Array]:
    """The indices around ours[i] and theirs[k] at which two lines agree."""
    offsets = np.arange(-min(i, k, FEATURES), min(len(ours) - i, len(theirs) - k, FEATURES))
    apart = np.abs(as_numbers(ours[i + offsets]) - as_numbers(theirs[k + offsets])) > allowed
    # The values next to a break may agree by chance.
    low = min(offsets[apart & (offsets < 0)].max(initial=-FEATURES - 3) + 3, 0)
    high = max(offsets[apart & (offsets >= 0)].min(initial=FEATURES + 2) - 2, WINDOW)
    run = offsets[(low <= offsets) & (offsets < high)]
    return i + run, k + run


def _with_rows(piece: Array, reference: Array, ours: Array, theirs: Array, limit: float) -> Patch:
    """Given some rows in common, find all the columns, and then all the rows."""
    some = probes(len(ours), FEATURES)
    found = np.full(1, -1)
    if some.size:
        found = Rows(reference[theirs[some]].T, limit).find(piece[ours[some]].T)
    columns = compact(np.flatnonzero(found >= 0)), compact(found[found >= 0])
    return _with_columns(piece, reference, *columns, limit)


def _with_columns(
    piece: Array, reference: Array, ours: Indices, theirs: Indices, limit: float
) -> Patch:
    """Given the columns in common, find all the rows."""
    if not lengths_of((ours,))[0]:
        return Patch((ours, ours), piece.shape[1], (ours, ours))
    rows = Rows(reference[:, theirs], limit)
    found = rows.find(piece[:, ours])
    source = compact(np.flatnonzero(found >= 0)), ours
    unsure = rows.repeated if rows.repeated.any() else None
    return Patch((compact(found[found >= 0]), theirs), piece.shape[1], source, unsure=unsure)


def _runs(piece: Array, reference: Array, allowed: float) -> list[Patch]:
    """The stretches of a flat piece that are stretches of the flattened reference."""
    flat, width = reference.reshape(-1), reference.shape[-1]
    ends = [(0, 0), (piece.size - 1, flat.size - 1)]  # these also serve a constant tensor
    pending = [*ends, *anchors(piece, flat, (1, 1), allowed)][::-1]
    taken, patches = np.zeros(piece.size, bool), []
    while pending:
        i, k = pending.pop()
        if taken[i]:
            continue
        back = agreeing(piece[:i][::-1], flat[:k][::-1], allowed)
        length = back + agreeing(piece[i:], flat[k:], allowed)
        i, k = i - back, k - back
        if length < min(WINDOW, piece.size, flat.size):
            continue
        taken[i : i + length] = True
        patches += flat_patches(i, k, length, reference.shape)
        if reference.ndim > 1 and i + length < piece.size:  # a column shard goes on a row below
            start = k + length + width - piece[i + length :][:width].size
            pending += _nearby(piece, i + length, flat, max(start, k + length), width, allowed)
    return patches


def _nearby(
    piece: Array, i: int, flat: Array, start: int, count: int, allowed: float
) -> list[tuple[int, int]]:
    """An anchor for the window at piece[i], among the `count` places from `start` on."""
    window = as_numbers(piece[i : i + WINDOW])
    stretch = as_numbers(flat[start : start + count + window.size])
    if stretch.size < window.size:
        return []
    gaps = np.abs(np.lib.stride_tricks.sliding_window_view(stretch, window.size) - window).max(1)
    return [(i, start + int(gaps.argmin()))] if gaps.min() <= allowed else []


def agreeing(ours: Array, theirs: Array, allowed: float) -> int:
    """How many values agree from the start. It looks at twice as many each time."""
    done, most = 0, min(ours.size, theirs.size)
    while done < most:
        stop = min(2 * done + 64, done + (1 << 18), most)
        apart = np.abs(as_numbers(ours[done:stop]) - as_numbers(theirs[done:stop])) > allowed
        if apart.any():
            return done + int(apart.argmax())
        done = stop
    return most


def flat_patches(i: int, k: int, length: int, shape: Shape) -> list[Patch]:
    """piece[i : i + length] as the flat reference from k on: a row's end, rows, a row's start."""
    if len(shape) == 1:
        return [replace(whole_piece((slice(k, k + length),)), span=slice(i, i + length))]
    patches, width = [], shape[-1]
    while length:
        row, column = divmod(k, width)
        across = min(width - column, length)
        down = length // width if across == width else 1
        patch = whole_piece((slice(row, row + down), slice(column, column + across)))
        patches.append(replace(patch, span=slice(i, i + patch.size)))
        i, k, length = i + patch.size, k + patch.size, length - patch.size
    return patches
