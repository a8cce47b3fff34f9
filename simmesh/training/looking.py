"""Looking at a run's tensors, which is no part of the job and leaves no trace."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simmesh.comm.device import to_host
from simmesh.comm.transport import look, look_at_all
from simmesh.layout import NO_MESH, ProcessMesh
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute


def seen(values: Sequence[DistArray]) -> list[DistArray]:
    """Copies that every process holds whole, fetched in one round."""
    blocks = look_at_all(("a look at", len(values), "tensors"), [v.blocks for v in values])
    return [value.holding(value.layout, own) for value, own in zip(values, blocks, strict=True)]


def whole(value: DistArray) -> np.ndarray:
    """The global array, without a copy where the first rank holds it all."""
    if value.layout.varying:
        return value.numpy()
    return to_host(look(("a look at", value), value.blocks, [0])[0])


def on_mesh(value: DistArray, mesh: ProcessMesh) -> DistArray:
    """A value without a mesh, as the replicas that it stands for."""
    return redistribute(value, value.layout.met_on(mesh)) if value.mesh is NO_MESH else value
