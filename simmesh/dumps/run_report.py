"""What `sm.run` found, and `sm.check` on the folders of `simmesh record`."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from simmesh.compare.coverage import Coverage
from simmesh.compare.finding import listing
from simmesh.dumps.report import CheckReport


@dataclass(frozen=True)
class Traffic:
    """One op in one group, over the recorded steps.

    dim: the mesh dim that the group runs along, if any.
    calls, bytes: of the group's busiest rank. Bytes are those that it hands in, as recorded, so
        float64 makes them larger.
    """

    ranks: tuple[int, ...]
    dim: str | None
    op: str
    calls: int
    bytes: int


@dataclass(frozen=True)
class RunReport(CheckReport):
    """A `CheckReport` on recorded jobs.

    steps: how many were compared. 0 if the job hung: `first` then names a collective.
    traffic: the parallel job's collectives until then, by group.
    """

    steps: int = 0
    traffic: tuple[Traffic, ...] = ()

    @property
    def summary(self) -> str:
        if not self.steps:
            return f"the job hung on {self.mesh}, so no tensors were compared"
        return f"{super().summary}, over {self.steps} step{'s' * (self.steps > 1)}"

    @property
    def coverage(self) -> Coverage:
        return Coverage.of(self.tensors if self.steps else ())

    def traffic_table(self) -> list[tuple[str, str, str, str]]:
        """A heading and rows. The groups along one mesh dim share a row if they send alike."""
        groups: dict[tuple[object, ...], list[Traffic]] = {}
        for row in self.traffic:
            groups.setdefault((row.dim or row.ranks, row.op, row.calls, row.bytes), []).append(row)
        rows = [("group", "collective", "calls", "bytes")]
        for row, *alike in groups.values():
            who = f"each of {len(alike) + 1} groups" if alike else listing("rank", row.ranks)
            group = f"{row.dim}: {who}" if row.dim else who
            rows.append((group, row.op, f"{row.calls:,}", f"{row.bytes:,}"))
        return rows

    def with_notes(self, notes: Iterable[str]) -> "RunReport":
        return replace(self, notes=tuple(dict.fromkeys([*notes, *self.notes])))

    def to_json(self) -> dict[str, Any]:
        collectives = [asdict(row) | {"ranks": list(row.ranks)} for row in self.traffic]
        return super().to_json() | {"steps": self.steps, "collectives": collectives}
