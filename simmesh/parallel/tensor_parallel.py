"""Megatron's tensor parallelism: a column-parallel layer, then a row-parallel one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from simmesh.layout import ProcessMesh, R, Shard
from simmesh.nn import Embedding, Layer
from simmesh.parallel import regions
from simmesh.parallel.plan import Plan, layout_on, map_tensors, placed, shard_parameter
from simmesh.tensor.tensor import Tensor


def _weight(plan: Plan, layer: Layer) -> tuple[Tensor, tuple[int, int]]:
    """The layer's weight, and which of its axes meet the input and the output."""
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2:
        raise ValueError(
            f"{type(plan).__name__} needs a Linear, an Embedding or another layer with a 2-D "
            f"weight, not a {type(layer).__name__}"
        )
    return weight, getattr(layer, "weight_axes", (0, 1))


@dataclass(frozen=True)
class ColWiseParallel(Plan):
    """Split the output features of a Linear or an Embedding.

    gather_output: all-gather the result, where no row-parallel layer follows.
    split_factor: 3 for a fused qkv weight, or 2 for gate/up, so that each part is split alike.
    mesh_dim: the mesh dim that the plan works along.
    """

    gather_output: bool = False
    split_factor: int = 1

    def place(self, layer: Layer, mesh: ProcessMesh, dim: int, names: Sequence[str]) -> None:
        weight, (_, out_axis) = _weight(self, layer)
        if "weight" in names:
            shard_parameter(weight, mesh, self.mesh_dim, Shard(out_axis, self.split_factor))
        if "bias" in names and isinstance(bias := getattr(layer, "bias", None), Tensor):
            shard_parameter(bias, mesh, self.mesh_dim, Shard(0, self.split_factor))

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        def replicate_input(layer: Layer, args: tuple[Any, ...]) -> Any:
            return map_tensors(self._replicated, args)

        def gather(layer: Layer, args: tuple[Any, ...], output: Any) -> Any:
            return map_tensors(lambda y: placed(y, mesh, self.mesh_dim, R), output)

        layer.register_forward_pre_hook(replicate_input)
        if self.gather_output:
            layer.register_forward_post_hook(gather)

    def _replicated(self, x: Tensor) -> Tensor:
        """Megatron's f: no move forward, an all-reduce backward. q, k and v share one."""
        if x.process_mesh is None:
            return x
        whole = x.placements[x.process_mesh.dim(self.mesh_dim)] == R
        if whole and regions.told(regions.GATHERED, self.mesh_dim):
            return x
        shared, key = regions.shared_by_siblings(), (id(x), self.mesh_dim)
        if key not in shared or (x.requires_grad and not shared[key][1].requires_grad):
            shared[key] = x, placed(x, x.process_mesh, self.mesh_dim, R)  # holding x keeps its id
        result: Tensor = shared[key][1]
        return result


@dataclass(frozen=True)
class RowWiseParallel(Plan):
    """Split the input features, or an Embedding's vocabulary, and reduce the output.

    is_input_parallel: the input comes split, from a column-parallel layer. If not, it is cut here.
    split_factor: as that of the column-parallel layer whose output this takes.
    mesh_dim: the mesh dim that the plan works along.
    """

    is_input_parallel: bool = True
    split_factor: int = 1

    def place(self, layer: Layer, mesh: ProcessMesh, dim: int, names: Sequence[str]) -> None:
        weight, (in_axis, _) = _weight(self, layer)
        if "weight" in names:
            shard_parameter(weight, mesh, self.mesh_dim, Shard(in_axis, self.split_factor))

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        def split_input(layer: Layer, args: tuple[Any, ...]) -> Any:
            home = layout_on(_weight(self, layer)[0], mesh).mesh
            features = Shard(-1, self.split_factor)
            return map_tensors(lambda x: placed(x, home, self.mesh_dim, features), args)

        def reduce(y: Tensor) -> Tensor:
            """Megatron's g: an all-reduce; under sequence parallelism, a reduce-scatter."""
            axis_for = regions.told(regions.SEQUENCE_AXIS, self.mesh_dim)
            axis = axis_for(y) if axis_for else None
            return placed(y, mesh, self.mesh_dim, R if axis is None else Shard(axis))

        if not self.is_input_parallel and not isinstance(layer, Embedding):
            layer.register_forward_pre_hook(split_input)
        layer.register_forward_post_hook(lambda layer, args, output: map_tensors(reduce, output))


@dataclass(frozen=True)
class _Prepare(Plan):
    fn: Callable[..., Callable[..., Any]]

    def hook(self, mesh: ProcessMesh) -> Callable[..., Any]:
        hook = self.fn(process_mesh=mesh) if callable(self.fn) else None
        if not callable(hook):
            raise ValueError(f"{type(self).__name__} needs fn(process_mesh) to return a hook")
        return hook

    def dim_in(self, mesh: ProcessMesh) -> int:
        return 0  # a hook of the user's own may use any dims


class PrepareLayerInput(_Prepare):
    """`fn(process_mesh=mesh)` returns `hook(layer, args)`, which may return new arguments.

    The hook gets the whole mesh, so `mesh_dim` has no effect.
    """

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        layer.register_forward_pre_hook(self.hook(mesh))


class PrepareLayerOutput(_Prepare):
    """`fn(process_mesh=mesh)` returns `hook(layer, args, output)`, which may return an output.

    The hook gets the whole mesh, so `mesh_dim` has no effect.
    """

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        layer.register_forward_post_hook(self.hook(mesh))
