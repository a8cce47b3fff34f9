"""The routing ops of a Mixture of Experts, on plain NumPy arrays.

Each token picks `topk` experts. Choice `j` of token `t` is *slot* `t * topk + j`, and an id of -1
marks a dropped slot. Wherever slots compete, it is first come, first served. No op changes its
input. `kernels_cupy` has the same functions for CuPy arrays.
"""

from simmesh.moe.routing.choosing import random_routing, topk, topk_grad
from simmesh.moe.routing.gating import topk_gate, topk_gate_grad
from simmesh.moe.routing.grouping import (
    assign_pos,
    group_by_expert,
    group_padded,
    limit_by_capacity,
    number_count,
    prune_gate_by_capacity,
    prune_gate_by_score,
)
from simmesh.moe.routing.moving import combine, combine_grad, permute, permute_grad

__all__ = [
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
]
