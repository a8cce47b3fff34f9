"""The routing jobs in PyTorch's own ops, for routing_gpu.py. They run on any device."""

from __future__ import annotations

import math
from typing import Any

try:
    import torch
except ImportError:
    torch = None


def gate(
    logits: Any,
    bias: Any = None,
    *,
    k: int,
    score: str,
    n_group: int = 1,
    topk_group: int = 1,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Any, Any]:
    """`topk_gate`, with no step that the options do not call for. The experts are unsorted."""
    scores = logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)
    biased = scores if bias is None else scores + bias
    if topk_group < n_group:
        groups = biased.unflatten(-1, (n_group, -1))
        group_scores = groups.topk(2, sorted=False).values.sum(-1)
        best = group_scores.topk(topk_group, sorted=False).indices
        shut = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, best, False)
        biased = groups.masked_fill(shut[..., None], -math.inf).flatten(-2)
    weights, ids = biased.topk(k, sorted=False)
    if bias is not None:
        weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights if scale == 1 else weights * scale, ids


def topk(scores: Any, *, k: int) -> Any:
    return scores.topk(k)


def group(ids: Any, *, n_expert: int, key: str = "int64") -> tuple[Any, Any]:
    return ids.bincount(minlength=n_expert), ids.to(getattr(torch, key)).argsort(stable=True)


def group_without_waiting(ids: Any, *, n_expert: int) -> tuple[Any, Any]:
    """`bincount` reads its result's length from the data, so no graph can hold it."""
    counts = ids.new_zeros(n_expert).scatter_add(0, ids, torch.ones_like(ids))
    return counts, ids.argsort(stable=True)


def permute(x: Any, pos: Any, *, topk: int) -> Any:
    return x.index_select(0, pos // topk)


def combine(rows: Any, inverse: Any, weights: Any) -> Any:
    """A gather and weighted sum in one op. `inverse[token, choice]` is that slot's row."""
    return torch.nn.functional.embedding_bag(inverse, rows, per_sample_weights=weights, mode="sum")


def combine_in_steps(rows: Any, inverse: Any, weights: Any) -> Any:
    """The same in the plain ops that torch.compile can fuse."""
    return (rows[inverse] * weights[..., None]).sum(1)
