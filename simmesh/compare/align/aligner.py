"""Place the pieces that no layout places: as an earlier tensor was cut, or by their values."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from simmesh.compare.align.arrangement import Arrangement, Pieces, shapes_of
from simmesh.compare.align.cuts import Cuts, Grid, Slot
from simmesh.compare.align.landmarks import as_numbers
from simmesh.compare.align.locate import spelled_out
from simmesh.compare.align.placed import Placed, View
from simmesh.compare.align.search import by_value, end_to_end, fault, is_selection
from simmesh.compare.evidence import Evidence
from simmesh.compare.measure import probes
from simmesh.compare.roles import Holder
from simmesh.compare.tiling import Tile, Tiling
from simmesh.compare.verdict import is_quiet
from simmesh.formats.stored import Array, LazyArrays
from simmesh.layout import ProcessMesh

_GLANCE = 512  # values of a piece by which candidates are ranked
_PIECES = 4  # pieces that are looked at for that
_MEASURED = 3  # candidates that are then measured in full
UNRELATED = 0.6  # an error beyond this says nothing for a placement


class Aligner:
    """`views` are those of the run so far, by name. The caller adds to them."""

    def __init__(self, mesh: ProcessMesh, views: Mapping[str, View]) -> None:
        self._views, self._cuts = views, Cuts(mesh)
        self._grids: dict[str, list[Grid]] = {}
        self._learned: dict[object, list[Grid]] = {}
        self._calls: dict[int, dict[frozenset[Slot], None]] = {}

    @property
    def grids(self) -> Mapping[str, list[Grid]]:
        """The cuts of each tensor so far. They are worked out only once something needs them."""
        new = len(self._views) - len(self._grids)
        for name in list(islice(reversed(list(self._views) if new else []), new))[::-1]:
            view = self._views[name]
            # Tensors of one layout share their tiling, and those of one habit their patches.
            patches = view.arrangement.patches.values() if view.arrangement else ()
            key = id(view.tiling), *map(id, patches), *map(_slot, view.shapes), view.shape
            if key not in self._learned:
                shown_by = name if view.searched else min(view.follows, default=None)
                found = arrangement_of(view)
                self._learned[key] = self._cuts.learn(found, shown_by) if found else []
            self._grids[name] = [replace(g, shapes=view.shapes) for g in self._learned[key]]
        return self._grids

    def remember_calls(self, call: int, holders: Iterable[Holder]) -> None:
        """These micro-batches of the ranks make up that one of the reference."""
        known, slots = self._calls.setdefault(call, {}), frozenset(map(_slot, holders))
        known[slots] = known.pop(slots, None)

    def as_its_subject(self, evidence: Evidence, pieces: Pieces, subject: str) -> Placed | None:
        """A gradient or an update, under the map of the tensor that it belongs to."""
        view = self._views.get(subject)
        found = view and view.shape == evidence.reference.shape and arrangement_of(view)
        if not view or not found or not (carried := found.carried_to(pieces)):
            return None
        if not carried.copies().all():
            return Placed(fault=fault(carried, evidence, pieces, pooled=True))
        follows = view.follows | {subject} if view.searched else view.follows
        return _under(carried, evidence, pieces, follows=follows)

    def as_the_like(self, evidence: Evidence, pieces: Pieces, like: str) -> Placed:
        """Just as the tensor `like`, whose pieces had the same ranks, calls and shapes."""
        view = self._views[like]
        assert view.arrangement
        by_slot = {_slot(holder): found for holder, found in view.arrangement.patches.items()}
        own = {holder: piece for holder, piece in pieces.items() if _slot(holder) in by_slot}
        found = Arrangement(view.shape, shapes_of(own), {h: by_slot[_slot(h)] for h in own})
        return _under(
            found, evidence, own, follows=view.follows | {like} if view.searched else view.follows
        )

    def as_before(self, evidence: Evidence, pieces: Pieces, call: int | None) -> Iterator[Placed]:
        """Under cuts that are known or plain. Given a `call`, some pieces are of other calls."""
        shape = evidence.reference.shape
        if call is None and (flat := end_to_end(shape, pieces)):
            yield _under(flat, evidence, pieces)
        self.grids  # noqa: B018
        known = list(self._calls.get(call or 0, ()))[::-1][:_MEASURED]
        for slots in (*known, None):
            own = {h: piece for h, piece in pieces.items() if slots is None or _slot(h) in slots}
            grids = list(self._cuts.candidates(shape, shapes_of(own))) if own else []
            arranged = ((g, g.arrangement()) for g in _ranked(grids, evidence.reference, own))
            whole = ((grid, found) for grid, found in arranged if found.copies().all())
            for grid, found in islice(whole, _MEASURED):
                follows = frozenset(cut.shown_by for cut in grid.axes if cut.shown_by)
                yield _under(found, evidence, own, follows=follows)

    def search(self, evidence: Evidence, pieces: Pieces, pooled: bool, tiled: bool) -> Placed:
        """By the tensor's own values. If its shapes have `tiled` it, no piece is mere padding."""
        placed = Placed()
        for found in by_value(evidence, pieces, every=tiled and not pooled):
            located = found.located()
            if pooled:  # another call may have some equal rows, such as one token's embedding
                whole = located.without(located.left_over())
                found = located = whole if whole.copies().all() else located
            cause = fault(found, evidence, pieces, pooled)
            if cause is None and (not tiled or pooled or len(located.patches) == len(pieces)):
                return _under(located, evidence, pieces, searched=True)
            if located.patches and not is_selection(located):
                placed = Placed(fault=cause)
        return placed


