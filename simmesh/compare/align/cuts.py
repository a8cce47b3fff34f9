"""The ways in which a run cuts its axes. What one tensor shows is tried first on the next."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, islice, product

import numpy as np

from simmesh.compare.align.arrangement import Arrangement
from simmesh.compare.align.locate import Patch, compact, spelled_out
from simmesh.compare.roles import Holder
from simmesh.formats.stored import Array, Shape
from simmesh.layout import ProcessMesh

Slot = tuple[int, int]  # a rank, and which of its calls
Counts = Mapping[Holder, int]
_RECENT = 4  # known cuts that are tried on an axis
_CANDIDATES = 64


@dataclass(frozen=True, eq=False)
class Cut:
    """How one axis of the reference is shared out, or all of its leading axes as one.

    parts: for each index of a piece, the reference's index, or -1 where there is none.
    shown_by: the tensor on which it was found by value. None for a plain or a declared cut.
    """

    length: int
    parts: Mapping[Slot, Array]
    shown_by: str | None = None

    def part(self, holder: Holder) -> Array | None:
        """A weight has one call, and its cut holds for all of an activation's."""
        return self.parts.get((holder.rank, holder.call), self.parts.get((holder.rank, 1)))

    def fits(self, counts: Counts) -> bool:
        return all((p := self.part(h)) is not None and p.size == n for h, n in counts.items())

    @property
    def outline(self) -> object:
        """What two cuts share if either could be laid over the other's pieces."""
        return self.length, tuple((slot, part.size) for slot, part in sorted(self.parts.items()))


@dataclass(frozen=True)
class Grid:
    """An arrangement as a cut for each axis. `axes` may also be (all the rows, the columns)."""

    shape: Shape
    shapes: Mapping[Holder, Shape]
    axes: tuple[Cut, ...]

    def arrangement(self) -> Arrangement:
        return Arrangement(self.shape, self.shapes, {h: self.patches(h) for h in self.shapes})

    def patches(self, holder: Holder) -> list[Patch]:
        *leading, columns = (cut.part(holder) for cut in self.axes)
        assert columns is not None
        rows = np.zeros(1, np.int64)
        for cut, part in zip(self.axes, leading, strict=False):
            assert part is not None
            placed = (rows >= 0)[:, None] & (part >= 0)
            rows = np.where(placed, rows[:, None] * cut.length + part, -1).ravel()
        source = tuple(compact(np.flatnonzero(line >= 0)) for line in (rows, columns))
        axes = tuple(compact(line[line >= 0]) for line in (rows, columns))
        patch = Patch(axes if leading else axes[1:], columns.size, source)
        return [patch] if patch.size else []


class Cuts:
    """All that a run has shown so far. Equal cuts are one object."""

    def __init__(self, mesh: ProcessMesh) -> None:
        self._mesh = mesh
        self._known: dict[int, dict[object, Cut]] = {}  # by length, the latest last

    def learn(self, arrangement: Arrangement, shown_by: str | None) -> list[Grid]:
        """Take note of an arrangement's cuts: axis by axis if it has such, and by rows."""
        grids = []
        for grid in _grids(arrangement):
            axes = tuple(self._keep(replace(cut, shown_by=shown_by)) for cut in grid.axes)
            grids.append(replace(grid, axes=axes))
        return grids

    def _keep(self, cut: Cut) -> Cut:
        if all(np.array_equal(part, np.arange(cut.length)) for part in cut.parts.values()):
            cut = replace(cut, shown_by=None)
        known = self._known.setdefault(cut.length, {})
        key = tuple((slot, hash(part.tobytes())) for slot, part in sorted(cut.parts.items()))
        known[key] = known.pop(key, cut)
        return known[key]

    def candidates(self, shape: Shape, shapes: Mapping[Holder, Shape]) -> Iterator[Grid]:
        """The grids that known and plain cuts make for pieces of these shapes."""
        if not shape or not all(shapes.values()) or len(_slots(shapes)) < len(shapes):
            return
        views = []
        if all(len(local) == len(shape) for local in shapes.values()):
            views.append((shape, shapes))
        if len(shape) > 1 and {len(shape), *map(len, shapes.values())} != {2}:
            views.append((_as_matrix(shape), {h: _as_matrix(s) for h, s in shapes.items()}))
        for lengths, locals_ in views:
            options = [
                self._options(length, {holder: local[axis] for holder, local in locals_.items()})
                for axis, length in enumerate(lengths)
            ]
            yield from (Grid(shape, shapes, c) for c in islice(product(*options), _CANDIDATES))

    def _options(self, length: int, counts: Counts) -> list[Cut]:
        latest = islice(reversed(self._known.get(length, {}).values()), _CANDIDATES)
        known = islice((cut for cut in latest if cut.fits(counts)), _RECENT)
        options: dict[object, Cut] = {}
        for cut in (*known, *self._plain(length, counts)):
            parts = tuple(np.asarray(cut.part(holder)).tobytes() for holder in counts)
            if parts not in options or cut.shown_by is None:
                options[parts] = cut
        return list(options.values())

    def _plain(self, length: int, counts: Counts) -> Iterator[Cut]:
        """Consecutive parts, in the order of some mesh dims and then perhaps of the calls."""
        if length == 1:  # or the ranks have spelled out an axis that the reference broadcasts
            yield Cut(1, {(h.rank, h.call): np.zeros(n, np.int64) for h, n in counts.items()})
        dims = [dim for dim, size in enumerate(self._mesh.shape) if size > 1]
        places = {h: (*self._mesh.coordinate(h.rank), h.call) for h in counts}
        for how_many in range(len(dims) + 2):
            for chosen in combinations([*dims, -1], how_many):
                keys = {h: tuple(place[dim] for dim in chosen) for h, place in places.items()}
                sizes = dict(sorted((keys[holder], n) for holder, n in counts.items()))
                if sum(sizes.values()) == length and all(sizes[keys[h]] == counts[h] for h in keys):
                    ends = dict(zip(sizes, np.cumsum(list(sizes.values())), strict=True))
                    ranges = {key: np.arange(end - sizes[key], end) for key, end in ends.items()}
                    yield Cut(length, {(h.rank, h.call): ranges[key] for h, key in keys.items()})


