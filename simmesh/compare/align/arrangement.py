"""An index map: where all the pieces of one tensor lie in the reference."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from simmesh.compare.align.locate import Indices, Patch, compact, spelled_out, whole_piece
from simmesh.compare.align.nearest import Rows
from simmesh.compare.evidence import Evidence, Suspect
from simmesh.compare.measure import as_index, indexable
from simmesh.compare.roles import Holder
from simmesh.compare.tiling import Tile, Tiling, lengths_of
from simmesh.formats.stored import Array, LazyArrays, Shape, Stored

Pieces = Mapping[Holder, Stored]


def identity(indices: Indices) -> object:
    """Something hashable that equal indices share."""
    return (indices.start, indices.stop) if isinstance(indices, slice) else indices.tobytes()


def shapes_of(pieces: Pieces) -> dict[Holder, Shape]:
    return {holder: piece.shape for holder, piece in pieces.items()}


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The patches of each piece, for a reference of this `shape` and pieces of these `shapes`."""

    shape: Shape
    shapes: Mapping[Holder, Shape]
    patches: Mapping[Holder, list[Patch]]

    @classmethod
    def of(cls, tiling: Tiling, shape: Shape, shapes: Mapping[Holder, Shape]) -> "Arrangement":
        """The map of a layout, whose ranks have one piece each. Partial terms become copies."""
        by_rank, patches = {holder.rank: holder for holder in shapes}, {}
        numbers = np.arange(math.prod(shape[:-1])).reshape(shape[:-1])
        for block in tiling.blocks:
            rows = compact(numbers[as_index(block.axes[:-1])].ravel())
            patch = whole_piece((rows, block.axes[-1]) if len(shape) > 1 else block.axes)
            for rank in (rank for ranks in block.copies for rank in ranks):
                patches[by_rank[rank]] = [patch] if patch.size else []
        return cls(shape, {holder: shapes[holder] for holder in patches}, patches)

    def __iter__(self) -> Iterator[tuple[Holder, Patch]]:
        return ((holder, patch) for holder, found in self.patches.items() for patch in found)

    def located(self) -> "Arrangement":
        """Without the pieces that have nothing of the reference."""
        return self.without([holder for holder, found in self.patches.items() if not found])

    def without(self, holders: Iterable[Holder]) -> "Arrangement":
        dropped = set(holders)
        patches = {h: found for h, found in self.patches.items() if h not in dropped}
        return Arrangement(self.shape, {holder: self.shapes[holder] for holder in patches}, patches)

    def copies(self) -> Array:
        """How many pieces have each value of the reference."""
        counts = np.zeros(self.shape, np.uint16)
        for _, patch in self:
            indexable(counts, patch.axes)[as_index(patch.axes)] += 1
        return counts

    def left_over(self) -> list[Holder]:
        """The pieces with values that have no place in the reference."""
        return [
            holder
            for holder, patches in self.patches.items()
            if sum(patch.size for patch in patches) < math.prod(self.shapes[holder])
        ]

    def unsure(self) -> Array:
        """A mask of the reference's rows that their values do not identify."""
        masks = [patch.unsure for _, patch in self if patch.unsure is not None]
        mask: Array = np.any([np.zeros(math.prod(self.shape[:-1]), bool), *masks], axis=0)
        return mask

    def is_shuffled(self) -> bool:
        """Whether some piece has its rows or columns in an order that no cut gives."""
        unsure = self.unsure()
        for holder, patch in self:
            *rows, columns = map(spelled_out, patch.axes)
            if (np.diff(columns) < 0).any():
                return True
            backwards = rows and (np.diff(rows[0][~unsure[rows[0]]]) < 0).any()
            if backwards and not self.is_sequence_first(holder):
                return True
        return False

    def is_sequence_first(self, holder: Holder) -> bool:
        """Whether the piece is in order once its first two axes are swapped, and only then."""
        local, (patch, *_) = self.shapes[holder], self.patches[holder]
        rows, unsure = spelled_out(patch.axes[0]), self.unsure()
        if len(local) < 3 or len(patch.axes) < 2 or rows.size != math.prod(local[:-1]):
            return False
        swapped = rows.reshape(local[:-1]).swapaxes(0, 1).ravel()
        ordered = [(np.diff(line[~unsure[line]]) > 0).all() for line in (rows, swapped)]
        return ordered == [False, True]

    def spread(self, reference: Array, limit: float) -> "Arrangement":
        """Where a row was found twice and its equal never, let the second stand for the equal."""
        vector, patches = len(self.shape) < 2, dict(self.patches)
        matrix = reference.reshape(-1, 1 if vector else self.shape[-1])
        groups: dict[object, list[Holder]] = {}
        for holder, found in patches.items():
            if len(found) == 1 and not found[0].span:
                groups.setdefault(vector or identity(found[0].axes[1]), []).append(holder)
        for holders in groups.values():
            columns = patches[holders[0]][0].axes[1:]
            parts = [spelled_out(patches[holder][0].axes[0]) for holder in holders]
            rows = _spread(np.concatenate(parts), matrix[(slice(None), *columns)], limit)
            cuts = np.cumsum([len(part) for part in parts])[:-1]
            for holder, part in zip(holders, np.split(rows, cuts), strict=True):
                patches[holder] = [replace(patches[holder][0], axes=(compact(part), *columns))]
        return replace(self, patches=patches)

    def carried_to(self, pieces: Pieces) -> "Arrangement | None":
        """This map for the gradients or updates of its pieces, if they have the same shapes.

        A piece may also be a flat slice of the one that it belongs to, from its `start` on.
        """
        patches = {}
        for holder, piece in pieces.items():
            start = piece.origin.start if piece.origin else None
            if holder in self.patches and start is not None:
                span = slice(start, start + math.prod(piece.shape))
                patches[holder] = [
                    part
                    for patch in self.patches[holder]
                    for part in patch.within(span, self.shapes[holder])
                ]
            elif self.shapes.get(holder) == piece.shape:
                patches[holder] = self.patches[holder]
            elif math.prod(piece.shape):
                return None
        return Arrangement(self.shape, {h: pieces[h].shape for h in patches}, patches)

    def apply(self, evidence: Evidence, pieces: Pieces) -> Suspect:
        """Measure these pieces, each where this map puts it."""
        parts: dict[int, Stored] = {}
        ranks: list[int] = []
        blocks: dict[object, Tile] = {}
        for holder, found in self.patches.items():
            load = cache(pieces[holder].load) if len(found) > 3 else pieces[holder].load
            for patch in found:
                take = partial(lambda patch, load: patch.take(load()), patch, load)
                parts[len(ranks)] = replace(pieces[holder], shape=lengths_of(patch.axes), load=take)
                key = tuple(map(identity, patch.axes))
                earlier = blocks[key].copies if key in blocks else ()
                blocks[key] = Tile(patch.axes, (*earlier, (len(ranks),)))
                ranks.append(holder.rank)
        tiling = Tiling(None, tuple(blocks.values()))
        return evidence.holding(LazyArrays(parts), ranks).under(tiling)


def _spread(rows: Array, reference: Array, limit: float) -> Array:
    while True:
        counts = np.bincount(rows, minlength=len(reference))
        holes, crowded = np.flatnonzero(counts == 0), np.flatnonzero(counts > 1)
        if not holes.size or not crowded.size:
            return rows
        equals = Rows(reference[crowded], limit).find(reference[holes])
        if equals.max() < 0:
            return rows
        order, ends, found = rows.argsort(kind="stable"), counts.cumsum(), equals >= 0
        for hole, row in zip(holes[found][::-1], crowded[equals[found]][::-1], strict=True):
            if counts[row] > 1:
                counts[row], ends[row] = counts[row] - 1, ends[row] - 1
                rows[order[ends[row]]] = hole
