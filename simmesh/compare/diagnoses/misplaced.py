"""Values of the reference, in a place where they do not belong."""

import math
from collections import Counter

import numpy as np

from simmesh.compare.align.describe import ranges
from simmesh.compare.align.landmarks import anchors
from simmesh.compare.align.locate import Patch, locate, spelled_out
from simmesh.compare.align.nearest import FEATURES, Rows
from simmesh.compare.diagnoses.cause import ONE_BATCH, TWICE, Cause
from simmesh.compare.evidence import Evidence, Suspect
from simmesh.compare.measure import Axes, Copy, block_of, probes
from simmesh.formats.stored import Shape

_FEWEST = 8  # so few values, ids above all, are found somewhere by chance


def misplaced(suspect: Suspect) -> Cause | None:
    """The worst piece is, all of it, another part of the reference."""
    evidence, by_rank = suspect.evidence, suspect.errors.by_rank
    if suspect.tiling.reductions or suspect.in_place or not evidence.context.is_early:
        return None
    block, (key,) = max(
        ((block, keys) for block in suspect.tiling.blocks for keys in block.copies),
        key=lambda pair: by_rank[evidence.rank_of(pair[1][0])],
    )
    piece, shape = evidence.piece(key), evidence.stick.shape
    if not _FEWEST <= piece.size < evidence.reference.size or (piece == piece.flat[0]).all():
        return None
    patches = locate(piece, evidence.reference, evidence.closeness)
    if len(patches) != 1 or patches[0].size < piece.size:
        return None
    if not _is_elsewhere(patches[0], block.axes, evidence):
        return None
    held, planned = (_indices(axes, shape) for axes in (patches[0].axes, block.axes))
    axis = next((axis for axis in range(len(shape)) if held[axis] != planned[axis]), None)
    found = evidence.stick.measure([(patches[0].axes, [Copy((), patches[0].take(piece))])])
    if axis is None or not suspect.explained_by(found):
        return None
    return Cause(
        "misplaced",
        f"Rank {evidence.rank_of(key)} holds another part of the reference: {ranges(held[axis])} "
        f"of axis {axis}, in place of {ranges(planned[axis])}.",
        ONE_BATCH if evidence.subject.role == "input" else TWICE,
    )


def _is_elsewhere(patch: Patch, planned: Axes, evidence: Evidence) -> bool:
    """Most of it moved. A few values that are wrong may equal others by chance, as ids do."""
    shape = evidence.stick.shape
    telling = patch.unsure is None or patch.unsure[patch.axes[0]].mean() < 0.5
    if evidence.stick.exact and not patch.span and (len(shape) < 2 or not telling):
        return False
    numbers = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
    moved = []
    for places in (numbers, np.arange(shape[-1])):
        grid = np.broadcast_to(places, shape)
        ours, theirs = (block_of(grid, axes).flat for axes in (patch.axes, planned))
        some = probes(patch.size, 256)
        moved.append(np.mean(ours[some] != theirs[some]))
    return bool(max(moved) >= 0.5)


def _indices(axes: Axes, shape: Shape) -> list[set[int]]:
    along = list(map(spelled_out, axes))
    if len(axes) < len(shape):
        along = [*np.unravel_index(along[0], shape[:-1]), along[1]]
    return [set(indices.tolist()) for indices in along]


def shifted(suspect: Suspect) -> Cause | None:
    """Flattened, most of it is the reference at an offset."""
    evidence, stick = suspect.evidence, suspect.evidence.stick
    if stick.exact or stick.has_masks or suspect.in_place or not evidence.context.is_early:
        return None
    actual, expected = suspect.actual.reshape(-1), suspect.expected.reshape(-1)
    pairs = anchors(actual, expected, (1, 1), evidence.closeness * stick.rms)
    offsets = Counter(theirs - ours for ours, theirs in pairs if ours != theirs)
    if not offsets or 2 * abs(by := offsets.most_common(1)[0][0]) > actual.size:
        return None

    def undo(values: np.ndarray) -> None:
        flat = values.reshape(-1)
        flat[:] = np.roll(flat, by)
        lost = slice(by) if by > 0 else slice(by, None)
        flat[lost] = expected[lost]

    if actual.size < 2 * _FEWEST or not suspect.mended_by(undo):
        return None
    rows, rest = divmod(abs(by), suspect.expected.shape[-1])
    count, unit = (abs(by), "element") if rest or len(stick.shape) < 2 else (rows, "row")
    amount = f"{count} {unit}{'s' * (count > 1)}"
    return Cause(
        "misplaced",
        f"Flattened, it is the reference read from {amount} too {'late' if by > 0 else 'early'}.",
        "Look for an offset that is off: padding that is counted but not there, or the reverse.",
    )


def columns_permuted(suspect: Suspect) -> Cause | None:
    """Each row has the reference's values, and all have them in the same other order."""
    evidence, width = suspect.evidence, suspect.expected.shape[-1]
    everything = (slice(0, suspect.errors.rows.size), slice(0, width))
    some = probes(suspect.errors.rows.size, FEATURES)
    if some.size < 2 or width < 2 or suspect.in_place or not evidence.context.is_early:
        return None
    actual, expected = (block_of(x, everything)[some].T for x in (suspect.actual, suspect.expected))
    found = Rows(expected, evidence.closeness).find(actual)
    if sorted(found.tolist()) != list(range(width)):
        return None
    if not suspect.mended_by(lambda values: np.copyto(values, values[..., found.argsort()])):
        return None
    moved = np.flatnonzero(found != np.arange(width))
    return Cause(
        "rows_permuted",
        f"It has the right values in the wrong order along its last axis: {moved.size} of {width} "
        f"moved, and index {moved[0]} holds the reference's {found[moved[0]]}.",
        "Look for pieces that are gathered in another order than they were cut.",
    )