def _slots(shapes: Mapping[Holder, Shape]) -> set[Slot]:
    return {(holder.rank, holder.call) for holder in shapes}


def _as_matrix(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def _grids(arrangement: Arrangement) -> Iterator[Grid]:
    """None unless each piece is one patch, as it stands. The last is by rows and columns."""
    shape, shapes = arrangement.shape, arrangement.shapes
    if not shape or not all(shapes.values()) or len(_slots(shapes)) < len(shapes):
        return
    rows, columns = {}, {}
    for holder, patches in arrangement.patches.items():
        slot, (height, width) = (holder.rank, holder.call), _as_matrix(shapes[holder])
        rows[slot], columns[slot] = np.full(height, -1), np.full(width, -1)
        for patch in patches:
            if (
                len(shape) == len(shapes[holder]) == 1 and patch.picks is None
            ):  # a vector may be in several runs
                columns[slot][patch.span or patch.source[1]] = spelled_out(patch.axes[0])
            elif len(shape) == 1 or len(patches) > 1 or not patch.is_upright(width):
                return
            else:
                rows[slot][patch.source[0]] = spelled_out(patch.axes[0])
                columns[slot][patch.source[1]] = spelled_out(patch.axes[-1])
    across = Cut(shape[-1], columns)
    if len(shape) == 1:
        yield Grid(shape, shapes, (across,))
        return
    if len(shape) > 2 and all(len(local) == len(shape) for local in shapes.values()):
        unsure = arrangement.unsure()
        lines = {
            (h.rank, h.call): _by_axis(rows[h.rank, h.call].reshape(local[:-1]), shape, unsure)
            for h, local in shapes.items()
        }
        if all(lines.values()):
            cuts = [
                Cut(length, {slot: line[axis] for slot, line in lines.items()})
                for axis, length in enumerate(shape[:-1])
            ]
            yield Grid(shape, shapes, (*cuts, across))
    yield Grid(shape, shapes, (Cut(math.prod(shape[:-1]), rows), across))


def _by_axis(rows: Array, shape: Shape, unsure: Array) -> list[Array]:
    """The index along each leading axis, if these row numbers are a product of such. Else []."""
    if not rows.size:
        return [np.full(length, -1) for length in rows.shape]
    trust = np.where(rows < 0, 0, 2 - unsure[rows])  # a row with an equal may be that one
    lines = []
    for axis, along in enumerate(np.unravel_index(rows.clip(0), shape[:-1])):
        values, weights = (
            np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (along, trust)
        )
        line = values[np.arange(len(values)), weights.argmax(axis=1)]
        if ((values != line[:, None]) & (weights == 2)).any():
            return []
        lines.append(np.where(weights.any(axis=1), line, -1))
    return lines
