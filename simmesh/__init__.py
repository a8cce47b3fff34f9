"""simmesh: a reference simulator and verifier for sharded training."""

import importlib
from typing import TYPE_CHECKING, Any

from simmesh.comm.processes import ProcessError, process_count, process_index
from simmesh.comm.tracing import trace
from simmesh.layout import (
    LayoutError,
    Partial,
    Placement,
    ProcessMesh,
    ReduceType,
    Replicate,
    Shard,
)
from simmesh.layout.drawable import Drawable
from simmesh.tensor import Tensor
from simmesh.tensor.autograd import enable_grad, no_grad
from simmesh.tensor.default_mesh import get_mesh, set_mesh
from simmesh.tensor.ops.elementwise import (
    exp,
    log,
    maximum,
    minimum,
    relu,
    sigmoid,
    silu,
    sqrt,
    tanh,
    where,
)
from simmesh.tensor.ops.indexing import nonzero
from simmesh.tensor.ops.products import matmul
from simmesh.tensor.ops.reducing import softmax, topk
from simmesh.tensor.ops.shaping import concatenate, expand_dims, split, squeeze, stack
from simmesh.tensor.placing import (
    dtensor_from_fn,
    dtensor_from_local,
    reshard,
    shard_tensor,
    to_tensor,
    unshard_dtensor,
)
from simmesh.tensor.py_layer import PyLayer
from simmesh.tensor.random import dropout, seed
from simmesh.tensor.submesh import moe_global_mesh_tensor, moe_sub_mesh_tensors
from simmesh.version import __version__ as __version__

if TYPE_CHECKING:
    from simmesh import dist, models, moe, nn, optim
    from simmesh import testing as testing
    from simmesh.capture.recorder import Recorder
    from simmesh.compare.verdict import assert_matches
    from simmesh.dist.deadlock import DeadlockError
    from simmesh.dist.local_map import local_map
    from simmesh.dist.spawning import spawn
    from simmesh.dumps.check import check
    from simmesh.dumps.run import run
    from simmesh.models.pretrained import load_pretrained
    from simmesh.parallel.api import (
        parallelize,
        parallelize_model,
        parallelize_optimizer,
        shard_layer,
    )
    from simmesh.parallel.data import accumulate_gradients, shard_dataloader
    from simmesh.parallel.expert_parallel import ExpertParallel
    from simmesh.parallel.pipeline import SplitPoint
    from simmesh.parallel.plan import PlanBase
    from simmesh.parallel.sequence_parallel import (
        SequenceParallelBegin,
        SequenceParallelDisable,
        SequenceParallelEnable,
        SequenceParallelEnd,
    )
    from simmesh.parallel.sharding import (
        ShardingStage1,
        ShardingStage2,
        ShardingStage3,
        shard_optimizer,
    )
    from simmesh.parallel.tensor_parallel import (
        ColWiseParallel,
        PrepareLayerInput,
        PrepareLayerOutput,
        RowWiseParallel,
    )
    from simmesh.training.scenario import Scenario
    from simmesh.training.verify import verify

# Paddle's earlier names.
local_tensor_list_from_dtensor = moe_sub_mesh_tensors
dtensor_from_local_list = moe_global_mesh_tensor

# All that goes beyond tensors is imported on first use, to keep the start short.
_SUBPACKAGES = ("dist", "models", "moe", "nn", "optim", "testing")
_LAZY = {
    "dist.deadlock": "DeadlockError",
    "dist.local_map": "local_map",
    "dist.spawning": "spawn",
    "compare.verdict": "assert_matches",
    "models.pretrained": "load_pretrained",
    "capture.recorder": "Recorder",
    "dumps.check": "check",
    "dumps.run": "run",
    "training.verify": "verify",
    "training.scenario": "Scenario",
    "parallel.api": "parallelize parallelize_model parallelize_optimizer shard_layer",
    "parallel.data": "accumulate_gradients shard_dataloader",
    "parallel.expert_parallel": "ExpertParallel",
    "parallel.pipeline": "SplitPoint",
    "parallel.plan": "PlanBase",
    "parallel.sequence_parallel": (
        "SequenceParallelBegin SequenceParallelDisable SequenceParallelEnable SequenceParallelEnd"
    ),
    "parallel.sharding": "ShardingStage1 ShardingStage2 ShardingStage3 shard_optimizer",
    "parallel.tensor_parallel": (
        "ColWiseParallel PrepareLayerInput PrepareLayerOutput RowWiseParallel"
    ),
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"simmesh.{name}")
    for module, names in _LAZY.items():
        if name in names.split():
            found = globals()[name] = getattr(importlib.import_module(f"simmesh.{module}"), name)
            return found
    raise AttributeError(f"module 'simmesh' has no attribute {name!r}")


def _draw(thing: object) -> str:
    from simmesh.show.notebook import to_html

    return to_html(thing)


Drawable.draw = _draw


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "ColWiseParallel",
    "DeadlockError",
    "ExpertParallel",
    "LayoutError",
    "Partial",
    "Placement",
    "PlanBase",
    "PrepareLayerInput",
    "PrepareLayerOutput",
    "ProcessError",
    "ProcessMesh",
    "PyLayer",
    "Recorder",
    "ReduceType",
    "Replicate",
    "RowWiseParallel",
    "Scenario",
    "SequenceParallelBegin",
    "SequenceParallelDisable",
    "SequenceParallelEnable",
    "SequenceParallelEnd",
    "Shard",
    "ShardingStage1",
    "ShardingStage2",
    "ShardingStage3",
    "SplitPoint",
    "Tensor",
    "accumulate_gradients",
    "assert_matches",
    "check",
    "concatenate",
    "dist",
    "dropout",
    "dtensor_from_fn",
    "dtensor_from_local",
    "dtensor_from_local_list",
    "enable_grad",
    "exp",
    "expand_dims",
    "get_mesh",
    "load_pretrained",
    "local_map",
    "local_tensor_list_from_dtensor",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "models",
    "moe",
    "moe_global_mesh_tensor",
    "moe_sub_mesh_tensors",
    "nn",
    "no_grad",
    "nonzero",
    "optim",
    "parallelize",
    "parallelize_model",
    "parallelize_optimizer",
    "process_count",
    "process_index",
    "relu",
    "reshard",
    "run",
    "seed",
    "set_mesh",
    "shard_dataloader",
    "shard_layer",
    "shard_optimizer",
    "shard_tensor",
    "sigmoid",
    "silu",
    "softmax",
    "spawn",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "tanh",
    "to_tensor",
    "topk",
    "trace",
    "unshard_dtensor",
    "verify",
    "where",
]
