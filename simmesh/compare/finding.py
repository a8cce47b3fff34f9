"""The verdict on one tensor."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from simmesh.formats.stored import Role

NOT_HELD = "No rank holds it."


@dataclass(frozen=True)
class Finding:
    """Whether a tensor's pieces equal the reference and, if they do not, why.

    placements: as declared or inferred, in the notation. None if no layout fits.
    error, tolerance: of the whole tensor or of its worst row, whichever has less room. The error
        is infinite where there is nothing to measure.
    cause: None for a match, except that a match can be a `tie_flip`.
    mesh_dim, factor: where the cause has them.
    ranks: the ranks that are wrong.
    message: the evidence. fix: the usual remedy.
    rank_errors: the worst row error of each rank that holds the tensor.
    undecided: it is no match, but it cannot be told from rounding either. `ok` is then true.
    noted: it differs, or was not compared, and what follows shows that to be harmless. `ok` too.
    role, step, source: what it was to the run, the step from 0, and the user's `file.py:line`.
    """

    name: str
    ok: bool
    placements: str | None = None
    error: float = math.inf
    tolerance: float = 0.0
    cause: str | None = None
    mesh_dim: str | None = None
    factor: float | None = None
    ranks: tuple[int, ...] = ()
    message: str = ""
    fix: str = ""
    rank_errors: Mapping[int, float] = field(default_factory=dict, repr=False, hash=False)
    undecided: bool = False
    noted: bool = False
    role: Role = "activation"
    step: int = 0
    source: str | None = None

    @property
    def matches(self) -> bool:
        """Whether it was compared, and found equal to within rounding."""
        return self.ok and not self.undecided and not self.noted

    @property
    def verdict(self) -> str:
        """Its cause, or else a word for how it passed."""
        return self.cause or ("undecided" if self.undecided else "note" if self.noted else "ok")

    @property
    def where(self) -> str:
        """Such as "ranks 0, 1; step 1; train.py:40"."""
        ranks = listing("rank", self.ranks) * bool(self.ranks)
        return "; ".join(filter(None, [ranks, f"step {self.step}" * bool(self.step), self.source]))

    def __str__(self) -> str:
        verdict = "matches" if self.verdict == "ok" else self.verdict
        return " ".join(filter(None, [f"{self.name}: {verdict}.", self.message, self.fix]))

    def to_json(self) -> dict[str, Any]:
        """Plain data. JSON has no infinity, so an error that cannot be measured is null."""
        return {
            "name": self.name,
            "ok": self.ok,
            "placements": self.placements,
            "error": self.error if math.isfinite(self.error) else None,
            "tolerance": self.tolerance,
            "cause": self.cause,
            "mesh_dim": self.mesh_dim,
            "factor": self.factor,
            "ranks": list(self.ranks),
            "message": self.message,
            "fix": self.fix,
            "undecided": self.undecided,
            "noted": self.noted,
            "role": self.role,
            "step": self.step,
            "source": self.source,
        }


def counted(noun: str, count: int) -> str:
    """Such as "1 rank" or "4,096 ranks"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(noun: str, items: Iterable[object], most: int = 8) -> str:
    """ "rank 3", "ranks 0, 1" or "ranks 0, 1, 2 and 61 more"."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"{noun}{'s' * (len(names) != 1)} {', '.join(names[:most])}{more}"
