"""Find the arrangement of a tensor from its values, and say what keeps it from being whole."""

import math
from collections.abc import Iterator

import numpy as np

from simmesh.compare.align.arrangement import Arrangement, Pieces, shapes_of
from simmesh.compare.align.describe import ranges
from simmesh.compare.align.locate import Patch, flat_patches, locate
from simmesh.compare.diagnoses.cause import ONE_BATCH, TWICE, Cause, group_sizes
from simmesh.compare.evidence import Evidence
from simmesh.compare.finding import listing
from simmesh.compare.roles import Holder
from simmesh.formats.stored import Shape

_COPIED = 1e-12  # a relative error that only a copy has


def by_value(evidence: Evidence, pieces: Pieces, every: bool) -> Iterator[Arrangement]:
    """Where the pieces are as copies, which is sharper, and then to within rounding.

    If `every` piece must be found, it gives up once the first is not.
    """
    limits = [evidence.closeness]
    if evidence.stick.exact:
        limits = [0.0]
    elif evidence.subject.vector or evidence.subject.role in ("input", "parameter", "buffer"):
        limits.insert(0, _COPIED)
    for limit in limits:
        patches: dict[Holder, list[Patch]] = {}
        seen: dict[tuple[Shape, int], list[Patch]] = {}  # replicas are looked for once
        for holder, stored in pieces.items():
            piece = stored.load()
            key = piece.shape, hash(piece.tobytes())
            if key not in seen:
                seen[key] = locate(piece, evidence.reference, limit)
            patches[holder] = seen[key]
            if every and piece.size and not any(patches.values()):
                break
        patches = {holder: patches.get(holder, []) for holder in pieces}
        found = Arrangement(evidence.reference.shape, shapes_of(pieces), patches)
        yield found.spread(evidence.reference, limit)


def end_to_end(shape: Shape, pieces: Pieces) -> Arrangement | None:
    """Flat pieces, laid one after another in rank order and starting again at the end.

    That needs no values, so it also serves a constant, and a gradient that is wrong.
    """
    if not shape or any(len(piece.shape) != 1 for piece in pieces.values()):
        return None
    patches, at, size = {}, 0, math.prod(shape)
    for holder in sorted(pieces):
        (length,) = pieces[holder].shape
        if at + length - size >= len(pieces):  # more than the padding to equal lengths
            return None
        patches[holder] = flat_patches(0, at, min(length, size - at), shape) if length else []
        at = 0 if at + length >= size else at + length
    return None if at else Arrangement(shape, shapes_of(pieces), patches)


def fault(found: Arrangement, evidence: Evidence, pieces: Pieces, pooled: bool) -> Cause | None:
    """Why the pieces are not the reference, however they are arranged.

    Values that have no place in it may be padding or another tensor, or in a `pooled` piece of
    another call. But then all of the reference has as many copies. A wrong value leaves it short.
    """
    copies, located = found.copies(), found.located()
    extra = located.left_over()
    strays = [h for h in found.left_over() if h not in located.patches and not pooled]
    if strays and (0 < len(extra) < len(located.patches) or _blank(pieces, strays)):
        strays = []  # a shard of padding alone
    sure = copies if copies.ndim < 2 else copies.reshape(-1, copies.shape[-1])[~found.unsure()]
    uneven = (extra or strays) and sure.size and sure.min() < sure.max()
    if copies.all() and not uneven and not strays:
        return None
    ranks = tuple(sorted({holder.rank for holder in strays or extra}))
    if copies.all():
        message = f"Its copies differ: the reference lacks values of {listing('rank', ranks)}."
        return Cause("replicas_differ", message, "Look at what sets them apart.", ranks=ranks)
    holes = copies == 0
    where = f"No rank holds {holes.sum():,} of its {holes.size:,} values{_place(holes)}"
    again = pooled and evidence.subject.role == "input" and copies.max() > 1
    if ranks and not again:
        return Cause(
            "unexplained", f"{where}, and others are on {listing('rank', ranks)}.", ranks=ranks
        )
    if again or (copies.max() > 1 and sum(patch.size for _, patch in found) % copies.size == 0):
        fix = ONE_BATCH if evidence.subject.role == "input" else TWICE
        return Cause("misplaced", f"{where}, while others are held {copies.max()} times.", fix)
    times, rest = divmod(copies.size, int(np.count_nonzero(copies)) or 1)
    if (
        not rest
        and times in group_sizes(evidence.mesh)
        and len({h.rank for h in located.patches}) == evidence.mesh.size
    ):
        fix = "Look for a tensor that is already a shard, and is cut again."
        return Cause("misplaced", f"{where}: each rank has 1/{times} of its share.", fix)
    return Cause("shape", f"{where}.", "Look for a remainder that was dropped, or a lost piece.")


def _blank(pieces: Pieces, holders: list[Holder]) -> bool:
    return not any(pieces[holder].load().any() for holder in holders)


def _place(holes: np.ndarray) -> str:
    """The indices that they span, along each axis of which that is not all."""
    spans = [
        f"{ranges(np.flatnonzero(hit).tolist())} of axis {axis}"
        for axis in range(holes.ndim)
        if not (hit := holes.any(tuple(a for a in range(holes.ndim) if a != axis))).all()
    ]
    return f" ({'; '.join(spans)})" if spans else ""


def is_selection(found: Arrangement) -> bool:
    """Whether the ranks have some scattered rows, as a router picks them, and nothing else."""
    if len(found.shape) != 2 or found.left_over():
        return False
    held = found.copies().reshape(-1, found.shape[-1]).any(axis=1)
    runs = np.diff(np.flatnonzero(np.diff(held)))
    return len(set(runs.tolist())) > 2
