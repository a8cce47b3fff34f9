"""`verify --dump`: one step's tensors, as the folder that `simmesh check` reads."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from simmesh.comm.processes import world
from simmesh.compare.tiling import holders_mesh
from simmesh.formats.dump import write_dump
from simmesh.layout import ProcessMesh
from simmesh.tensor import Tensor
from simmesh.tensor.nested import dotted
from simmesh.tensor.placing import to_tensor
from simmesh.training.judge import Pair, on_mesh, whole


def dump_step(
    folder: str | os.PathLike[str],
    pairs: Sequence[Pair],
    mesh: ProcessMesh,
    export: Callable[[str, Tensor], tuple[str, Tensor]] | None,
) -> None:
    export = export or (lambda name, tensor: (name, tensor))
    references, pieces, placements, routes = {}, {}, {}, {}
    for pair in pairs:
        name, reference = export(pair.name, pair.reference.detach())
        references[name] = whole(reference)
        if pair.parallel is not None:
            parallel = _within(mesh, export(pair.name, pair.parallel.detach())[1])
            pieces[name], placements[name] = parallel.locals(), parallel.placements
        if pair.name == dotted(pair.layer, "1") and dotted(pair.layer, "scores") in references:
            routes[name] = dotted(pair.layer, "scores")  # a gate's experts, and their scores
    if world().index == 0:
        write_dump(folder, references, pieces, mesh, placements, routes)


def _within(mesh: ProcessMesh, tensor: Tensor) -> Tensor:
    """A layout file has one mesh. A tensor on no sub-mesh of it is stored whole."""
    own = tensor.value.mesh
    inside = all(rank in mesh for rank in own.ranks) and holders_mesh(mesh, own.ranks) == own
    return tensor if inside else on_mesh(to_tensor(tensor), mesh)
