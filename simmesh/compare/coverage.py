"""What a verdict rests on."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from simmesh.compare.finding import Finding, listing
from simmesh.formats.stored import Role


def _plural(role: str) -> str:
    return "losses" if role == "loss" else f"{role}s"


@dataclass(frozen=True)
class Coverage:
    """How many tensors of each role were compared, on which ranks and over how many steps.

    not_compared: the reference's tensors for which the parallel run had nothing to measure.
    """

    counts: Mapping[Role, int]
    ranks: tuple[int, ...]
    steps: int
    not_compared: tuple[str, ...]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "Coverage":
        findings = list(findings)
        compared = [finding for finding in findings if finding.rank_errors]
        return cls(
            Counter(finding.role for finding in compared),
            tuple(sorted({rank for finding in compared for rank in finding.rank_errors})),
            len({finding.step for finding in compared}),
            tuple(finding.name for finding in findings if not finding.rank_errors),
        )

    def __str__(self) -> str:
        kinds = [
            f"{count} {(role if count == 1 else _plural(role)).replace('_', ' ')}"
            for role in get_args(Role)
            if (count := self.counts.get(role))
        ]
        if not kinds:
            return "nothing was compared"
        where = listing("rank", self.ranks) if len(self.ranks) < 5 else f"{len(self.ranks)} ranks"
        steps = f", over {self.steps} steps" * (self.steps > 1)
        lacking = "; no gradient was compared" * (not self.counts.get("gradient"))
        return f"{', '.join(kinds)} on {where}{steps}{lacking}"

    def to_json(self) -> dict[str, Any]:
        return {_plural(role): self.counts.get(role, 0) for role in get_args(Role)} | {
            "ranks": list(self.ranks),
            "steps": self.steps,
            "not_compared": list(self.not_compared),
        }
