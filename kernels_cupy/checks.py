"""What the routing ops accept. The NumPy ops and the GPU launchers raise these same errors.

A function named after an op looks only at shapes, dtypes and plain integers, so it takes host
and device arrays alike. The `valid_*` functions read values, and take NumPy arrays.
"""

from __future__ import annotations

import functools
import math
import operator
from numbers import Real
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

DROPPED = -1
_DTYPES = {
    "integer": ("int32", "int64"),
    "float": ("float16", "bfloat16", "float32", "float64"),
}


class Shaped(Protocol):
    """A NumPy or CuPy array."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def size(self) -> int: ...


def number_count(numbers: Shaped, upper_range: int) -> None:
    _array("numbers", numbers, "integer")
    _at_least("upper_range", upper_range, 0)
    _can_count("numbers", numbers, numbers.size)


def assign_pos(x: Shaped, cum_count: Shaped) -> None:
    _array("x", x, "integer")
    _array("cum_count", cum_count, "integer", ("n_expert",))
    _can_count("cum_count", cum_count, x.size)


def group_by_expert(x: Shaped, n_expert: int) -> None:
    _array("x", x, "integer")
    _at_least("n_expert", n_expert, 0)
    _can_count("x", x, x.size)


def group_padded(x: Shaped, n_expert: int, block_size: int) -> int:
    """Also returns the most blocks that the slots can fill."""
    _array("x", x, "integer")
    n_busy = min(_at_least("n_expert", n_expert, 0), x.size)
    block_size = _at_least("block_size", block_size, 1)
    n_block = (x.size + n_busy * (block_size - 1)) // block_size
    _can_count("x", x, n_block * block_size)
    return n_block


def limit_by_capacity(expert_count: Shaped, capacity: Shaped, n_worker: int) -> None:
    _array("capacity", capacity, "integer", ("n_expert",))
    _per_worker(expert_count, capacity.size, _at_least("n_worker", n_worker, 1))


def prune_gate_by_capacity(
    gate_idx: Shaped, expert_count: Shaped, n_expert: int, n_worker: int
) -> None:
    _array("gate_idx", gate_idx, "integer")
    n_expert, n_worker = _at_least("n_expert", n_expert, 0), _at_least("n_worker", n_worker, 1)
    _per_worker(expert_count, n_expert, n_worker)


def prune_gate_by_score(gate_idx: Shaped, scores: Shaped, capacity: Shaped) -> None:
    _array("gate_idx", gate_idx, "integer")
    _array("scores", scores, "float", gate_idx.shape, "that of gate_idx")
    _array("capacity", capacity, "integer", ("n_expert",))
    _can_count("gate_idx", gate_idx, gate_idx.size)


def random_routing(topk_idx: Shaped, topk_value: Shaped, prob: Shaped, topk: int) -> None:
    if _at_least("topk", topk, 1) != 2:
        raise ValueError(f"topk is {topk}, but random routing is defined for topk=2 only")
    _array("topk_idx", topk_idx, "integer", ("n_token", 2))
    _array("topk_value", topk_value, "float", topk_idx.shape, "that of topk_idx")
    _array("prob", prob, "float", topk_idx.shape[:1], "one draw for each row of topk_idx")


def topk(scores: Shaped, k: int) -> None:
    _enough_experts("scores", scores, k)


def topk_grad(grad: Shaped, indices: Shaped, n_expert: int) -> None:
    _array("indices", indices, "integer")
    _has_axis("indices", indices, "[..., k]")
    _array("grad", grad, "float", indices.shape, "that of indices")
    _at_least("n_expert", n_expert, 1)


def topk_gate(
    logits: Shaped,
    k: int,
    score: str,
    bias: Shaped | None,
    n_group: int,
    topk_group: int | None,
    group_best: int,
    scale: float,
) -> int:
    _enough_experts("logits", logits, k)
    _weighting(score, scale)
    if bias is not None:
        _array("bias", bias, "float", logits.shape[-1:], "one for each expert")
    return expert_groups(logits.shape[-1], k, n_group, topk_group, group_best)


def topk_gate_grad(grad: Shaped, logits: Shaped, ids: Shaped, score: str, scale: float) -> None:
    _enough_experts("logits", logits, 1)
    _array("ids", ids, "integer", (*logits.shape[:-1], "k"), "a row for each token of logits")
    _array("grad", grad, "float", ids.shape, "that of ids")
    _weighting(score, scale)


def expert_groups(
    n_expert: int, k: int, n_group: int, topk_group: int | None, group_best: int
) -> int:
    """Check a group limit, and return how many groups a token keeps."""
    n_group, group_best = _at_least("n_group", n_group, 1), _at_least("group_best", group_best, 1)
    kept = n_group if topk_group is None else _at_least("topk_group", topk_group, 1)
    size, left_over = divmod(n_expert, n_group)
    if left_over:
        raise ValueError(f"n_group is {n_group}, which does not divide the {n_expert} experts")
    if kept > n_group:
        raise ValueError(f"topk_group is {kept}, but there are only n_group={n_group} groups")
    if k > kept * size:
        raise ValueError(
            f"a token is to choose {k} experts, but topk_group={kept} groups of {size} hold only "
            f"{kept * size}; choose fewer, or keep more groups"
        )
    if kept < n_group and group_best > size:
        raise ValueError(
            f"a group scores the sum of its best {group_best} experts (group_best), but "
            f"{n_expert} experts in n_group={n_group} groups leave only {size} in each"
        )
    return kept


def permute(x: Shaped, pos: Shaped, topk: int) -> None:
    _has_axis("x", x, "[n_token, ...]")
    _array("pos", pos, "integer", ("n_row",))
    _at_least("topk", topk, 1)


def permute_grad(grad: Shaped, pos: Shaped, n_token: int, topk: int) -> None:
    _rows("grad", grad, pos)
    _at_least("n_token", n_token, 0)
    _at_least("topk", topk, 1)


def combine(rows: Shaped, pos: Shaped, weights: Shaped) -> None:
    _rows("rows", rows, pos)
    _array("weights", weights, "float", ("n_token", "topk"))


def combine_grad(grad: Shaped, rows: Shaped, pos: Shaped, weights: Shaped) -> None:
    combine(rows, pos, weights)
    _array("grad", grad, "float", (weights.shape[0], rows.shape[1]), "that of combine's result")
    if grad.dtype != rows.dtype:
        raise ValueError(f"grad is {grad.dtype} but rows is {rows.dtype}; cast grad to match")


def valid_ids(name: str, ids: NDArray[Any], limit: int | None, noun: str = "experts") -> None:
    """Every entry is -1 or lies in [0, limit)."""
    if ids.size == 0 or (ids.min() >= DROPPED and (limit is None or ids.max() < limit)):
        return
    if limit is None:
        raise ValueError(f"{first(name, ids, ids < DROPPED)}; use 0 or more, or -1 for dropped")
    raise ValueError(
        f"{first(name, ids, (ids < DROPPED) | (ids >= limit))}, but there are {limit} {noun}; "
        f"use a value in [0, {limit}), or -1 for dropped"
    )


def valid_counts(name: str, counts: NDArray[Any]) -> None:
    if counts.size and counts.min() < 0:
        raise ValueError(f"{first(name, counts, counts < 0)}, but must be 0 or more")


def valid_scores(name: str, scores: NDArray[Any]) -> None:
    if (nan := np.isnan(scores)).any():
        raise ValueError(
            f"{first(name, scores, nan)}: NaN has no order, so it cannot be routed. "
            "Find what produced it; to mask an expert, use -inf"
        )


def valid_bids(gate_idx: NDArray[Any], scores: NDArray[Any], capacity: NDArray[Any]) -> None:
    """The values that `prune_gate_by_score` takes. A dropped slot's score may be anything."""
    valid_ids("gate_idx", gate_idx, capacity.size)
    valid_scores("scores", np.where(gate_idx == DROPPED, 0, scores))
    valid_counts("capacity", capacity)


