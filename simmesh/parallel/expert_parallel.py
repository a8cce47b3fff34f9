"""Expert parallelism: each position along a mesh dim holds some of a layer's experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from simmesh.layout import LayoutError, ProcessMesh
from simmesh.moe import MoELayer
from simmesh.nn import Layer
from simmesh.parallel.plan import Plan, layout_on, moved_to, put
from simmesh.tensor.tensor import Tensor


@dataclass(frozen=True)
class ExpertParallel(Plan):
    """Spread the experts of an MoELayer, or of every one inside a layer, over `mesh_dim`."""

    mesh_dim: str = "ep"

    def place(self, layer: Layer, mesh: ProcessMesh, dim: int, names: Sequence[str]) -> None:
        found = [part for part in layer.sublayers(include_self=True) if isinstance(part, MoELayer)]
        if not found:
            raise ValueError(f"ExpertParallel needs an MoELayer; a {type(layer).__name__} has none")
        for moe in found:
            if moe.expert_mesh is None:
                # A pipeline has put the layer on its stage's mesh.
                homes = (p.process_mesh for p in moe.gate.all_parameters() if p.process_mesh)
                home = next(homes, mesh)
                self._place_experts(moe, home, home.dim(self.mesh_dim))
            elif moe.expert_mesh[1] != dim:
                spread_over = moe.expert_mesh[0].dim_names[moe.expert_mesh[1]]
                raise LayoutError(f"two plans disagree: the experts are already over {spread_over}")

    def _place_experts(self, moe: MoELayer, mesh: ProcessMesh, dim: int) -> None:
        n_local, left_over = divmod(len(moe.experts), mesh.shape[dim])
        if left_over:
            sizes = [n for n in range(1, len(moe.experts) + 1) if len(moe.experts) % n == 0]
            raise LayoutError(
                f"experts has {len(moe.experts)} layers, which do not divide over "
                f"{mesh.dim_names[dim]}={mesh.shape[dim]}: sizes that would are {sizes}"
            )
        homes: dict[Tensor, ProcessMesh] = {}
        for index, expert in enumerate(moe.experts):
            sub_mesh = mesh.sub_meshes(dim)[index // n_local]
            for tensor in expert.named_tensors().values():
                if not tensor.is_parameter and tensor.process_mesh is None:
                    continue  # a constant works on any mesh
                if homes.setdefault(tensor, sub_mesh) != sub_mesh:
                    raise LayoutError(
                        f"expert {index} shares {tensor} with an expert on other ranks: give each "
                        "its own parameters, or use shared_expert"
                    )
                put(tensor, moved_to(layout_on(tensor, mesh), sub_mesh, dim))
        for parameter in moe.all_parameters():
            put(parameter, layout_on(parameter, mesh))
        moe.expert_mesh = mesh, dim
