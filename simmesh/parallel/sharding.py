"""Sharded optimizers (ZeRO): each rank keeps its share of the state, gradients and parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from simmesh.layout import Layout, LayoutError, ProcessMesh, R, Shard, as_mesh
from simmesh.optim.optimizers import Optimizer
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


class ShardedParameter(Tensor):
    """A parameter under ZeRO. Its three methods are the three stages."""

    level: int
    whole: Layout  # as ops use it
    share: Layout  # with each rank's part cut out

    @classmethod
    def convert(cls, parameter: Tensor, level: int, whole: Layout, share: Layout) -> None:
        """In place, since the model and the optimizer both hold the parameter already."""
        parameter.__class__ = cls
        assert isinstance(parameter, ShardedParameter)
        parameter.level, parameter.whole, parameter.share = level, whole, share
        parameter.value = redistribute(parameter.value, share if level == 3 else whole)

    def to_update(self) -> DistArray:
        """From stage 1 on, a rank updates its share alone, and so keeps state for that alone."""
        return redistribute(self.value, self.share)

    def reduce_grad(self, grad: DistArray) -> DistArray:
        """From stage 2 on, it is sent only its share of the gradient: a reduce-scatter."""
        return redistribute(grad, self.share) if self.level >= 2 else super().reduce_grad(grad)

    def in_use(self) -> DistArray:
        """At stage 3 it stores only its share of the value, so each use is an all-gather."""
        return redistribute(self.value, self.whole)

    @property
    def layout(self) -> Layout:
        return self.whole


@dataclass(frozen=True)
class _ShardingStage:
    """What `shard_optimizer` is told."""

    sharding_mesh_dim: str | int
    mesh: ProcessMesh | str | None = None
    level: ClassVar[int]

    def __post_init__(self) -> None:
        if self.mesh is not None:
            as_mesh(self.mesh).dim(self.sharding_mesh_dim)

    def layouts(self, parameter: Tensor) -> tuple[Layout, Layout]:
        """The parameter as ops use it, and a rank's share of it."""
        mesh = parameter.process_mesh if self.mesh is None else as_mesh(self.mesh)
        if mesh is None:
            raise LayoutError(f"{parameter} is on no mesh: give {type(self).__name__} the mesh")
        whole = parameter.layout.met_on(mesh)
        dim = whole.mesh.dim(mesh.dim_names[mesh.dim(self.sharding_mesh_dim)])
        if whole.placements[dim] != R or not whole.shape:
            return whole, whole.reduced()
        free = [axis for axis, splits in enumerate(whole.all_splits()) if not splits]
        return whole, whole.reduced().placing(dim, Shard(free[0] if free else 0))

    def shard(self, parameters: list[Tensor]) -> None:
        layouts = [self.layouts(parameter) for parameter in parameters]  # refuses before any change
        for parameter, (whole, share) in zip(parameters, layouts, strict=True):
            ShardedParameter.convert(parameter, self.level, whole, share)


class ShardingStage1(_ShardingStage):
    """Shard the optimizer's state. Updated shares are all-gathered after each step.

    The shares lie along `sharding_mesh_dim`. `mesh` is for parameters that have none yet.
    """

    level = 1


class ShardingStage2(_ShardingStage):
    """Shard the state and the gradients, by a reduce-scatter in place of the all-reduce.

    The shares lie along `sharding_mesh_dim`. `mesh` is for parameters that have none yet.
    """

    level = 2


class ShardingStage3(_ShardingStage):
    """Shard state, gradients and parameters. Each op that uses a parameter all-gathers it.

    The shares lie along `sharding_mesh_dim`. `mesh` is for parameters that have none yet.
    """

    level = 3


STAGES = {stage.level: stage for stage in (ShardingStage1, ShardingStage2, ShardingStage3)}


def shard_optimizer(
    optimizer: AnyOptimizer, shard_fn: _ShardingStage | None = None
) -> AnyOptimizer:
    """Shard `optimizer` in place, along axis 0 of each parameter unless that is already split.

    `shard_fn` is a ShardingStage1, 2 or 3. Without one, the state lies as its parameter does.

    >>> w = sm.shard_tensor(np.ones(4), "dp=2", "R", requires_grad=True)
    >>> optimizer = sm.shard_optimizer(sm.optim.AdamW(0.1, [w]), sm.ShardingStage2("dp"))
    >>> w.sum().backward()
    >>> w.placements, w.grad.placements
    (R, S0)
    """
    if shard_fn is not None:
        if not isinstance(shard_fn, _ShardingStage):
            raise ValueError(f"shard_fn must be a ShardingStage1, 2 or 3, not {shard_fn!r}")
        shard_fn.shard(optimizer.parameters)
    return optimizer
