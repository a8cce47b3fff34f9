"""What `sm.check` found."""

from dataclasses import dataclass
from typing import Any

from simmesh.compare.finding import Finding, listing
from simmesh.layout import ProcessMesh
from simmesh.layout.drawable import Drawable

FORMAT = 1


@dataclass(frozen=True)
class CheckReport(Drawable):
    """A finding for each tensor of the reference.

    ordered: whether the files keep the execution order. If not, `first` is a guess from the names.
    precision: the lowest in either run, from which the tolerances follow.
    only_on_ranks: tensors that the reference lacks, and that were not checked.
    unchecked_ranks: those that hold none of the reference's tensors.
    """

    mesh: ProcessMesh
    tensors: tuple[Finding, ...]
    ordered: bool
    precision: str
    only_on_ranks: tuple[str, ...]
    ignored: tuple[str, ...]
    unchecked_ranks: tuple[int, ...] = ()

    @property
    def ok(self) -> bool:
        return self.first is None

    @property
    def first(self) -> Finding | None:
        """The first mismatch. Those after it may be only its consequences."""
        return next((finding for finding in self.tensors if not finding.ok), None)

    @property
    def only_in_reference(self) -> tuple[str, ...]:
        return tuple(finding.name for finding in self.tensors if finding.cause == "missing")

    def left_out(self, everything: bool = False) -> list[str]:
        """A line for each kind of thing that was not compared."""
        return [
            f"{title}: {listing(noun, items, len(items) if everything else 8)}"
            for title, noun, items in (
                ("Only in the reference", "tensor", self.only_in_reference),
                ("Only on the ranks, so not checked", "tensor", self.only_on_ranks),
                ("Ignored", "tensor", self.ignored),
                ("Nothing to check on", "rank", self.unchecked_ranks),
            )
            if items
        ]

    def __bool__(self) -> bool:
        """So that `assert sm.check(...)` cannot pass by oversight."""
        return self.ok

    def __str__(self) -> str:
        if self.first:
            return f"first mismatch: {self.first}"
        but = f", but none is on {listing('rank', self.unchecked_ranks)}"
        return f"{len(self.tensors)} tensors match{but if self.unchecked_ranks else ''}"

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "ok": self.ok,
            "first": self.first.name if self.first else None,
            "mesh": str(self.mesh),
            "ordered": self.ordered,
            "precision": self.precision,
            "tensors": [finding.to_json() for finding in self.tensors],
            "only_in_reference": list(self.only_in_reference),
            "only_on_ranks": list(self.only_on_ranks),
            "ignored": list(self.ignored),
            "unchecked_ranks": list(self.unchecked_ranks),
        }
