"""The mesh that Paddle's programs set once, and then leave out of their calls."""

from __future__ import annotations

from simmesh.layout import ProcessMesh, as_mesh

# Not in the context: it outlasts the block in which it is set, and is the same for every rank.
_mesh: ProcessMesh | None = None


def set_mesh(mesh: ProcessMesh | str | None) -> None:
    """Make `mesh` the one that `parallelize` uses when it is given none. None unsets it."""
    global _mesh
    _mesh = None if mesh is None else as_mesh(mesh)


def get_mesh() -> ProcessMesh | None:
    """The mesh that `set_mesh` was last given, or None."""
    return _mesh
