"""What all plans share: their base classes, and placing a parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from simmesh.layout import Layout, LayoutError, Placement, ProcessMesh, R, Shard, as_mesh
from simmesh.nn import Layer
from simmesh.parallel.keys import PARAMETERS
from simmesh.parallel.sharding import ShardedParameter
from simmesh.tensor import context
from simmesh.tensor.nested import map_leaves
from simmesh.tensor.placing import move
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor


class PlanBase:
    """Subclass it and write `apply(layer, process_mesh, shard_weight, shard_bias)`.

    `parallelize` calls that on each layer that the plan's key matches. A key that ends in `.weight`
    or `.bias` turns the other flag off. Paddle's later form, whose third and last argument is
    `shard_param_list`, works too. A parameter that `apply` replaces keeps its identity.

    >>> class SplitScale(sm.PlanBase):
    ...     def apply(self, layer, process_mesh, shard_weight, shard_bias):
    ...         layer.weight = sm.shard_tensor(layer.weight, process_mesh, [sm.Shard(0)])
    >>> model = sm.nn.Sequential(sm.nn.RMSNorm(4))
    >>> config = {"parallelize_plan": {"0": SplitScale()}}
    >>> sm.parallelize_model(model, "mp=2", mp_config=config)[0].weight
    Tensor(float32 (4,) S0 on mp=2, requires_grad)
    """

    def apply(
        self, layer: Layer, process_mesh: ProcessMesh, shard_weight: bool, shard_bias: bool
    ) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no apply method")


@dataclass(frozen=True)
class Plan(PlanBase):
    """Changes a layer in place: where its parameters lie, and what is resharded around it."""

    mesh_dim: str = field(default="mp", kw_only=True)

    def apply(
        self,
        layer: Layer,
        process_mesh: ProcessMesh | str,
        shard_weight: bool | Sequence[str] | None = None,
        shard_bias: bool | None = None,
        *,
        shard_param_list: Sequence[str] | None = None,
    ) -> None:
        """Apply the plan to the parameters whose flag is not False, or to those in the list."""
        if isinstance(shard_weight, Sequence):  # the list is the third argument of the later form
            shard_weight, shard_param_list = None, shard_weight
        flags = {"weight": shard_weight, "bias": shard_bias}
        names = [name for name in shard_param_list or PARAMETERS if flags.get(name) is not False]
        mesh = as_mesh(process_mesh)
        if left_out(layer, mesh):
            return
        with all_or_nothing(layer):
            self.place(layer, mesh, self.dim_in(mesh), names)
            if self not in layer.plans and "weight" in names:
                layer.plans += (self,)
                self.attach(layer, mesh)

    def dim_in(self, mesh: ProcessMesh) -> int:
        return mesh.dim(self.mesh_dim)

    def place(self, layer: Layer, mesh: ProcessMesh, dim: int, names: Sequence[str]) -> None:
        """Shard the layer's parameters."""

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        """Register the layer's hooks."""


@contextmanager
def without_plans() -> Iterator[None]:
    """Plans are not applied in the block. So `verify` builds the model that they must not alter."""
    with context.scope(without_plans):
        yield


def left_out(layer: Layer, mesh: ProcessMesh) -> bool:
    """Whether plans are left out here. If so, the layer's parameters just come onto the mesh."""
    if not context.is_inside(without_plans):
        return False
    replicate_the_rest(layer, mesh)
    return True


def replicate_the_rest(layer: Layer, mesh: ProcessMesh) -> None:
    """Put the parameters that have no mesh yet on this one."""
    for parameter in layer.all_parameters():
        put(parameter, layout_on(parameter, mesh))


@contextmanager
def all_or_nothing(model: Layer) -> Iterator[None]:
    """If the block raises, the model's layers and parameters are left as they were."""
    parts = [*model.sublayers(include_self=True), *model.named_tensors().values()]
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
