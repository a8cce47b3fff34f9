"""Meshes, placements and the reshard planner: who holds which indices. No data, no MPI."""

from simmesh.layout.errors import LayoutError
from simmesh.layout.layout import Layout, Shape
from simmesh.layout.mesh import NO_MESH, ProcessMesh, as_mesh
from simmesh.layout.notation import Placements, PlacementsLike, as_placements, format_placements
from simmesh.layout.placement import P, Partial, Placement, R, ReduceType, Replicate, Shard

__all__ = [
    "NO_MESH",
    "Layout",
    "LayoutError",
    "P",
    "Partial",
    "Placement",
    "Placements",
    "PlacementsLike",
    "ProcessMesh",
    "R",
    "ReduceType",
    "Replicate",
    "Shape",
    "Shard",
    "as_mesh",
    "as_placements",
    "format_placements",
]
