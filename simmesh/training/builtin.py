"""The scenarios that `simmesh verify` knows by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simmesh import moe, nn, optim
from simmesh.layout import ProcessMesh
from simmesh.models import demo
from simmesh.models.llama import SwiGLU
from simmesh.parallel.api import parallelize
from simmesh.parallel.data import shard_dataloader
from simmesh.parallel.expert_parallel import ExpertParallel
from simmesh.parallel.tensor_parallel import ColWiseParallel, RowWiseParallel
from simmesh.tensor import Tensor, random
from simmesh.tensor.tensor import as_dtype
from simmesh.training import language_models
from simmesh.training.builds import Builds, Options
from simmesh.training.scenario import Scenario


def _normal(options: Options, *shapes: tuple[int, ...]) -> Iterator[tuple[np.ndarray, ...]]:
    draw, dtype = random.generator().standard_normal, as_dtype(options.dtype)
    return (tuple(draw(shape).astype(dtype) for shape in shapes) for _ in range(options.steps))


def _sizes(mesh: ProcessMesh) -> tuple[int, int]:
    """How many ranks there are along the expert dim, and along the data dims together."""
    data = math.prod(map(mesh.get_dim_size, demo.data_dims(mesh)))
    return mesh.get_dim_size(demo.expert_dim(mesh)), data


def _demo(shared: bool, options: Options) -> Builds:
    owners, data = _sizes(options.mesh)
    rows = 2 * owners * data

    def build(mesh: ProcessMesh) -> Scenario:
        model = demo.DemoNet(mesh, owners * (2 if shared else 1), shared, options.dtype)
        optimizer = optim.SGD(0.01, model.parameters(), optim.ClipGradByGlobalNorm(1.0))
        batches = _normal(options, (rows, demo.IN), (rows, demo.OUT))
        dims = [demo.expert_dim(mesh), *demo.data_dims(mesh)]
        loader = shard_dataloader(batches, mesh, shard_dims=dims)
        return Scenario(
            model, optimizer, loader, lambda net, batch: nn.mse_loss(net(batch[0]), batch[1])
        )

    return Builds(build)


class _MoENet(nn.Layer):
    WIDTH = 16

    def __init__(self, gate: Callable[..., moe.NaiveGate], groups: int, dtype: str) -> None:
        self.embed = nn.Linear(self.WIDTH, self.WIDTH, dtype=dtype)
        experts = [SwiGLU(self.WIDTH, 24, dtype=dtype) for _ in range(2 * groups)]
        self.moe = moe.MoELayer(self.WIDTH, experts, gate(self.WIDTH, 2, groups, dtype=dtype))
        self.head = nn.Linear(self.WIDTH, self.WIDTH, dtype=dtype)

    def forward(self, x: Tensor) -> Any:
        hidden = self.embed(x)
        return self.head(hidden + self.moe(hidden))


def _moe_loss(model: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
    loss, balance = nn.mse_loss(model(batch[0]), batch[1]), model.moe.gate.get_loss()
    return loss if balance is None else loss + 0.01 * balance


def _moe(gate: Callable[..., moe.NaiveGate], options: Options) -> Builds:
    owners, data = _sizes(options.mesh)
    groups = owners if owners > 1 else 4
    shape = (2 * groups * data, 6, _MoENet.WIDTH)

    def build(mesh: ProcessMesh) -> Scenario:
        model, dim = _MoENet(gate, groups, options.dtype), demo.expert_dim(mesh)
        plan: dict[str, Any] = {"moe": ExpertParallel(dim)}
        for name in [name for name in demo.tensor_dims(mesh) if name != dim][:1]:
            plan[".*(gate|up)_proj"] = ColWiseParallel(mesh_dim=name)
            plan[".*down_proj"] = RowWiseParallel(mesh_dim=name)
        optimizer = optim.AdamW(
            0.01, model.parameters(), grad_clip=moe.ClipGradForMOEByGlobalNorm(1.0)
        )
        parallelize(model, optimizer, mesh, mp_config={"parallelize_plan": plan})
        loader = shard_dataloader(
            _normal(options, shape, shape), mesh, shard_dims=[*demo.data_dims(mesh), dim]
        )
        return Scenario(model, optimizer, loader, _moe_loss)

    return Builds(build)


class BuiltIn(NamedTuple):
    mesh: str  # unless the command gives one
    builds: Callable[[Options], Builds]


# The capacities lie below an expert's average load, so that tokens really are dropped.
SCENARIOS = {
    "ep": BuiltIn("ep=4", partial(_demo, False)),
    "ep-shared": BuiltIn("ep=4", partial(_demo, True)),
    "moe-naive": BuiltIn("ep=4", partial(_moe, moe.NaiveGate)),
    "moe-gshard": BuiltIn("ep=4", partial(_moe, partial(moe.GShardGate, capacity=(0.9, 0.9)))),
    "moe-switch": BuiltIn("ep=4", partial(_moe, partial(moe.SwitchGate, capacity=(0.45, 0.45)))),
    "moe-topk": BuiltIn(
        "ep=4", partial(_moe, partial(moe.TopKGate, renormalize="before_drop", capacity_factor=0.9))
    ),
    "llama": BuiltIn("dp=2,mp=2,pp=2", language_models.llama),
    "mixtral": BuiltIn("dp=2,ep=2,mp=2", language_models.mixtral),
    "deepseek": BuiltIn("dp=2,ep=2,mp=2", language_models.deepseek),
}
LANGUAGE_MODELS = ("llama", "mixtral", "deepseek")
