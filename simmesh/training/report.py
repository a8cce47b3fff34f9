"""What `sm.verify` found."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from simmesh.comm.blocks import spread
from simmesh.comm.tracing import Trace
from simmesh.compare.finding import Finding, listing
from simmesh.layout import Layout, ProcessMesh
from simmesh.layout.drawable import Drawable
from simmesh.moe import Routing
from simmesh.tensor import Tensor
from simmesh.training.coverage import Coverage


@dataclass(frozen=True)
class Mismatch:
    """The first tensor that differs. `layer` made it, or spoilt the gradient that led to it."""

    step: int
    layer: str
    finding: Finding

    @property
    def name(self) -> str:
        return self.finding.name

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.finding.ranks

    @property
    def cause(self) -> str | None:
        return self.finding.cause

    @property
    def place(self) -> str:
        layer = f"layer {self.layer}" if self.layer else ""
        ranks = listing("rank", self.ranks) if self.ranks else ""
        return ", ".join(filter(None, [f"step {self.step}", layer, ranks]))

    def __str__(self) -> str:
        return f"{self.place}: {self.finding}"

    def to_json(self) -> dict[str, Any]:
        return {"step": self.step, "layer": self.layer, **self.finding.to_json()}


class Traffic(NamedTuple):
    mesh_dim: str | None
    kind: str
    calls: int
    bytes: int


@dataclass(frozen=True)
class ExpertLoad:
    """One MoE layer's slots by expert, over all steps."""

    tokens: list[int]
    drops: list[int]


@dataclass
class Report(Drawable):
    """The verdict on one scenario. A run stops at the end of the first step with a mismatch."""

    name: str
    mesh: ProcessMesh
    first: Mismatch | None = None
    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    worst: list[Finding] = field(default_factory=list)  # each step's nearest to its tolerance
    findings: list[Finding] = field(default_factory=list)  # all of the last step's
    not_compared: list[str] = field(default_factory=list)  # outputs that the runs do not share
    tie_flips: int = 0  # tokens that the reference would have routed otherwise, within rounding
    trace: Trace = field(default_factory=Trace)  # of step 0
    # After step 0: "parameters", "gradients" and "optimizer" to each rank's bytes.
    memory: dict[str, dict[int, int]] = field(default_factory=dict)
    routing: dict[str, ExpertLoad] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def undecided(self) -> list[str]:
        """The tensors that were, in some step, too small or too noisy to tell from rounding."""
        return list(self.coverage.undecided)

    @property
    def notes(self) -> list[str]:
        """What the verdict does not vouch for, in sentences."""
        names = listing("output", self.not_compared)
        calls = [f"Not compared, since the runs call them differently: {names}."]
        return [*calls[: len(self.not_compared)], *self.coverage.notes(finished=self.ok)]

    def count_routing(self, step: Mapping[str, Sequence[Routing]]) -> None:
        for layer, calls in step.items():
            loads = [(routing.tokens_by_expert, routing.drops_by_expert) for routing in calls]
            if before := self.routing.get(layer):
                loads.append((np.array(before.tokens), np.array(before.drops)))
            self.routing[layer] = ExpertLoad(*np.sum(loads, axis=0).tolist())

    @property
    def traffic(self) -> list[Traffic]:
        """A step's collectives and bytes, by mesh dim and kind."""
        sizes: dict[tuple[str | None, str], list[int]] = {}
        for collective in self.trace.collectives:
            sizes.setdefault((collective.mesh_dim, collective.kind), []).append(collective.bytes)
        rows = [Traffic(*key, len(sent), sum(sent)) for key, sent in sizes.items()]
        return sorted(rows, key=lambda row: (row.mesh_dim is None, row.mesh_dim, row.kind))

    def __repr__(self) -> str:
        steps = f"{len(self.losses)} step{'s' * (len(self.losses) != 1)}"
        verdict = f"matches one rank over {steps}" if self.ok else f"first mismatch at {self.first}"
        undecided = f"; {len(self.undecided):,} undecided" if self.ok and self.undecided else ""
        return f"{self.name} on {self.mesh}: {verdict}{undecided}"

    def to_json(self) -> dict[str, Any]:
        def numbers(values: list[float]) -> list[float | None]:
            return [value if math.isfinite(value) else None for value in values]

        return {
            "name": self.name,
            "mesh": str(self.mesh),
            "ok": self.ok,
            "losses": numbers(self.losses),
            "reference_losses": numbers(self.reference_losses),
            "first": self.first and self.first.to_json(),
            "coverage": self.coverage.to_json() | {"steps": len(self.losses)},
            "notes": self.notes,
            "undecided": self.undecided,
            "not_compared": self.not_compared,
            "tie_flips": self.tie_flips,
            "communication": [row._asdict() for row in self.traffic],
            "memory": self.memory,
            "routing": {layer: asdict(load) for layer, load in self.routing.items()},
        }


def bytes_by_rank(tensors: Iterable[Tensor], mesh: ProcessMesh) -> dict[int, int]:
    """What each rank would store. A tensor without a mesh is on all of them."""
    itemsizes: dict[Layout, int] = {}
    for tensor in tensors:
        layout = tensor.value.layout.met_on(mesh)
        itemsizes[layout] = itemsizes.get(layout, 0) + tensor.dtype.itemsize
    totals = dict.fromkeys(mesh.ranks, 0)
    for layout, itemsize in itemsizes.items():
        blocks = spread(layout.mesh, layout.varying).block_at
        sizes = {block: itemsize * int(np.prod(layout.shape_at(block))) for block in set(blocks)}
        for rank, block in zip(layout.mesh.ranks, blocks, strict=True):
            totals[rank] = totals.get(rank, 0) + sizes[block]
    return totals
