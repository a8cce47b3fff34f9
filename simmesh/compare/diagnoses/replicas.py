"""Ranks that should hold the same values, and do not."""

from itertools import combinations, product

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, declare
from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import listing
from simmesh.compare.measure import Yardstick
from simmesh.compare.tiling import tile
from simmesh.layout import Layout, Partial


def unreduced(suspect: Suspect) -> Cause | None:
    """The replicas are terms of the reference: their sum, or their mean, equals it."""
    evidence, layout = suspect.evidence, suspect.tiling.layout
    differing = _differing_dims(suspect)
    subsets = [dims for n in range(len(differing)) for dims in combinations(differing, n + 1)]
    for dims in subsets:
        for kinds in product(("sum", "avg"), repeat=len(dims)):
            terms = dict(zip(dims, map(Partial, kinds), strict=True))
            placements = [terms.get(dim, old) for dim, old in enumerate(layout.placements)]
            tiling = tile(Layout(layout.mesh, placements, layout.shape), evidence.shapes)
            if tiling and suspect.explained_by(evidence.measure(tiling, evidence.hopeless)):
                names = [layout.mesh.dim_names[dim] for dim in dims]
                over = " and ".join(names)
                how = " and ".join(dict.fromkeys(k.replace("avg", "mean") for k in kinds))
                return Cause(
                    "unreduced",
                    f"{_premise(suspect, over)}, but the ranks differ and their {how} equals the "
                    "reference: an all-reduce is missing.",
                    f"All-reduce it ({how}) over {over}. {declare(evidence.name, tiling)}",
                    mesh_dim=names[0] if len(names) == 1 else None,
                )
    return None


def replicas_differ(suspect: Suspect) -> Cause | None:
    """The replicas disagree with each other, by more than rounding."""
    names = [suspect.tiling.layout.mesh.dim_names[dim] for dim in _differing_dims(suspect)]
    if not names:
        return None
    over = " and ".join(names)
    right = [r for r, error in suspect.errors.by_rank.items() if error <= suspect.limits.whole]
    matching = f"the reference is on {listing('rank', sorted(right))}" if right else "none is right"
    return Cause(
        "replicas_differ",
        f"{_premise(suspect, over)}, but the ranks hold different values, and {matching}.",
        f"Look for what each rank of {over} computes from its own data alone: a norm or a count "
        "that is not reduced, a random seed, a weight that was never broadcast.",
        mesh_dim=names[0] if len(names) == 1 else None,
    )


def _premise(suspect: Suspect, over: str) -> str:
    return f"{'By its shape' if suspect.inferred else 'Declared'} replicated over {over}"


def _differing_dims(suspect: Suspect) -> list[int]:
    """The replicated mesh dims along which the copies of some block differ."""
    tiling, evidence = suspect.tiling, suspect.evidence
    sizes = [tiling.layout.mesh.shape[dim] for dim in tiling.replica_dims]
    grid = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)

    def differ(line: list[tuple[int, ...]]) -> bool:
        first = evidence.copy(tiling.layout, line[0]).values
        for ranks in line[1:]:
            other = evidence.copy(tiling.layout, ranks).values
            if not np.array_equal(first, other):
                apart = Yardstick(first, other.dtype, gradient=True).measure_whole(other)
                if apart.whole > suspect.limits.whole / 4 or apart.worst > suspect.limits.row / 2:
                    return True
        return False

    return [
        dim
        for axis, dim in enumerate(tiling.replica_dims)
        if sizes[axis] > 1
        and any(
            differ([block.copies[copy] for copy in line])
            for line in np.moveaxis(grid, axis, -1).reshape(-1, sizes[axis]).tolist()
            for block in tiling.blocks
        )
    ]
