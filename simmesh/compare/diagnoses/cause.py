"""What a diagnosis returns, and the helpers that several share."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import listing
from simmesh.formats.stored import Array
from simmesh.layout import ProcessMesh

TWICE = "Look for a rank or an offset that is left out where the weight or the batch is cut."
ONE_BATCH = (
    "Both runs need one global batch: the same seed and samples, each given to one rank. Check the "
    "sampler's rank and world size."
)


@dataclass(frozen=True)
class Cause:
    name: str
    evidence: str
    fix: str = ""
    mesh_dim: str | None = None
    factor: float | None = None
    ranks: tuple[int, ...] | None = None  # None: those with the large errors


def group_sizes(mesh: ProcessMesh) -> dict[int, list[tuple[str, ...]]]:
    """For each size that a group of ranks can have, the sets of mesh dims that give it."""
    dims = [(name, n) for name, n in zip(mesh.dim_names, mesh.shape, strict=True) if n > 1]
    sizes: dict[int, list[tuple[str, ...]]] = {}
    for how_many in range(1, len(dims) + 1):
        for group in combinations(dims, how_many):
            names, lengths = zip(*group, strict=True)
            sizes.setdefault(math.prod(lengths), []).append(names)
    return sizes


def only_dim(groups: list[tuple[str, ...]]) -> str | None:
    """The mesh dim, where just one is a candidate."""
    single = [names[0] for names in groups if len(names) == 1]
    return single[0] if len(single) == 1 else None


def spell_groups(groups: list[tuple[str, ...]]) -> str:
    return " or ".join(" x ".join(names) for names in groups)


def spell_rows(suspect: Suspect, rows: Array) -> str:
    """Such as "2 of 300 rows (rows 7, 41)". The rows of a vector are its elements."""
    noun = "element" if len(suspect.evidence.reference.shape) <= 1 else "row"
    if rows.all():
        return f"All {rows.size} {noun}s"
    found = np.argwhere(rows)
    first = [index[0] if len(index) == 1 else index for index in found[:6].tolist()]
    shown = listing(noun, first) + (", ..." if len(found) > len(first) else "")
    return f"{len(found)} of {rows.size} {noun}s ({shown})"


def declare(name: str, placements: object) -> str:
    return f'If it is meant, declare {name} as "{placements}".'