def valid_logits(logits: NDArray[Any], score: str) -> None:
    valid_scores("logits", logits)
    if score == "softmax" and (infinite := np.isinf(largest := logits.max(axis=-1))).any():
        raise ValueError(
            f"the largest of {first('logits', largest, infinite)}, so that token has no softmax; "
            "its logits must be below inf, and not all -inf"
        )


def valid_bias(bias: NDArray[Any], dtype: type[np.floating[Any]]) -> None:
    """Every entry is finite in `dtype`, that of the arithmetic."""
    with np.errstate(over="ignore"):
        wrong = ~np.isfinite(bias.astype(dtype))
    if wrong.any():
        raise ValueError(f"{first('bias', bias, wrong)}, but must be finite in {dtype.__name__}")


def valid_cum_count(cum_count: NDArray[Any], counts: NDArray[Any]) -> None:
    """`cum_count` is the running total of `counts`, the histogram of x."""
    expected = counts.cumsum()
    if (wrong := cum_count != expected).any():
        expert = int(wrong.argmax())
        raise ValueError(
            f"{first('cum_count', cum_count, wrong)}, but the slots of x up to expert {expert} "
            f"number {expected[expert]}; pass number_count(x, {counts.size}).cumsum()"
        )


def valid_pos(pos: NDArray[Any], n_slot: int) -> None:
    """Every entry is -1 or a slot, and no slot comes twice."""
    valid_ids("pos", pos, n_slot, "slots (tokens times topk)")
    uses = np.bincount(pos[pos != DROPPED])
    if uses.size and uses.max() > 1:
        slot = int(uses.argmax())
        one, other = np.flatnonzero(pos == slot)[:2]
        raise ValueError(
            f"pos[{one}] and pos[{other}] are both {slot}, but a slot goes to one expert only; "
            "pass the result of assign_pos"
        )


