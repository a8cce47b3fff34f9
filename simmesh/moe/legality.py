"""Could Paddle's GPU kernel have returned this?

Three of its routing kernels hand out places with atomics, so their result depends on the order in
which threads run, and a test for equality is wrong. The rules here accept exactly the outputs that
some order gives.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernels_cupy.checks import DROPPED, first
from simmesh.moe import routing
from simmesh.moe.routing.arrays import Array, ints

__all__ = ["is_legal", "why_illegal"]


def is_legal(op: str, output: ArrayLike, **args: Any) -> bool:
    """Whether some thread order makes the routing op named `op` return `output` for `args`.

    >>> sm.moe.is_legal("assign_pos", [1, 2, 0], x=[1, 0, 1], cum_count=[1, 3])
    True
    """
    return why_illegal(op, output, **args) is None


def why_illegal(op: str, output: ArrayLike, **args: Any) -> str | None:
    """The first rule that `output` breaks, or None if it is legal.

    op: the name of one of the five routing ops that Paddle has.
    args: that op's arguments, by name. Those that it refuses raise its error.
    """
    if op not in _RULES:
        raise ValueError(f"op is {op!r}; choose one of {', '.join(_RULES)}")
    function = getattr(routing, op)
    signature = inspect.signature(function)
    try:
        signature.bind(**args)
    except TypeError as error:
        raise ValueError(f"{op} takes {', '.join(signature.parameters)}: {error}") from None
    ours, theirs = function(**args), ints("output", output)
    if theirs.shape != ours.shape and (theirs.size or ours.size):
        return f"output has shape {list(theirs.shape)}, but must have {list(ours.shape)}"
    if ours.size == 0:
        return None
    if theirs.dtype.kind not in "iu":
        return f"output has dtype {theirs.dtype}, but must hold integers"
    if (huge := theirs > np.iinfo(np.int64).max).any():
        return f"{first('output', theirs, huge)}, which is beyond int64"
    return _RULES[op](theirs.astype(np.int64), ours, args)


def _one_answer(output: Array, ours: Array, args: dict[str, Any]) -> str | None:
    if (wrong := output != ours).any():
        return f"{first('output', output, wrong)}, but every thread order gives {ours[wrong][0]}"
    return None


def _any_order_within_an_expert(output: Array, ours: Array, args: dict[str, Any]) -> str | None:
    ids = np.ravel(args["x"])
    if (wrong := (output < 0) | (output >= ids.size)).any():
        return f"{first('output', output, wrong)}, but x has only slots 0 to {ids.size - 1}"
    if (wrong := ids[output] != ids[ours]).any():
        chosen = ids[output][wrong][0]
        fate = "is dropped" if chosen == DROPPED else f"chose expert {chosen}"
        return (
            f"{first('output', output, wrong)}, a slot that {fate}, "
            f"but that place belongs to expert {ids[ours][wrong][0]}"
        )
    uses = np.bincount(output, minlength=ids.size)
    if uses.max() > 1:
        missing = ours[uses[ours] == 0][0]
        return f"slot {uses.argmax()} appears {uses.max()} times, and slot {missing} is missing"
    return None


def _any_order_of_workers(output: Array, ours: Array, args: dict[str, Any]) -> str | None:
    asked = np.asarray(args["expert_count"])
    if (wrong := (output < 0) | (output > asked)).any():
        return f"{first('output', output, wrong)}, but that worker asked for {asked[wrong][0]}"
    asked, granted, ours = (a.reshape(args["n_worker"], -1) for a in (asked, output, ours))
    total, due = granted.sum(axis=0), ours.sum(axis=0)
    if (wrong := total != due).any():
        expert = wrong.argmax()
        return (
            f"expert {expert} grants {total[expert]} slots, but a capacity of "
            f"{args['capacity'][expert]} and a demand of {asked[:, expert].sum()} "
            f"give {due[expert]}"
        )
    in_part = (granted > 0) & (granted < asked)
    if (wrong := in_part.sum(axis=0) > 1).any():
        expert = wrong.argmax()
        return (
            f"expert {expert} serves workers {np.flatnonzero(in_part[:, expert]).tolist()} in "
            "part, but only the one worker that uses up the capacity can be"
        )
    return None


def _any_slots_up_to_the_quota(output: Array, ours: Array, args: dict[str, Any]) -> str | None:
    ids, quota = np.asarray(args["gate_idx"]), np.ravel(args["expert_count"])
    if (wrong := (output != ids) & (output != DROPPED)).any():
        return (
            f"{first('output', output, wrong)}, but {first('gate_idx', ids, wrong)}: "
            "a slot can only keep its id or be dropped"
        )
    kept, due = (routing.number_count(a, quota.size) for a in (output, ours))
    if (wrong := kept != due).any():
        expert = wrong.argmax()
        return (
            f"expert {expert} keeps {kept[expert]} slots, but a quota of {quota[expert]} "
            f"and a demand of {(ids == expert).sum()} give {due[expert]}"
        )
    return None


_RULES: dict[str, Callable[[Array, Array, dict[str, Any]], str | None]] = {
    "number_count": _one_answer,
    "assign_pos": _any_order_within_an_expert,
    "limit_by_capacity": _any_order_of_workers,
    "prune_gate_by_capacity": _any_slots_up_to_the_quota,
    "random_routing": _one_answer,
}
