"""`verify --dump`: one step's tensors, as the folder that `simmesh check` reads."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from simmesh.comm.processes import world
from simmesh.compare.tiling import holders_mesh
from simmesh.formats.dump import write_dump
from simmesh.formats.stored import Origin
from simmesh.layout import ProcessMesh
from simmesh.tensor import Tensor
from simmesh.tensor.distarray import DistArray
from simmesh.training.looking import on_mesh, whole
from simmesh.training.pairs import Pair
from simmesh.training.scenario import Scenario


def dump_step(
    folder: str | os.PathLike[str], pairs: Sequence[Pair], mesh: ProcessMesh, scenario: Scenario
) -> None:
    """Write the outputs, the loss and the gradients among the pairs."""
    pairs = [pair for pair in pairs if pair.role != "update"]
    theirs = _exported(scenario, {pair.name: pair.reference for pair in pairs})
    ours = _exported(scenario, {pair.name: pair.parallel for pair in pairs if pair.parallel})
    ours = {name: _within(mesh, value) for name, value in ours.items()}
    references = {name: whole(value) for name, value in theirs.items()}
    pieces = {name: value.locals() for name, value in ours.items()}
    placements = {name: value.layout.placements for name, value in ours.items()}
    activations = {pair.name for pair in pairs if pair.role == "activation"}
    origins = {name: _origin(name, name in activations) for name in references}
    if world().index == 0:
        write_dump(folder, references, pieces, mesh, placements, origins=origins)


def _exported(scenario: Scenario, values: Mapping[str, DistArray]) -> dict[str, DistArray]:
    tensors = {name: Tensor(value) for name, value in values.items()}
    if scenario.export:
        tensors = dict(scenario.export(name, tensor) for name, tensor in tensors.items())
    if scenario.export_all:
        tensors = scenario.export_all(tensors)
    return {name: tensor.value for name, tensor in tensors.items()}


def _origin(name: str, is_activation: bool) -> Origin:
    """An export may rename a tensor, but keeps a gradient's prefix."""
    if name.startswith("grad.") and not is_activation:
        return Origin("gradient", of=name.removeprefix("grad."))
    return Origin("loss" if name == "loss" else "activation")


def _within(mesh: ProcessMesh, value: DistArray) -> DistArray:
    """A layout file has one mesh. A tensor on no sub-mesh of it is stored whole."""
    own = value.mesh
    inside = all(rank in mesh for rank in own.ranks) and holders_mesh(mesh, own.ranks) == own
    return value if inside else on_mesh(DistArray.without_mesh(whole(value)), mesh)
