"""Hypothesis strategies for meshes and layouts. The pytest plugin is `simmesh.testing.plugin`."""

from simmesh.testing.strategies import Case, cases, meshes, placements

__all__ = ["Case", "cases", "meshes", "placements"]
