"""Pieces that are not where their placements say."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, permutations, product

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, declare
from simmesh.compare.evidence import Evidence, Suspect
from simmesh.compare.finding import listing
from simmesh.compare.measure import Errors, as_index, probes
from simmesh.compare.tiling import (
    Declared,
    Tile,
    Tiling,
    axes_by_rule,
    lengths_of,
    tile,
    tile_by_rule,
    tilings,
)
from simmesh.formats.stored import Array
from simmesh.layout import Layout, Placement, R, Shard, format_placements
from simmesh.layout.layout import placements_of
from simmesh.layout.placement import Split

_MAX_SPLIT_FACTOR = 128
_MAX_LAYOUTS = 400
_FINGERPRINT = 64  # values by which a piece is matched to a block


def shard_order(suspect: Suspect) -> Cause | None:
    """The pieces are right under another shard order, split factor or order of the ranks."""
    errors = suspect.errors.by_rank
    if suspect.tiling.layout is None or suspect.in_place:
        return None
    worst = max(errors, key=errors.__getitem__)
    return _rearranged(suspect.evidence, suspect.tiling.layout, suspect.explained_by, worst)


def misshapen(evidence: Evidence, declared: Declared) -> Cause:
    """Why pieces that do not tile the reference fail to."""
    shape = evidence.reference.shape
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank, local in sorted(evidence.shapes.items()):
        groups.setdefault(local, []).append(rank)
    held = "; ".join(f"{s} on {listing('rank', r, 4)}" for s, r in islice(groups.items(), 4))
    fix = "Look for padding that was not cut off, a remainder that was dropped, or a lost piece."
    if None in declared or len(evidence.shapes) < evidence.holders.size:
        return Cause("shape", f"No layout makes {shape} from the pieces: {held}.", fix)
    layout = Layout(evidence.holders, [p or R for p in declared], shape)
    if cause := _rearranged(evidence, layout, evidence.fits):
        return cause
    for tiling in tilings(layout.mesh, (None,) * len(declared), shape, evidence.shapes):
        if evidence.fits(evidence.measure(tiling, evidence.hopeless)):
            fix = f"The data is right as {tiling}. {declare(evidence.name, tiling)}"
    odd = tuple(r for r in sorted(evidence.shapes) if evidence.shapes[r] != layout.local_shape(r))
    return Cause(
        "shape",
        f"The pieces do not tile {shape} as {format_placements(layout.placements)}, where rank "
        f"{odd[0]} would hold {layout.local_shape(odd[0])}. They are {held}.",
        fix,
        ranks=odd,
    )


def _rearranged(
    evidence: Evidence, layout: Layout, accept: Callable[[Errors], bool], wrong: int | None = None
) -> Cause | None:
    """`wrong` is a rank with wrong values. It is None where the shapes are at fault."""
    assumed = format_placements(layout.placements)
    if not any(layout.splits):
        return None
    for tiling in _other_tilings(evidence, layout, same_dims=wrong is None):
        if accept(evidence.measure(tiling, evidence.hopeless)):
            return Cause(
                "shard_order",
                f"The values are right, but they are laid out as {tiling}, not {assumed}.",
                "Check which mesh dim cuts first, and that a fused weight is cut part by part. "
                + declare(evidence.name, tiling),
            )
    for tiling in _as_planned_or_as_cut(evidence, layout):
        moved = _other_rank_order(evidence, tiling, wrong)
        if moved and accept(evidence.measure(moved, evidence.hopeless)):
            swaps = sorted(
                (ranks[0], planned.copies[0][0])
                for block, planned in zip(moved.blocks, tiling.blocks, strict=True)
                for ranks in block.copies
                if ranks not in planned.copies
            )
            return Cause(
                "shard_order",
                f"The pieces of {assumed} are right, but on the wrong ranks: rank {swaps[0][0]} "
                f"holds rank {swaps[0][1]}'s.",
                "Check the order of the ranks in the mesh and in its process groups, which some "
                'stacks sort. If it is meant, list them after the mesh: "dp=4 [3,1,0,2]".',
                ranks=tuple(has for has, _ in swaps),
            )
    return None


def _as_planned_or_as_cut(evidence: Evidence, layout: Layout) -> Iterator[Tiling]:
    """Uneven pieces that changed ranks also changed where each seems to start."""
    planned, cut = tile_by_rule(layout), tile(layout, evidence.shapes)
    yield planned
    if cut and [lengths_of(b.axes) for b in cut.blocks] != [
        lengths_of(b.axes) for b in planned.blocks
    ]:
        yield cut


def _other_tilings(evidence: Evidence, layout: Layout, same_dims: bool) -> Iterator[Tiling]:
    """The same cuts in other orders, then other plain layouts, then other split factors."""
    others = [R if isinstance(p, Shard) else p for p in layout.placements]
    plain = [[Split(split.mesh_dim, 1) for split in splits] for splits in layout.splits]
    orders = [list(map(list, axes)) for axes in product(*map(permutations, plain))]

    def candidates() -> Iterator[tuple[Placement, ...]]:
        yield from (placements_of(axes, others) for axes in orders)
        if not same_dims:
            free = tuple(p if p.is_partial() else None for p in layout.placements)
            found = tilings(layout.mesh, free, layout.shape, evidence.shapes)
            yield from (tiling.layout.placements for tiling in found if tiling.layout)
        for factor, axes in product(range(2, _MAX_SPLIT_FACTOR + 1), orders):
            for axis, splits in enumerate(axes):
                if factor > 4 and layout.shape[axis] % (factor * _parts(layout, splits)):
                    continue
                for cut in splits:
                    changed = [Split(s.mesh_dim, factor) if s == cut else s for s in splits]
                    yield placements_of([*axes[:axis], changed, *axes[axis + 1 :]], others)

    last = evidence.piece(layout.mesh.ranks[-1])
    for placements in islice(candidates(), _MAX_LAYOUTS):
        other = Layout(layout.mesh, placements, layout.shape)
        worth_a_try = other != layout and _could_end_with(evidence, other, last)
        if worth_a_try and (tiling := tile(other, evidence.shapes)):
            yield tiling


def _parts(layout: Layout, splits: list[Split]) -> int:
    return min((layout.mesh.shape[split.mesh_dim] for split in splits), default=1)


def _could_end_with(evidence: Evidence, layout: Layout, piece: Array) -> bool:
    """A quick look at a few values of the last rank's piece, which rules out most layouts."""
    stick, axes = evidence.stick, axes_by_rule(layout, layout.mesh.size - 1)
    if layout.partials or lengths_of(axes) != piece.shape or not piece.size:
        return True
    local = [np.arange(0, n, max(1, n // 7)) for n in piece.shape]
    wanted = [
        a.start + i if isinstance(a, slice) else a[i] for a, i in zip(axes, local, strict=True)
    ]
    actual, expected = stick.tame(piece[np.ix_(*local)], evidence.reference[np.ix_(*wanted)])
    size = max(float(np.linalg.norm(expected)), stick.rms * stick.zoom * math.sqrt(expected.size))
    return bool(np.linalg.norm(actual - expected) <= evidence.hopeless * size)


def _other_rank_order(evidence: Evidence, tiling: Tiling, wrong: int | None) -> Tiling | None:
    """Give each piece the block that it most resembles, while that block has room for a copy."""
    blocks = tiling.blocks
    shapes = [lengths_of(block.axes) for block in blocks]
    owners = {ranks: index for index, block in enumerate(blocks) for ranks in block.copies}
    held = Counter(evidence.shapes[ranks[0]] for ranks in owners)
    if held != Counter(shapes[index] for index in owners.values()) or any(
        evidence.shapes[rank] != evidence.shapes[ranks[0]] for ranks in owners for rank in ranks
    ):
        return None
    prints = np.array([_fingerprint(evidence.reference[as_index(block.axes)]) for block in blocks])
    fitting = {shape: np.array([shape == other for other in shapes]) for shape in held}
    room = np.full(len(blocks), len(blocks[0].copies))
    placed: list[list[tuple[int, ...]]] = [[] for _ in blocks]
    for ranks, own in sorted(owners.items(), key=lambda entry: wrong not in entry[0]):
        values = evidence.copy(tiling, ranks).values
        distances = np.nan_to_num(np.abs(prints - _fingerprint(values)).sum(axis=1))
        distances[~fitting[values.shape] | (room == 0)] = math.inf
        best = own if distances[own] == distances.min() else int(distances.argmin())
        if wrong in ranks and best == own and (distances == distances[own]).sum() == 1:
            return None
        room[best] -= 1
        placed[best].append(ranks)
    moved = tuple(Tile(b.axes, tuple(copies)) for b, copies in zip(blocks, placed, strict=True))
    changed = any(set(a.copies) != set(b.copies) for a, b in zip(moved, blocks, strict=True))
    return Tiling(tiling.layout, moved, tiling.reductions) if changed else None


def _fingerprint(values: Array) -> Array:
    """A few values from all over the piece. Of a sparse one, from among those that are set."""
    marks = values.flat[probes(values.size, _FINGERPRINT)]
    if values.size > _FINGERPRINT and not marks.any():
        live = values[values != 0]
        marks = live[probes(live.size, _FINGERPRINT)]
    padded = np.zeros(_FINGERPRINT)
    padded[: marks.size] = np.nan_to_num(marks.real.astype(np.float64)).clip(-1e300, 1e300)
    return padded
