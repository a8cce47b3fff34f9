"""What all plans share: placing a parameter, and finding the layers that a key names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from simmesh.layout import Layout, LayoutError, Placement, ProcessMesh, R, Shard, as_mesh
from simmesh.nn import Layer
from simmesh.parallel.sharding import ShardedParameter
from simmesh.tensor.nested import map_leaves
from simmesh.tensor.placing import move
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor

PARAMETERS = ("weight", "bias")


@dataclass(frozen=True)
class Plan:
    """Changes a layer in place: where its parameters lie, and what is resharded around it."""

    mesh_dim: str = field(default="mp", kw_only=True)

    def apply(
        self,
        layer: Layer,
        process_mesh: ProcessMesh | str,
        shard_param_list: Sequence[str] | None = None,
    ) -> None:
        """Apply the plan; to the parameters in `shard_param_list` alone, if that is given."""
        mesh = as_mesh(process_mesh)
        with all_or_nothing(layer):
            self.place(layer, mesh, self.dim_in(mesh), shard_param_list or PARAMETERS)
            if self not in layer.plans and "weight" in (shard_param_list or PARAMETERS):
                layer.plans += (self,)
                self.attach(layer, mesh)

    def dim_in(self, mesh: ProcessMesh) -> int:
        return mesh.dim(self.mesh_dim)

    def place(self, layer: Layer, mesh: ProcessMesh, dim: int, names: Sequence[str]) -> None:
        """Shard the layer's parameters."""

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        """Register the layer's hooks."""


@contextmanager
def all_or_nothing(model: Layer) -> Iterator[None]:
    """If the block raises, the model's layers and parameters are left as they were."""
    parts = [*model.sublayers(include_self=True), *model.state_dict().values()]
    before = [(type(part), dict(vars(part))) for part in parts]
    try:
        yield
    except Exception:
        for part, (kind, attributes) in zip(parts, before, strict=True):
            part.__class__ = kind
            vars(part).clear()
            vars(part).update(attributes)
        raise


def layout_on(tensor: Tensor, mesh: ProcessMesh) -> Layout:
    return tensor.value.layout.met_on(mesh)


def moved_to(layout: Layout, sub_mesh: ProcessMesh, dim: int) -> Layout:
    """The layout on a sub-mesh along `dim`, with the other dims' placements kept."""
    if layout.mesh.ndim != sub_mesh.ndim:
        return Layout.replicated(sub_mesh, layout.shape)
    return Layout(sub_mesh, layout.placing(dim, R).placements, layout.shape)


def put(parameter: Tensor, layout: Layout) -> None:
    """Lay a parameter out anew. It keeps its identity, so an optimizer that has it still does."""
    if isinstance(parameter, ShardedParameter) and layout != parameter.value.layout:
        raise LayoutError(f"the optimizer of {parameter} is already sharded: apply plans first")
    parameter.value = redistribute(parameter.value, layout)


def shard_parameter(parameter: Tensor, mesh: ProcessMesh, name: str, placement: Shard) -> None:
    layout = layout_on(parameter, mesh)
    dim = layout.mesh.dim(name)
    held = layout.placements[dim]
    if held == R:
        put(parameter, layout.placing(dim, placement))
    elif not isinstance(held, Shard) or replace(held, shard_order=None) != placement:
        raise LayoutError(
            f"two plans disagree on a parameter: it is {parameter.value}, and now should be "
            f"{placement} over {name}. Make the keys match different layers; a tied weight needs "
            "plans that split the same axis"
        )


def placed(x: Tensor, mesh: ProcessMesh, name: str, placement: Placement) -> Tensor:
    """`x`, resharded along one mesh dim."""
    layout = layout_on(x, mesh)
    return move(x, layout.placing(layout.mesh.dim(name), placement))


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def matching(model: Layer, key: str) -> list[tuple[str, Layer, list[str] | None]]:
    """The layers whose whole name the regular expression covers, each with the parameter, if the
    key ends in `.weight` or `.bias`."""
    layers = dict(model.named_sublayers(include_self=True))
    stem, _, last = key.rpartition(".")
    stem = stem.removesuffix("\\")
    try:
        whole = [
            (n, layer, None)
            for n, layer in layers.items()
            if re.fullmatch(key, n) and (n or not key)
        ]
        one = [
            (name, layer, [last])
            for name, layer in layers.items()
            if last in PARAMETERS and getattr(layer, last, None) is not None
            if re.fullmatch(stem, name)
        ]
    except re.error as error:
        raise ValueError(
            f"the key {key!r} is not a regular expression ({error}). Keys are not globs: "
            "write '.*' for any text"
        ) from None
    if not whole and not one:
        raise ValueError(f"the key {key!r} matches no layer. {nearest(key, list(layers))}")
    return [*whole] or [*one]


def nearest(key: str, names: Sequence[str]) -> str:
    from difflib import get_close_matches

    endings = [name for name in names if name.endswith(f".{key}")]
    close = endings[:3] or get_close_matches(key, list(filter(None, names)), n=3, cutoff=0)
    return f"The nearest names are {', '.join(close)}" if close else "The model has no sublayers"