def first(name: str, array: NDArray[Any], where: NDArray[Any]) -> str:
    """The first entry at which `where` holds, as in "x[3, 1] is 9"."""
    index = np.unravel_index(where.argmax(), where.shape)
    subscript = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{name}{subscript} is {array[index]}"


@functools.cache
def _is_a(kind: str, dtype: np.dtype[Any]) -> bool:
    return dtype.name in _DTYPES[kind] and dtype.isnative


def _array(
    name: str, array: Shaped, kind: str, shape: tuple[int | str, ...] | None = None, why: str = ""
) -> None:
    """Check the dtype, and the shape if given. A name in `shape` stands for any length."""
    if not _is_a(kind, array.dtype):
        raise ValueError(f"{name} has dtype {array.dtype}; cast it to {' or '.join(_DTYPES[kind])}")
    if shape is None:
        return
    if len(array.shape) == len(shape):
        for want, got in zip(shape, array.shape, strict=True):
            if want != got and not isinstance(want, str):
                break
        else:
            return
    needed = f"[{', '.join(map(str, shape))}]" + (f", {why}" if why else "")
    raise ValueError(f"{name} has shape {list(array.shape)}, but needs {needed}")


def _has_axis(name: str, array: Shaped, needed: str) -> None:
    if not array.shape:
        raise ValueError(f"{name} is a scalar, but needs shape {needed}")


def _enough_experts(name: str, scores: Shaped, k: int) -> None:
    _array(name, scores, "float")
    _has_axis(name, scores, "[..., n_expert]")
    if _at_least("k", k, 1) > scores.shape[-1]:
        raise ValueError(
            f"k is {k}, but {name} has only {scores.shape[-1]} experts on its last axis; "
            "lower k or add experts"
        )


def _weighting(score: str, scale: float) -> None:
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"score is {score!r}, but must be 'softmax' or 'sigmoid'")
    if not (isinstance(scale, Real) and math.isfinite(scale)):
        raise ValueError(f"scale is {scale!r}, but must be a finite number")


def _rows(name: str, rows: Shaped, pos: Shaped) -> None:
    _array("pos", pos, "integer", ("n_row",))
    _array(name, rows, "float", (pos.size, "width"), "one row for each entry of pos")


def _per_worker(expert_count: Shaped, n_expert: int, n_worker: int) -> None:
    shape = (n_worker, n_expert) if len(expert_count.shape) == 2 else (n_worker * n_expert,)
    _array("expert_count", expert_count, "integer")
    if expert_count.shape != shape:
        raise ValueError(
            f"expert_count has shape {list(expert_count.shape)}, but needs {list(shape)}: "
            f"one count for each of {n_expert} experts on each of n_worker={n_worker} workers"
        )


def _can_count(name: str, array: Shaped, n_slot: int) -> None:
    if n_slot >= 2**31 and array.dtype.itemsize == 4:
        raise ValueError(f"{name} is int32, which cannot count {n_slot} slots; cast it to int64")


def _at_least(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} is {value!r}, but must be an integer") from None
    if number < least:
        raise ValueError(f"{name} is {number}, but must be {least} or more")
    return number
