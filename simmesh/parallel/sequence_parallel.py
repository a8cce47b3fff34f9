"""Sequence parallelism: between tensor-parallel layers, each rank keeps a piece of the sequence.

With `need_transpose`, tensors are [sequence, batch, ...] while split, and [batch, sequence, ...]
while whole. Without it they keep their axes. Of several arguments or outputs, the first is moved.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from simmesh.layout import Placement, ProcessMesh, R, Shard
from simmesh.nn import Layer
from simmesh.parallel import regions
from simmesh.parallel.plan import Plan, placed
from simmesh.tensor.tensor import Tensor, as_tensor


def _on_first(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if not isinstance(value, tuple | list | dict):
        return function(as_tensor(value))
    if not value:
        return value
    if isinstance(value, dict):
        key = next(iter(value))
        return {**value, key: _on_first(function, value[key])}
    items = [_on_first(function, value[0]), *value[1:]]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


@dataclass(frozen=True)
class _SequencePlan(Plan):
    need_transpose: bool = True

    def axis_while_whole(self, x: Tensor) -> int | None:
        """The sequence axis: the one of the first two that data parallelism has left alone."""
        if x.ndim < 3:
            return 0 if x.ndim == 2 else None
        mesh = x.value.mesh
        # A dim named cp splits the sequence itself, and so says nothing of where the batch is.
        named = zip(mesh.dim_names, x.placements, strict=True)
        others = [p for name, p in named if name not in (self.mesh_dim, "cp")]
        return 0 if not self.need_transpose and any(p.is_shard(1) for p in others) else 1

    def held(self, x: Tensor) -> Placement:
        return x.placements[x.process_mesh.dim(self.mesh_dim)] if x.process_mesh else R

    def swapped(self, x: Tensor) -> Tensor:
        """[tokens, features] has no batch axis to swap with."""
        return x.swapaxes(0, 1) if self.need_transpose and x.ndim >= 3 else x

    def split(self, mesh: ProcessMesh, x: Tensor) -> Tensor:
        axis = (regions.told(regions.SEQUENCE_AXIS, self.mesh_dim) or self.axis_while_whole)(x)
        return x if axis is None else self.swapped(placed(x, mesh, self.mesh_dim, Shard(axis)))

    def gather(self, mesh: ProcessMesh, x: Tensor) -> Tensor:
        x = self.swapped(x)
        return x if self.held(x) == R else placed(x, mesh, self.mesh_dim, R)

    def before(self, layer: Layer, step: Callable[[Tensor], Tensor]) -> None:
        def hook(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (_on_first(step, args), kwargs) if args else (args, _on_first(step, kwargs))

        layer.register_forward_pre_hook(hook, with_kwargs=True)

    def after(self, layer: Layer, step: Callable[[Tensor], Tensor]) -> None:
        layer.register_forward_post_hook(lambda layer, args, output: _on_first(step, output))

    def gather_input(self, mesh: ProcessMesh, x: Tensor) -> Tensor:
        regions.tell(regions.GATHERED, self.mesh_dim, self.held(x) != R)
        return self.gather(mesh, x)


class SequenceParallelBegin(_SequencePlan):
    """Split the layer's output along the sequence.

    need_transpose: a split tensor is [sequence, batch, ...]. Without it, tensors keep their axes.
    mesh_dim: the mesh dim that splits the sequence.
    """

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        layer.register_forward_pre_hook(
            lambda *_: regions.tell(regions.SEQUENCE_AXIS, self.mesh_dim, self.axis_while_whole)
        )
        self.after(layer, partial(self.split, mesh))


class SequenceParallelEnd(_SequencePlan):
    """Gather the layer's input along the sequence.

    need_transpose: a split tensor is [sequence, batch, ...]. Without it, tensors keep their axes.
    mesh_dim: the mesh dim that splits the sequence.
    """

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        self.before(layer, partial(self.gather_input, mesh))


class SequenceParallelEnable(_SequencePlan):
    """Run this layer alone on pieces of the sequence: split before it, and gather after it.

    need_transpose: a split tensor is [sequence, batch, ...]. Without it, tensors keep their axes.
    mesh_dim: the mesh dim that splits the sequence.
    """

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        self.before(layer, partial(self.split, mesh))
        self.after(layer, partial(self.gather, mesh))


class SequenceParallelDisable(_SequencePlan):
    """Run this layer on the whole sequence: gather before it, and split after it.

    need_transpose: a split tensor is [sequence, batch, ...]. Without it, tensors keep their axes.
    mesh_dim: the mesh dim that splits the sequence.
    """

    def attach(self, layer: Layer, mesh: ProcessMesh) -> None:
        def enter(x: Tensor) -> Tensor:
            held = self.held(self.swapped(x.detach()))

            def axis_for(y: Tensor) -> int | None:
                """The output goes back to the axis on which the input came."""
                if isinstance(held, Shard) and y.ndim == x.ndim:
                    return held.dim
                return self.axis_while_whole(y)

            regions.tell(regions.SEQUENCE_AXIS, self.mesh_dim, axis_for)
            return self.gather_input(mesh, x)

        self.before(layer, enter)
        self.after(layer, partial(self.split, mesh))
