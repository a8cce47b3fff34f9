"""Mixture of Experts: routing ops on plain arrays, gates, and MoELayer."""

from simmesh.moe.balance import pooled_balance_loss
from simmesh.moe.base_gate import BaseGate
from simmesh.moe.clipping import ClipGradForMOEByGlobalNorm
from simmesh.moe.gates import GShardGate, NaiveGate, SwitchGate
from simmesh.moe.layer import MoELayer
from simmesh.moe.legality import is_legal, why_illegal
from simmesh.moe.record import Routing
from simmesh.moe.router import TopKGate, update_selection_biases
from simmesh.moe.routing import (
    assign_pos,
    combine,
    combine_grad,
    group_by_expert,
    group_padded,
    limit_by_capacity,
    number_count,
    permute,
    permute_grad,
    prune_gate_by_capacity,
    prune_gate_by_score,
    random_routing,
    topk,
    topk_gate,
    topk_gate_grad,
    topk_grad,
)
from simmesh.moe.scatter import global_gather, global_scatter

__all__ = [
    "BaseGate",
    "ClipGradForMOEByGlobalNorm",
    "GShardGate",
    "MoELayer",
    "NaiveGate",
    "Routing",
    "SwitchGate",
    "TopKGate",
    "assign_pos",
    "combine",
    "combine_grad",
    "global_gather",
    "global_scatter",
    "group_by_expert",
    "group_padded",
    "is_legal",
    "limit_by_capacity",
    "number_count",
    "permute",
    "permute_grad",
    "pooled_balance_loss",
    "prune_gate_by_capacity",
    "prune_gate_by_score",
    "random_routing",
    "topk",
    "topk_gate",
    "topk_gate_grad",
    "topk_grad",
    "update_selection_biases",
    "why_illegal",
]
