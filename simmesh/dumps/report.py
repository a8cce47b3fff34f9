"""What `sm.check` found."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from simmesh.compare.coverage import Coverage
from simmesh.compare.finding import NOT_HELD, Finding, counted, listing
from simmesh.layout import ProcessMesh
from simmesh.layout.drawable import Drawable

FORMAT = 1
_UNDECIDED = "Undecided, since rounding could be as large"


@dataclass(frozen=True)
class CheckReport(Drawable):
    """A finding for each tensor of the reference.

    ordered: whether the files keep the execution order. If not, `first` is a guess from the names.
    precision: the lowest in either run, from which the tolerances follow.
    only_on_ranks: tensors that the reference lacks, and that were not checked.
    unchecked_ranks: those that hold none of the reference's tensors.
    notes: what was found on the way, such as the order of the tokens.
    """

    mesh: ProcessMesh
    tensors: tuple[Finding, ...]
    ordered: bool
    precision: str
    only_on_ranks: tuple[str, ...]
    ignored: tuple[str, ...]
    unchecked_ranks: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether something matches, and nothing is wrong."""
        return self.status == 0

    @property
    def status(self) -> int:
        """The command's: 0 for a match, 1 for a mismatch, and 2 if nothing could be decided."""
        return 1 if self.first else 0 if any(finding.matches for finding in self.tensors) else 2

    @property
    def first(self) -> Finding | None:
        """The first mismatch. Those after it may be only its consequences."""
        return next((finding for finding in self.tensors if not finding.ok), None)

    @property
    def only_in_reference(self) -> tuple[str, ...]:
        return tuple(
            finding.name
            for finding in self.tensors
            if finding.cause == "missing" or (finding.noted and finding.message == NOT_HELD)
        )

    @property
    def undecided(self) -> tuple[str, ...]:
        """The tensors whose error could be rounding or a bug."""
        return tuple(finding.name for finding in self.tensors if finding.undecided)

    @property
    def coverage(self) -> Coverage:
        return Coverage.of(self.tensors)

    @property
    def summary(self) -> str:
        """The verdict line: how many tensors came out how, on which mesh and at what precision."""
        wrong = Counter(finding.cause for finding in self.tensors if not finding.ok)
        run = f"on {self.mesh}, at {self.precision} precision"
        everything = f"{counted('tensor', len(self.tensors))} {run}"
        if not wrong:
            matched = all(finding.matches for finding in self.tensors)
            return f"all {everything}" if matched else f"{self.tally}, {run}"
        causes = ", ".join(f"{count:,} {cause}" for cause, count in wrong.most_common())
        return f"{wrong.total():,} wrong of {everything}" + f" ({causes})" * (wrong.total() > 1)

    @property
    def tally(self) -> str:
        """Such as "41 tensors match, 2 are undecided"."""
        counts = {
            ("matches", "match"): sum(finding.matches for finding in self.tensors),
            ("is wrong", "are wrong"): sum(not finding.ok for finding in self.tensors),
            ("is undecided", "are undecided"): len(self.undecided),
            ("is a note", "are notes"): sum(finding.noted for finding in self.tensors),
        }
        parts = [(f"{n:,}", verbs[n != 1]) for verbs, n in counts.items() if n or "match" in verbs]
        noun = "tensor" if parts[0][0] == "1" else "tensors"
        return ", ".join(map(" ".join, [(parts[0][0], noun, parts[0][1]), *parts[1:]]))

    def left_out(self, everything: bool = False) -> list[str]:
        """A line for each kind of thing that was not compared, or not decided."""
        settle = next((f.fix for f in self.tensors if f.undecided), "")
        return [
            f"{title}: {listing(noun, items, len(items) if everything else 8)}"
            + f". {settle}" * (title == _UNDECIDED)
            for title, noun, items in (
                ("Only in the reference", "tensor", self.only_in_reference),
                ("Only on the ranks, so not checked", "tensor", self.only_on_ranks),
                ("Ignored", "tensor", self.ignored),
                ("Nothing to check on", "rank", self.unchecked_ranks),
                (_UNDECIDED, "tensor", self.undecided),
            )
            if items
        ]

    def __bool__(self) -> bool:
        """So that `assert sm.check(...)` cannot pass by oversight."""
        return self.ok

    def __str__(self) -> str:
        if self.first:
            return f"first mismatch: {self.first}"
        but = f", but none is on {listing('rank', self.unchecked_ranks)}" * bool(
            self.unchecked_ranks
        )
        lacking = "" if self.coverage.counts.get("gradient") else "; no gradient was compared"
        return f"{self.tally}{but}{lacking}"

    def to_json(self) -> dict[str, Any]:
        first = self.first and self.first.to_json()
        keys = ("name", "step", "cause", "ranks", "mesh_dim", "source", "message")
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
            "coverage": self.coverage.to_json(),
            "notes": list(self.notes),
            "undecided": list(self.undecided),
            "finding": first and {key: first[key] for key in keys},
        }
