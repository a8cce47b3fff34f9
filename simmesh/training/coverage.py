"""What a verdict rests on: the tensors that were compared, and the mesh dims that were used."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simmesh.comm.blocks import Spread
from simmesh.comm.tracing import Collective
from simmesh.compare.finding import counted, listing
from simmesh.formats.stored import Role
from simmesh.layout import NO_MESH, ProcessMesh

_COUNTED: tuple[Role, ...] = ("parameter", "buffer", "activation", "gradient", "update")


@dataclass
class Coverage:
    """What was compared, over all steps.

    compared: the names, by role. A weight that never moved has no update among them.
    ranks: those that held any of them.
    undecided: the names of those that were, in some step, too small or too noisy to tell.
    idle_dims: mesh dims along which all ranks did the same.
    unpaired_buffers: those that only one run has, or that have another shape there.
    measured_steps: how many steps missed the tight limits, and were judged by their noise.
    choices: by op, the close choices in which the reference followed the parallel run.
    needed_plans: the model did not run without its plans, so the reference had them too.
    repeats: whether a step of the reference gave the same loss again, or None if none was repeated.
    """

    compared: dict[Role, set[str]] = field(default_factory=lambda: defaultdict(set))
    ranks: set[int] = field(default_factory=set)
    undecided: dict[str, None] = field(default_factory=dict)
    idle_dims: list[str] = field(default_factory=list)
    unpaired_buffers: list[str] = field(default_factory=list)
    measured_steps: int = 0
    choices: Counter[str] = field(default_factory=Counter)
    needed_plans: bool = False
    repeats: bool | None = None

    def count(self, role: Role) -> int:
        return len(self.compared[role] - self.undecided.keys())

    def __str__(self) -> str:
        """Such as "4 parameters, 1 activation, 4 gradients, 0 updates on 2 ranks; 2 undecided"."""
        counts = {role: self.count(role) for role in _COUNTED}
        parts = [counted(role, n) for role, n in counts.items() if n or role != "buffer"]
        ranks = counted("rank", len(self.ranks))
        undecided = f"; {len(self.undecided):,} undecided" if self.undecided else ""
        return f"{', '.join(parts)} on {ranks}{undecided}"

    def notes(self, finished: bool) -> Iterator[str]:
        """What a match does not vouch for. A run that was not `finished` stopped at a mismatch."""
        if self.undecided:
            names = listing("tensor", self.undecided)
            yield f"Too small or too noisy to tell from rounding: {names}."
        if self.unpaired_buffers:
            names = listing("buffer", self.unpaired_buffers)
            yield f"Not compared, since the runs do not have them alike: {names}."
        if self.needed_plans:
            yield "The model does not run without its plans, so a fault in them could not show."
        if self.repeats is False:
            yield (
                "The reference gave another loss when its step was run again, so its rounding was "
                "not measured. Keep what a pass changes in a layer's attributes, or use float64."
            )
        if finished and self.idle_dims:
            yield f"Nothing was split along {listing('mesh dim', self.idle_dims)}."
        seen = self.compared["update"] | self.undecided.keys()
        trained = sorted(name.removeprefix("grad.") for name in self.compared["gradient"])
        if finished and (still := [name for name in trained if f"weight.{name}" not in seen]):
            yield f"No update was compared for {listing('weight', still)}, which never moved."

    def to_json(self) -> dict[str, Any]:
        return {f"{role}s": self.count(role) for role in _COUNTED} | {
            "ranks": sorted(self.ranks),
            "idle_dims": self.idle_dims,
            "measured_steps": self.measured_steps,
            "choices": dict(sorted(self.choices.items())),
        }


def still_idle(
    mesh: ProcessMesh, dims: Sequence[str], spreads: Iterable[Spread], calls: Iterable[Collective]
) -> list[str]:
    """Those of the dims with no collective, along which all ranks hold the same of every tensor."""
    busy = {call.mesh_dim for call in calls}
    idle = [dim for dim in dims if dim not in busy]
    for spread in spreads:
        if idle and spread.mesh is not NO_MESH:
            held = dict(zip(spread.mesh.ranks, spread.block_at, strict=True))
            blocks = np.reshape([held.get(rank, -1) for rank in mesh.ranks], mesh.shape)
            idle = [dim for dim in idle if not np.diff(blocks, axis=mesh.dim(dim)).any()]
    return idle
