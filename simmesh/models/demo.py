"""Paddle's two expert-parallel demo nets. Rows go to experts by position, not by a gate."""

from __future__ import annotations

from numpy.typing import DTypeLike

from simmesh.layout import Layout, ProcessMesh, Shard
from simmesh.nn import Layer, LayerList, Linear
from simmesh.tensor import Tensor
from simmesh.tensor.ops.shaping import concatenate, split
from simmesh.tensor.placing import shard_tensor
from simmesh.tensor.submesh import moe_global_mesh_tensor, moe_sub_mesh_tensors

IN, HIDDEN, OUT = 32, 16, 10


def tensor_dims(mesh: ProcessMesh) -> list[str]:
    return [name for name in mesh.dim_names if name.lower() in ("mp", "tp")]


def expert_dim(mesh: ProcessMesh) -> str:
    """The dim named ep; or else the last that is not for tensor parallelism."""
    named = [name for name in mesh.dim_names if name.lower() == "ep"]
    others = [name for name in mesh.dim_names if name not in tensor_dims(mesh)]
    return (named or others or mesh.dim_names)[-1]


def data_dims(mesh: ProcessMesh) -> list[str]:
    return [name for name in mesh.dim_names if name not in (expert_dim(mesh), *tensor_dims(mesh))]


class DemoNet(Layer):
    """`x @ gate`, then an equal run of rows through each expert, plus a shared expert on all.

    Experts lie along the expert dim, and are split by columns over an mp or tp dim. Any other dim
    is data parallel.
    """

    def __init__(
        self, mesh: ProcessMesh, n_expert: int, shared: bool, dtype: DTypeLike = "float32"
    ) -> None:
        self.mesh, self.dim = mesh, mesh.dim(expert_dim(mesh))
        sub_meshes = mesh.sub_meshes(self.dim)
        self.n_local = n_expert // len(sub_meshes)

        def linear(
            shape: tuple[int, int], home: ProcessMesh, split_columns: bool = False
        ) -> Linear:
            layer = Linear(*shape, bias=False, dtype=dtype)
            columns = [split_columns and name in tensor_dims(mesh) for name in mesh.dim_names]
            layer.weight = shard_tensor(layer.weight, home, ["S1" if c else "R" for c in columns])
            return layer

        self.gate = linear((IN, HIDDEN), mesh)
        self.experts = LayerList(
            linear((HIDDEN, OUT), sub_meshes[e // self.n_local], True) for e in range(n_expert)
        )
        self.shared_gate = linear((IN, HIDDEN), mesh) if shared else None
        self.shared_expert = linear((HIDDEN, OUT), mesh) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.gate(x)
        by_rows = Layout.replicated(self.mesh, hidden.shape).placing(self.dim, Shard(0))
        for name in data_dims(self.mesh):
            by_rows = by_rows.placing(self.mesh.dim(name), Shard(0))
        parts = moe_sub_mesh_tensors(hidden, self.mesh, self.dim, by_rows.placements)
        results = []
        for index, part in enumerate(parts):
            experts = self.experts[index * self.n_local : (index + 1) * self.n_local]
            outputs = [f(rows) for f, rows in zip(experts, split(part, self.n_local), strict=True)]
            results.append(concatenate(outputs) if self.n_local > 1 else outputs[0])
        y = moe_global_mesh_tensor(results, self.mesh, by_rows.placements, self.dim)
        if self.shared_gate and self.shared_expert:
            y = y + self.shared_expert(self.shared_gate(x))
        return y
