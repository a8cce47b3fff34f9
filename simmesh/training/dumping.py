"""`verify --dump`: one step's tensors, as the folder that `simmesh check` reads."""

from __future__ import annotations

import os
from collections.abc import Sequence

from simmesh.comm.processes import world
from simmesh.compare.tiling import holders_mesh
from simmesh.formats.dump import write_dump
from simmesh.layout import ProcessMesh
from simmesh.tensor import Tensor
from simmesh.tensor.placing import to_tensor
from simmesh.training.judge import Pair, on_mesh, whole
from simmesh.training.scenario import Scenario


def dump_step(
    folder: str | os.PathLike[str], pairs: Sequence[Pair], mesh: ProcessMesh, scenario: Scenario
) -> None:
    theirs = _exported(scenario, {pair.name: pair.reference for pair in pairs})
    ours = _exported(scenario, {p.name: p.parallel for p in pairs if p.parallel is not None})
    ours = {name: _within(mesh, tensor) for name, tensor in ours.items()}
    references = {name: whole(tensor) for name, tensor in theirs.items()}
    pieces = {name: tensor.locals() for name, tensor in ours.items()}
    placements = {name: tensor.placements for name, tensor in ours.items()}
    if world().index == 0:
        write_dump(folder, references, pieces, mesh, placements)


def _exported(scenario: Scenario, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    if scenario.export:
        tensors = dict(scenario.export(name, tensor) for name, tensor in tensors.items())
    return scenario.export_all(tensors) if scenario.export_all else tensors


def _within(mesh: ProcessMesh, tensor: Tensor) -> Tensor:
    """A layout file has one mesh. A tensor on no sub-mesh of it is stored whole."""
    own = tensor.value.mesh
    inside = all(rank in mesh for rank in own.ranks) and holders_mesh(mesh, own.ranks) == own
    return tensor if inside else on_mesh(to_tensor(tensor), mesh)
