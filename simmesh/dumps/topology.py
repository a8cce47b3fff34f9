"""A recorded job's mesh, and what it sends in each group."""

import math
import re
from collections import Counter

import numpy as np

from simmesh.dumps.run_report import Traffic
from simmesh.formats.recording import Recording
from simmesh.layout import ProcessMesh

Group = tuple[int, ...]


def mesh_of(recording: Recording) -> ProcessMesh:
    """The job's own mesh with the most dims, or else the one that its groups make up.

    Dims of size 1 are left out.
    """
    meshes = []
    for event in recording.events("mesh"):
        dims = [dim for dim, size in enumerate(event["shape"]) if size > 1] or [0]
        try:
            names = event["names"] and [re.sub(r"\W|^(?=\d)", "_", event["names"][d]) for d in dims]
            grid = np.reshape(event["ranks"], [event["shape"][dim] for dim in dims])
            meshes.append(ProcessMesh(grid, names))
        except (ValueError, IndexError, TypeError):  # names that repeat, say
            continue
    own = [mesh for mesh in meshes if sorted(mesh.ranks) == list(range(recording.world))]
    groups = {call.members for j in recording.ranks.values() for call in j.collectives}
    candidates = [*own, _from_groups(groups, recording.world)]
    return max(candidates, key=lambda mesh: len(mesh.shape))


def _from_groups(groups: set[Group], world: int) -> ProcessMesh:
    """Rank 0's groups are evenly spaced if they are a row-major mesh's. Gaps become dims too."""
    sizes, stride = [], 1
    lines = [g for g in groups if len(g) > 1 and g == tuple(range(0, g[1] * len(g), g[1] or 1))]
    for line in sorted(lines, key=lambda line: (line[1], len(line))):
        if line[1] % stride == 0 and world % (line[1] * len(line)) == 0:
            sizes += [line[1] // stride, len(line)]
            stride = line[1] * len(line)
    shape = [size for size in reversed([*sizes, world // math.prod(sizes)]) if size > 1] or [1]
    names = {1: ["world"], 2: ["outer", "inner"]}.get(len(shape))
    return ProcessMesh(np.arange(world).reshape(shape), names)


def traffic_of(recording: Recording, mesh: ProcessMesh, steps: int) -> tuple[Traffic, ...]:
    calls: Counter[tuple[Group, str, int]] = Counter()
    sizes: Counter[tuple[Group, str, int]] = Counter()
    for rank, journal in recording.ranks.items():
        for call in journal.collectives:
            if call.step < steps:
                calls[call.members, call.op, rank] += 1
                sizes[call.members, call.op, rank] += call.bytes
    grid = np.reshape(mesh.ranks, mesh.shape)
    dims = {
        frozenset(line): name
        for dim, name in enumerate(mesh.dim_names)
        for line in np.moveaxis(grid, dim, -1).reshape(-1, mesh.shape[dim]).tolist()
    }
    rows = [
        Traffic(
            group,
            dims.get(frozenset(group)),
            op,
            max(calls[group, op, rank] for rank in group),
            max(sizes[group, op, rank] for rank in group),
        )
        for group, op in {key[:2] for key in calls}
    ]
    return tuple(sorted(rows, key=lambda row: (row.dim or "", row.ranks, row.op)))
