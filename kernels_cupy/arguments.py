"""What the routing ops' arguments mean, written once for the NumPy ops and their GPU twins."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TypeVar

Op = TypeVar("Op", bound=Callable[..., object])

_IDS = "each slot's expert, or -1 for a dropped slot; of any shape."
_POS = "[n_row], each row's slot, as from `group_by_expert`. A -1 is a row of padding."
_TOPK = "how many slots a token has."

_ARGUMENTS = {
    "topk": """
        scores: [..., n_expert].
        k: how many to take for each token.
    """,
    "topk_grad": """
        grad: [..., k], the gradient of the values.
        indices: [..., k], as `topk` returned them. A -1 adds nothing.
        n_expert: the length of the scores' last axis.
    """,
    "topk_gate": """
        logits: [..., n_expert]. The weights have its dtype, and the experts are int64.
        k: how many experts a token takes. Ties go to the lower expert, or group.
        score: how logits become scores: a "softmax" over all experts, or a "sigmoid" of each.
        bias: [n_expert], added to the scores for choosing only, and not to the weights.
        n_group: the experts fall into this many equal groups of neighbours.
        topk_group: a token chooses only within this many groups, its best. None means all.
        group_best: a group's score is the sum of this many of its biased scores, the best.
        renormalize: whether to divide a token's weights by their sum, unless that is 0.
        scale: the weights are then multiplied by this.
    """,
    "topk_gate_grad": """
        grad: [..., k], the gradient of the weights.
        logits, score, renormalize, scale: as given to `topk_gate`.
        ids: [..., k], as it returned them. A -1 counts as a slot with no score, even in the sum.
    """,
    "random_routing": """
        topk_idx: [n_token, 2], each token's experts.
        topk_value: [n_token, 2], their scores.
        prob: [n_token], a uniform draw for each token.
        topk: must be 2.
    """,
    "number_count": """
        numbers: each slot's expert; of any shape.
        upper_range: how many experts there are.
    """,
    "assign_pos": f"""
        x: {_IDS}
        cum_count: `number_count(x, n_expert).cumsum()`. It gives the result its dtype.
    """,
    "group_by_expert": f"""
        x: {_IDS}
        n_expert: how many experts there are.
    """,
    "group_padded": f"""
        x: {_IDS} The results have its dtype.
        n_expert: how many experts there are.
        block_size: each expert's rows in `pos` are padded with -1 to a multiple of this.

        `counts[e]` is expert `e`'s slots, and `ends[e]` the row at which its padding ends.
        `block_experts[b]` is the expert of block `b`. The lengths do not depend on the data: there
        are as many blocks as the worst case needs, and the unused ones, at the end, hold -1.
    """,
    "limit_by_capacity": """
        expert_count: worker `w` asks expert `e` for `expert_count[w * n_expert + e]` slots.
        capacity: [n_expert], the slots that each expert has for all workers together.
        n_worker: how many workers ask.
    """,
    "prune_gate_by_capacity": f"""
        gate_idx: {_IDS}
        expert_count: [n_worker * n_expert], the slots that each expert keeps.
        n_expert: how many experts each worker has.
        n_worker: how many workers there are.
    """,
    "prune_gate_by_score": f"""
        gate_idx: {_IDS}
        scores: each slot's score, in that shape. At a tie, the earlier slot stays.
        capacity: [n_expert], the slots that each expert keeps.
    """,
    "permute": f"""
        x: [n_token, ...], of any dtype.
        pos: {_POS}
        topk: {_TOPK}
    """,
    "permute_grad": f"""
        grad: [n_row, width], the gradient of the rows.
        pos: {_POS}
        n_token: the length of `x`.
        topk: {_TOPK}
    """,
    "combine": f"""
        rows: [n_row, width], the experts' results.
        pos: {_POS}
        weights: [n_token, topk], each slot's weight.
    """,
    "combine_grad": """
        grad: [n_token, width], the gradient of the result, in the dtype of `rows`.
        rows, pos, weights: as given to `combine`.
    """,
}


def explained(op: Op) -> Op:
    """Add the op's arguments to its docstring, ahead of any example."""
    prose, prompt, example = inspect.cleandoc(op.__doc__ or "").partition(">>>")
    arguments = inspect.cleandoc(_ARGUMENTS[op.__name__])
    op.__doc__ = f"{prose.rstrip()}\n\n{arguments}\n\n{prompt}{example}".rstrip()
    return op
