"""The ready plan for Llama and Mixtral."""

from __future__ import annotations

from typing import Any

from simmesh.layout import LayoutError, ProcessMesh, as_mesh
from simmesh.models.llama import Llama
from simmesh.parallel.expert_parallel import ExpertParallel
from simmesh.parallel.sequence_parallel import (
    SequenceParallelBegin,
    SequenceParallelDisable,
    SequenceParallelEnd,
)
from simmesh.parallel.tensor_parallel import ColWiseParallel, RowWiseParallel


def llama_config(
    model: Llama, mesh: ProcessMesh | str, sequence_parallel: bool = False, sharding_level: int = 0
) -> dict[str, Any]:
    """The `config` for `sm.parallelize`, on a mesh with any of the dims dp, mp, pp and ep."""
    mesh = as_mesh(mesh)
    dims = mesh.dim_names
    if unknown := [name for name in dims if name not in ("dp", "mp", "pp", "ep")]:
        raise LayoutError(
            f"Llama's plan has no use for the dim {unknown[0]!r} of {mesh}: name the dims "
            "dp (data), mp (tensor), pp (pipeline) and ep (experts)"
        )
    for wanted, dim, what in (
        (sequence_parallel, "mp", "sequence parallelism"),
        (sharding_level, "dp", "a sharded optimizer"),
    ):
        if wanted and dim not in dims:
            raise LayoutError(f"{what} needs a dim named {dim}, which the mesh {mesh} lacks")
    plan: dict[str, Any] = {}
    if "ep" in dims and model.config.num_local_experts:
        plan[r"model\.layers\.\d+\.mlp"] = ExpertParallel()
    if "mp" in dims:
        plan["model.embed_tokens"] = RowWiseParallel()
        plan[".*(q|k|v|gate|up)_proj"] = ColWiseParallel()
        plan[".*(o|down)_proj"] = RowWiseParallel()
        plan["lm_head"] = ColWiseParallel()
    if sequence_parallel:
        plan["model.embed_tokens"] = [
            RowWiseParallel(),
            SequenceParallelBegin(need_transpose=False),
        ]
        plan[".*(self_attn|mlp)"] = SequenceParallelDisable(need_transpose=False)
        plan["lm_head"] = [SequenceParallelEnd(need_transpose=False), ColWiseParallel()]
    return {
        "pp_config": {"split_spec": "model.layers"} if "pp" in dims else None,
        "mp_config": {"parallelize_plan": plan},
        "dp_config": {"sharding_level": sharding_level},
    }
