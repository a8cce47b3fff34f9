"""Check what a call of `sm.dist` is given, and give back the same kind of thing."""

from __future__ import annotations

import operator
from typing import Any

from simmesh.comm.device import Array, is_on_gpu
from simmesh.dist.steps import Form
from simmesh.tensor import context
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.tensor import Tensor, as_array


def needs_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and context.current().grad_enabled


def unwrap(call: str, x: Any, has_gradient: bool = False) -> tuple[Array, Form]:
    """An array of `x`'s values that nobody will write to, and the form in which they came."""
    if not isinstance(x, Tensor):
        try:
            array = as_array(x)
        except (ValueError, TypeError):
            raise ValueError(
                f"{call} takes one array or tensor of numbers, not {x!r:.60}"
            ) from None
        is_scalar = not array.ndim and array is not x and not is_on_gpu(x)
        return array.copy(), "scalar" if is_scalar else "array"
    if x.process_mesh is not None:
        raise ValueError(
            f"{call} takes a rank's own block, but got {x}, which is on a mesh. Pass that through "
            "sm.local_map, or take its locals() before sm.spawn"
        )
    if needs_grad(x) and not has_gradient:
        raise ValueError(
            f"{call} has no gradient, but got {x}. Call it in the forward of an sm.PyLayer whose "
            "backward says what the gradient is, or give it x.detach()"
        )
    return x.in_use().blocks.arrays[0], "tensor"


def wrap(array: Array, form: Form | None) -> Any:
    """Ranks may share the array of a tensor, which is never written to, but not a bare one."""
    if form == "tensor":
        return Tensor(DistArray.without_mesh(array))
    return array[()] if form == "scalar" and not array.ndim else array.copy()


def whole_number(call: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{call}'s {name} must be an integer, not {value!r:.60}") from None


def axis_of(call: str, array: Array, axis: Any) -> int:
    axis = whole_number(call, "axis", axis)
    if not -array.ndim <= axis < array.ndim:
        fix = f"use 0 to {array.ndim - 1}" if array.ndim else "reshape it first"
        raise ValueError(f"{call}'s axis {axis} is out of range for shape {array.shape}: {fix}")
    return int(axis % array.ndim)


def peer_in(call: str, name: str, peer: Any, group: range, dim: str | None) -> int:
    index = whole_number(call, name, peer)
    if not 0 <= index < len(group):
        raise ValueError(
            f"{call}'s {name} is {index}, which is out of range: it is a position along "
            f"{dim or 'the whole mesh'}, from 0 to {len(group) - 1}, and not a rank's number. "
            f"In a ring, take it modulo {len(group)}"
        )
    return index
