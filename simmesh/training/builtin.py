"""The scenarios that `simmesh verify` knows by name, and those that it makes of model folders."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simmesh import moe, nn, optim
from simmesh.formats import read_tensors
from simmesh.layout import ProcessMesh
from simmesh.models import Llama, LlamaConfig, causal_lm_loss, demo, llama_config
from simmesh.models.llama import SwiGLU, next_token_labels, valid_tokens
from simmesh.models.pretrained import checkpoint_name, is_transposed, load_pretrained
from simmesh.parallel.api import parallelize
from simmesh.parallel.data import shard_dataloader
from simmesh.parallel.expert_parallel import ExpertParallel
from simmesh.parallel.tensor_parallel import ColWiseParallel, RowWiseParallel
from simmesh.tensor import Tensor, random
from simmesh.tensor.tensor import as_dtype
from simmesh.training.run import OUTPUT
from simmesh.training.scenario import Build, Scenario


@dataclass(frozen=True)
class Options:
    """The command's flags. A model's size follows `mesh`, in the one-rank run too."""

    mesh: ProcessMesh
    steps: int = 5
    dtype: str = "float32"
    inputs: Path | None = None
    sequence_parallel: bool = False
    sharding_level: int = 0
    micro_batches: int = 1


class Builds(NamedTuple):
    parallel: Build
    reference: Build | None = None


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
        for name in [name for name in mesh.dim_names if name in demo.TENSOR_DIMS and name != dim][
            :1
        ]:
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


def _language_model(make: Callable[[], Llama], options: Options, length: int) -> Builds:
    """The reference is the plain model: no plan, no mesh and no micro-batches."""
    data_dims = [name for name in options.mesh.dim_names if name in ("dp", "ep")]
    rows = options.micro_batches * math.prod(map(options.mesh.get_dim_size, data_dims))
    given = None if options.inputs is None else _read_input_ids(options.inputs)

    def plain(_: ProcessMesh) -> Scenario:
        model, draw = make(), random.generator()
        shape = (rows, min(length, model.config.sliding_window or length))
        drawn = (draw.integers(model.config.vocab_size, size=shape) for _ in range(options.steps))
        batches = ((ids, next_token_labels(ids)) for ids in (drawn if given is None else [given]))
        optimizer = optim.AdamW(1e-3, model.parameters(), grad_clip=optim.ClipGradByGlobalNorm(1.0))
        return Scenario(
            model, optimizer, batches, causal_lm_loss, weight=valid_tokens, export=_as_stored
        )

    def parallel(mesh: ProcessMesh) -> Scenario:
        scenario = plain(mesh)
        config = llama_config(
            scenario.model, mesh, options.sequence_parallel, options.sharding_level
        )
        parallelize(scenario.model, scenario.optimizer, mesh, config)
        scenario.batches = shard_dataloader(scenario.batches, mesh, shard_dims=data_dims)
        scenario.micro_batches = options.micro_batches
        return scenario

    return Builds(parallel, plain)


def _as_stored(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """Gradients under the checkpoint's own names and orientation."""
    if name.startswith("grad."):
        return checkpoint_name(name), tensor.T if is_transposed(name, tensor.ndim) else tensor
    return "logits" if name == OUTPUT else name, tensor


def _read_input_ids(path: Path) -> np.ndarray:
    tensors = read_tensors(path).tensors
    if "input_ids" not in tensors and len(tensors) != 1:
        raise ValueError(f"{path} has no tensor named input_ids, only {list(tensors)[:8]}")
    ids = np.atleast_2d((tensors.get("input_ids") or next(iter(tensors.values()))).load())
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or ids.shape[1] < 2 or not len(ids):
        raise ValueError(
            f"input_ids in {path} is {ids.dtype} {ids.shape}, but must be integers of shape "
            "[batch, length], with 2 tokens or more"
        )
    return ids.astype(np.int64)


def _llama(experts: bool, options: Options) -> Builds:
    sizes = dict(zip(options.mesh.dim_names, options.mesh.shape, strict=True))
    kv_heads = math.lcm(4, sizes.get("mp", 1))
    config = LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=max(2, sizes.get("pp", 1)),
        num_attention_heads=math.lcm(8, kv_heads),
        num_key_value_heads=kv_heads,
        head_dim=8,
        num_local_experts=math.lcm(4, sizes.get("ep", 1)) if experts else 0,
        dtype=options.dtype,
    )
    return _language_model(lambda: Llama(config), options, length=16)


def from_folder(folder: Path, options: Options) -> Builds:
    return _language_model(lambda: load_pretrained(folder, options.dtype), options, length=16)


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
    "llama": BuiltIn("dp=2,mp=2,pp=2", partial(_llama, False)),
    "mixtral": BuiltIn("dp=2,ep=2,mp=2", partial(_llama, True)),
}
LANGUAGE_MODELS = ("llama", "mixtral")
