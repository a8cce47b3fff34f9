"""Joins. An axis along which tensors are joined is gathered first, if it is split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.tensor.nested import named_leaves
from simmesh.tensor.numpy_api.protocol import implements
from simmesh.tensor.numpy_api.views import at_least, three_axes
from simmesh.tensor.ops import shaping
from simmesh.tensor.ops.shaping import expand_dims
from simmesh.tensor.tensor import Tensor, as_dtype, as_tensor


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Any],
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Any = "same_kind",
) -> Tensor:
    parts = list(map(as_tensor, arrays))
    if dtype is not None:
        if refused := [x for x in parts if not np.can_cast(x.dtype, as_dtype(dtype), casting)]:
            raise TypeError(f"cannot cast {refused[0]} to {dtype} under the rule {casting!r}")
        parts = [part.astype(dtype) for part in parts]
    return shaping.concatenate(parts, axis)


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, out: None = None, **cast: Any) -> Tensor:
    return concatenate([expand_dims(part, axis) for part in arrays], axis, **cast)


@implements(np.vstack)
def vstack(tup: Sequence[Any], **cast: Any) -> Tensor:
    return concatenate([at_least(part, 2) for part in tup], 0, **cast)


@implements(np.hstack)
def hstack(tup: Sequence[Any], **cast: Any) -> Tensor:
    parts = [at_least(part, 1) for part in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, **cast)


@implements(np.dstack)
def dstack(tup: Sequence[Any]) -> Tensor:
    return concatenate(list(map(three_axes, tup)), 2)


@implements(np.column_stack)
def column_stack(tup: Sequence[Any]) -> Tensor:
    return concatenate([at_least(x, 2).T if np.ndim(x) < 2 else x for x in tup], 1)


@implements(np.append)
def append(arr: Tensor, values: Tensor, axis: int | None = None) -> Tensor:
    return concatenate([arr, values], axis)


@implements(np.block)
def block(arrays: Any) -> Tensor:
    """The innermost lists are joined along the last axis, and so on outwards."""
    leaves = list(named_leaves(arrays, "arrays"))
    depths = {name.count(".") for name, _ in leaves}
    if len(depths) > 1:
        raise ValueError(f"np.block needs lists of one depth, but they are {sorted(depths)} deep")
    ndim = max(*depths, *(np.ndim(leaf) for _, leaf in leaves))

    def joined(part: Any, depth: int) -> Tensor:
        if not depth:
            return at_least(part, ndim)
        return concatenate([joined(inner, depth - 1) for inner in part], -depth)

    return joined(arrays, *depths)
