"""The routing ops of a Mixture of Experts, as deterministic CUDA kernels for CuPy arrays.

Each function has the signature, the result and the errors of its NumPy twin in `simmesh.moe`.
This package imports without CuPy.
"""

from kernels_cupy.choosing import random_routing, topk, topk_grad
from kernels_cupy.gating import topk_gate, topk_gate_grad
from kernels_cupy.graph import Graph
from kernels_cupy.grouping import (
    assign_pos,
    group_by_expert,
    limit_by_capacity,
    number_count,
    prune_gate_by_capacity,
)
from kernels_cupy.launch import unchecked
from kernels_cupy.moving import combine, combine_grad, permute, permute_grad
from kernels_cupy.padding import group_padded, prune_gate_by_score

__all__ = [
    "Graph",
    "assign_pos",
    "combine",
    "combine_grad",
    "group_by_expert",
    "group_padded",
    "limit_by_capacity",
    "number_count",
    "permute",
    "permute_grad",
    "prune_gate_by_capacity",
    "prune_gate_by_score",
    "random_routing",
    "topk",
    "topk_gate",
    "topk_gate_grad",
    "topk_grad",
    "unchecked",
]
