"""The ready plan for every family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from simmesh.layout import LayoutError, ProcessMesh, Shard, as_mesh
from simmesh.models.llama import Llama
from simmesh.parallel.expert_parallel import ExpertParallel
from simmesh.parallel.plan import placed
from simmesh.parallel.sequence_parallel import (
    SequenceParallelBegin,
    SequenceParallelDisable,
    SequenceParallelEnd,
)
from simmesh.parallel.tensor_parallel import ColWiseParallel, PrepareLayerInput, RowWiseParallel
from simmesh.tensor.tensor import Tensor

_DIMS = ("dp", "mp", "tp", "pp", "ep", "cp")


def llama_config(
    model: Llama, mesh: ProcessMesh | str, sequence_parallel: bool = False, sharding_level: int = 0
) -> dict[str, Any]:
    """The `config` with which `sm.parallelize` spreads `model` over `mesh`.

    The mesh may have the dims dp (data), mp or tp (tensor), pp (pipeline), ep (experts) and
    cp (context). Batches are the caller's to shard, over dp and ep.

    sequence_parallel: between the tensor-parallel layers, split the sequence over their dim.
    sharding_level: the stage of ZeRO over dp, or 0.
    """
    mesh = as_mesh(mesh)
    dims = mesh.dim_names
    tensor_dim = "tp" if "tp" in dims and "mp" not in dims else "mp"
    _check_dims(mesh, {tensor_dim: sequence_parallel, "dp": bool(sharding_level)})
    plan: dict[str, list[Any]] = {}

    def add(key: str, style: Any) -> None:
        plan.setdefault(key, []).append(style)

    if "ep" in dims and (sparse := model.config.moe_layers):
        _check_experts(model.config.num_local_experts, mesh.get_dim_size("ep"))
        add(rf"model\.layers\.({'|'.join(map(str, sparse))})\.mlp", ExpertParallel())
    if "cp" in dims:
        add("model.embed_tokens", PrepareLayerInput(_split_context))
    if tensor_dim in dims:
        columns, rows = ColWiseParallel(mesh_dim=tensor_dim), RowWiseParallel(mesh_dim=tensor_dim)
        add("model.embed_tokens", rows)
        # Latent attention's narrow first projections, q_a and kv_a, stay whole.
        add(r".*\.(q|k|v|q_b|kv_b|gate|up)_proj", columns)
        add(r".*\.(o|down)_proj", rows)
        if sequence_parallel:
            same_axes: dict[str, Any] = {"need_transpose": False, "mesh_dim": tensor_dim}
            add("model.embed_tokens", SequenceParallelBegin(**same_axes))
            add(".*(self_attn|mlp)", SequenceParallelDisable(**same_axes))
            add("lm_head", SequenceParallelEnd(**same_axes))
        add("lm_head", columns)
    by_key = {key: styles if len(styles) > 1 else styles[0] for key, styles in plan.items()}
    return {
        "pp_config": {"split_spec": "model.layers"} if "pp" in dims else None,
        "mp_config": {"parallelize_plan": by_key},
        "dp_config": {"sharding_level": sharding_level},
    }


def _check_dims(mesh: ProcessMesh, needed: dict[str, bool]) -> None:
    dims = mesh.dim_names
    if unknown := [name for name in dims if name not in _DIMS]:
        raise LayoutError(
            f"Llama's plan has no use for the dim {unknown[0]!r} of {mesh}: name the dims "
            "dp (data), mp or tp (tensor), pp (pipeline), ep (experts) and cp (context)"
        )
    if "mp" in dims and "tp" in dims:
        raise LayoutError(f"mp and tp are two names for one dim, but {mesh} has both: drop one")
    for dim, wanted in needed.items():
        if wanted and dim not in dims:
            what = "a sharded optimizer" if dim == "dp" else "sequence parallelism"
            raise LayoutError(f"{what} needs a dim named {dim}, which the mesh {mesh} lacks")


def _check_experts(n_expert: int, owners: int) -> None:
    if n_expert % owners:
        sizes = [n for n in range(1, n_expert + 1) if n_expert % n == 0]
        raise LayoutError(
            f"the model has {n_expert} experts, which do not divide over ep={owners}: "
            f"sizes that would are {sizes}"
        )


def _split_context(process_mesh: ProcessMesh) -> Callable[..., Tensor]:
    """Each rank along cp takes its stretch of every sequence, and keeps it through all layers."""
    return lambda layer, args: placed(args[0], process_mesh, "cp", Shard(1))