def nearest_of(tried: Iterable[Placed]) -> Placed:
    """The first that is plainly right, or else the best. A tie goes to the earlier."""
    best, cause = Placed(), None
    for placed in tried:
        if placed.suspects and is_quiet(placed.suspects[0]):
            return placed
        cause = placed.fault or cause
        nearer = placed.error < 0.8 * best.error and (placed.error < UNRELATED or not best.suspects)
        if nearer or placed.within_reach > best.within_reach or not best.suspects:
            best = placed
    return replace(best, fault=cause)


def as_copies(evidence: Evidence, pieces: Pieces) -> Placed:
    """Single numbers, from any number of calls."""
    holding = evidence.holding(
        LazyArrays(dict(enumerate(pieces.values()))), [holder.rank for holder in pieces]
    )
    axes = tuple(slice(0, 1) for _ in evidence.reference.shape)
    if any(shape != evidence.reference.shape for shape in holding.shapes.values()):
        return Placed()
    tile = Tile(axes, tuple((key,) for key in holding.shapes))
    return Placed([holding.under(Tiling(None, (tile,)))])


def arrangement_of(view: View) -> Arrangement | None:
    if view.tiling is None or not math.prod(view.shape) > 1:
        return view.arrangement
    return Arrangement.of(view.tiling, view.shape, view.shapes)


def _slot(holder: Holder) -> Slot:
    return holder.rank, holder.call


def _under(
    found: Arrangement,
    evidence: Evidence,
    pieces: Pieces,
    searched: bool = False,
    follows: frozenset[str] = frozenset(),
) -> Placed:
    view = View(found.shape, found.shapes, None, found, searched, follows)
    return Placed([found.apply(evidence, pieces)], view)


def _ranked(grids: list[Grid], reference: Array, pieces: Pieces) -> list[Grid]:
    """The nearest first, going by a few values of a few pieces."""
    if len(grids) < 2:
        return grids
    holders, gaps = list(pieces), np.zeros(len(grids))
    matrix = reference.reshape(-1, reference.shape[-1])
    for at in np.unique(np.linspace(0, len(holders) - 1, _PIECES).round().astype(int)):
        piece = pieces[holders[at]].load().reshape(-1)
        for number, grid in enumerate(grids):
            for patch in grid.patches(holders[at]):
                *rows, columns = map(spelled_out, patch.axes)
                i, j = np.divmod(probes(patch.size, _GLANCE), len(columns))
                ours, across = map(spelled_out, patch.source)
                values = as_numbers(piece[ours[i] * patch.width + across[j]])
                wanted = as_numbers(matrix[rows[0][i] if rows else 0, columns[j]])
                gaps[number] += np.abs(values - wanted).mean()
    return [grids[number] for number in gaps.argsort(kind="stable")]
