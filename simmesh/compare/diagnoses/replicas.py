"""Ranks that should hold the same values, and do not."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, declare
from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import listing
from simmesh.compare.limits import Limits
from simmesh.compare.measure import Yardstick
from simmesh.compare.tiling import Tile, Tiling, tile
from simmesh.layout import Layout, Partial

Keys = tuple[int, ...]


def unreduced(suspect: Suspect) -> Cause | None:
    """The replicas are terms of the reference: their sum, or their mean, equals it."""
    evidence = suspect.evidence
    for names, tiling in as_terms(suspect, ("sum", "avg")):
        if suspect.explained_by(evidence.measure(tiling, evidence.hopeless)):
            kinds = (kind.replace("avg", "mean") for kind, _ in tiling.reductions)
            how, over = " and ".join(dict.fromkeys(kinds)), _over(names)
            return Cause(
                "unreduced",
                f"{_premise(suspect)} replicated{over}, but the ranks differ and their {how} "
                "equals the reference: an all-reduce is missing.",
                f"All-reduce it ({how}){over}. {declare(evidence.name, tiling)}"
                if tiling.layout
                else f"All-reduce it ({how}){over}.",
                mesh_dim=names[0] if len(names) == 1 else None,
            )
    return None


def as_terms(suspect: Suspect, kinds: Sequence[str]) -> Iterator[tuple[list[str], Tiling]]:
    """The ways to read replicas that differ as terms, each with the mesh dims that it reduces."""
    evidence, layout = suspect.evidence, suspect.tiling.layout
    if suspect.errors.replicas_agree:
        return
    differing, names = differing_dims(suspect), evidence.mesh.dim_names
    for dims in (dims for n in range(len(differing)) for dims in combinations(differing, n + 1)):
        for chosen in product(kinds, repeat=len(dims)) if layout else ():
            assert layout
            terms = dict(zip(dims, map(Partial, chosen), strict=True))
            placements = [terms.get(dim, old) for dim, old in enumerate(layout.placements)]
            if tiling := tile(Layout(layout.mesh, placements, layout.shape), evidence.shapes):
                yield [names[dim] for dim in dims], tiling
    if suspect.tiling.reductions:
        return
    # Where the mesh does not tell the groups, each term may come several times, bit for bit.
    blocks = [Tile(block.axes, (_distinct(suspect, block),)) for block in suspect.tiling.blocks]
    counts = {len(block.copies[0]) for block in blocks}
    count = counts.pop() if len(counts) == 1 else 0
    repeated = len(differing) < 2 and count < len(suspect.tiling.blocks[0].copies)
    for kind in kinds if count > 1 and (layout is None or repeated) else ():
        yield [names[d] for d in differing], Tiling(None, tuple(blocks), ((kind, count),))


def _distinct(suspect: Suspect, block: Tile) -> Keys:
    pieces = {hash(suspect.evidence.piece(key).tobytes()): key for (key,) in block.copies}
    return tuple(pieces.values())


def replicas_differ(suspect: Suspect, limits: Limits | None = None) -> Cause | None:
    """The replicas disagree with each other, by more than rounding or than these limits."""
    if suspect.errors.replicas_agree:
        return None
    names = [suspect.evidence.mesh.dim_names[dim] for dim in differing_dims(suspect, limits)]
    if not names:
        return None
    right = [r for r, error in suspect.errors.by_rank.items() if error <= suspect.match.whole]
    matching = f"the reference is on {listing('rank', sorted(right))}" if right else "none is right"
    if limits:
        matching = "the replicas of a correct run have the same bits"
    return Cause(
        "replicas_differ",
        f"{_premise(suspect)} replicated{_over(names)}, but the ranks hold different values, and "
        f"{matching}.",
        f"Look for what each rank of {' and '.join(names)} computes from its own data alone: a "
        "norm or a count that is not reduced, a random seed, a weight that was never broadcast.",
        mesh_dim=names[0] if len(names) == 1 else None,
    )


def _premise(suspect: Suspect) -> str:
    if suspect.tiling.layout is None:
        return "By its place"
    return "By its shape" if suspect.inferred else "Declared"


def _over(names: list[str]) -> str:
    return f" over {' and '.join(names)}" if names else ""


def differing_dims(suspect: Suspect, limits: Limits | None = None) -> list[int]:
    """The mesh dims along which the copies of some block differ."""
    tiling, evidence = suspect.tiling, suspect.evidence
    limits = limits or Limits(suspect.match.whole / 4, suspect.match.row / 2)

    def lines(block: Tile, dim: int) -> Iterator[list[Keys]]:
        found: dict[tuple[int, ...], list[Keys]] = {}
        for keys in block.copies:
            at = evidence.mesh.coordinate(evidence.rank_of(keys[0]))
            found.setdefault(at[:dim] + at[dim + 1 :], []).append(keys)
        for line in found.values():
            if len({evidence.rank_of(keys[0]) for keys in line}) > 1:
                yield line

    def differ(line: list[Keys]) -> bool:
        first = evidence.copy(tiling, line[0]).values
        for keys in line[1:]:
            other = evidence.copy(tiling, keys).values
            if not np.array_equal(first, other):
                apart = Yardstick(first, other.dtype, activation=False).measure_whole(other)
                if not limits.allow(apart):
                    return True
        return False

    return [
        dim
        for dim in range(evidence.mesh.ndim)
        if any(differ(line) for block in tiling.blocks for line in lines(block, dim))
    ]
