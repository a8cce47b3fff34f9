"""Ops that rearrange elements without computing on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from itertools import accumulate, pairwise
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from simmesh.comm.device import Array
from simmesh.layout import Shape
from simmesh.tensor.dispatch import Op
from simmesh.tensor.methods import Axis
from simmesh.tensor.signature import Signature, along, letters
from simmesh.tensor.tensor import Tensor, as_tensor


def first_dtype(dtype: np.dtype, *_: np.dtype, **__: Any) -> np.dtype:
    return dtype


def outline(shape: Shape) -> np.ndarray:
    """An array of this shape that takes no memory, for NumPy to do shape arithmetic on."""
    return np.empty(shape, dtype=[])


def _reshape_signature(old: Shape, shape: Shape, text: str = "") -> Signature:
    """Axes that start at the same offset share a factor; the rules check that pieces line up.

    Shapes cannot tell one axis of length 1 from the next, so a caller that can gives the `text`.
    """
    if text:
        return Signature(text, shape=shape)
    before, after = ["_"] * len(old), ["_"] * len(shape)
    i = j = 0
    while i < len(old) and j < len(shape):
        ahead = math.prod(old[:i]) - math.prod(shape[:j])
        if ahead == 0 and (old[i] == shape[j] or min(old[i], shape[j]) > 1):
            before[i] = after[j] = ascii_letters[i]
            i, j = i + 1, j + 1
        elif ahead < 0 or (ahead == 0 and old[i] == 1):
            i += 1
        else:
            j += 1
    return Signature(f"{''.join(before)}->{''.join(after)}", shape=shape)


def _concatenate_signature(*shapes: Shape, axis: int) -> Signature:
    first = shapes[0]
    term = letters(len(first), {axis: "_"})
    total = sum(shape[axis] for shape in shapes if len(shape) == len(first))
    shape = (*first[:axis], total, *first[axis + 1 :])
    return Signature(f"{','.join([term] * len(shapes))}->{term}", shape=shape)


def _concatenate_gradient(n: int, g: Array, out: Array, *xs: Array, axis: int) -> Array:
    start = sum(x.shape[axis] for x in xs[:n])
    return g[(slice(None),) * axis + (slice(start, start + xs[n].shape[axis]),)]


RESHAPE = Op(
    "reshape",
    lambda x, local_shape, **_: x.reshape(local_shape),
    (lambda g, out, x, **_: g.reshape(x.shape),),
    _reshape_signature,
    linear=[(0,)],
    dtype=first_dtype,
    sized=True,
)
TRANSPOSE = Op(
    "transpose",
    lambda x, axes: x.transpose(axes),
    (lambda g, out, x, axes: g.transpose([axes.index(n) for n in range(len(axes))]),),
    lambda shape, axes: Signature(
        f"{letters(len(axes))}->{''.join(ascii_letters[a] for a in axes)}"
    ),
    linear=[(0,)],
    dtype=first_dtype,
)
CONCATENATE = Op(
    "concatenate",
    lambda *xs, axis: np.concatenate(xs, axis),
    lambda n: partial(_concatenate_gradient, n),
    _concatenate_signature,
    linear=lambda count: [range(count)],
    dtype=lambda *dtypes, axis: reduce(np.promote_types, dtypes),
)


def reshape(x: Tensor, shape: int | Sequence[int], order: str = "C") -> Tensor:
    wanted = tuple(shape) if np.iterable(shape) else (shape,)
    if order == "F":
        return reshape(x.T, wanted[::-1]).T
    if order not in ("C", "A"):
        raise ValueError(f'the order is {order!r}, but must be "C" or "F"')
    return RESHAPE(x, shape=_resolved(x.shape, wanted))


@lru_cache(maxsize=1024)
def _resolved(old: Shape, new: Shape) -> Shape:
    return tuple(outline(old).reshape(new).shape)


def transpose(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"the axes {axes} do not list every axis of {x}")
    return TRANSPOSE(x, axes=order)


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    first, second = (normalize_axis_index(axis, x.ndim) for axis in (first, second))
    order[first], order[second] = second, first
    return transpose(x, order)


def squeeze(x: Any, axis: Axis = None) -> Tensor:
    """`x` without axes of length 1: those in `axis`, or all."""
    tensor = as_tensor(x)
    axes = tuple(axis) if isinstance(axis, Sequence) else axis
    shape = outline(tensor.shape).squeeze(axes).shape
    if axes is None or not tensor.ndim:
        return RESHAPE(tensor, shape=shape)
    before, after = _with_and_without(tensor.ndim, axes)
    return RESHAPE(tensor, shape=shape, text=f"{before}->{after}")


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    """`x` with a new axis of length 1 at each place in `axis`."""
    tensor = as_tensor(x)
    axes = tuple(axis) if isinstance(axis, Sequence) else axis
    shape = np.expand_dims(outline(tensor.shape), axes).shape
    after, before = _with_and_without(len(shape), axes)
    return RESHAPE(tensor, shape=shape, text=f"{before}->{after}")


@lru_cache(maxsize=1024)
def _with_and_without(ndim: int, axis: int | tuple[int, ...]) -> tuple[str, str]:
    axes = normalize_axis_tuple(axis, ndim)
    return letters(ndim, dict.fromkeys(axes, "_")), letters(ndim, dict.fromkeys(axes, ""))


def concatenate(tensors: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Join `tensors` along `axis`, which is gathered first if it is split. None flattens them."""
    parts = [as_tensor(part) for part in tensors]
    if not parts:
        raise ValueError("there must be at least one tensor to join")
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    return CONCATENATE(*parts, axis=normalize_axis_index(axis, parts[0].ndim))


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Join `tensors` of one shape along a new axis, which comes at `axis`."""
    return concatenate([expand_dims(part, axis) for part in tensors], axis)


def split(
    x: Any,
    indices_or_sections: int | Sequence[int] | None = None,
    axis: int = 0,
    *,
    num_or_sections: int | Sequence[int] | None = None,
) -> list[Tensor]:
    """Cut `x` along `axis`. An axis placed as `S1/3` splits in three without communication.

    indices_or_sections: a number of equal sections, or where to cut, as in NumPy.
    num_or_sections: in its place, that number or the sections' lengths, as in Paddle. One length
        may be -1, for the rest.

    >>> [len(part) for part in sm.split(np.arange(6), [1, 3])]
    [1, 2, 3]
    >>> [len(part) for part in sm.split(np.arange(6), num_or_sections=[1, -1, 3])]
    [1, 2, 3]
    """
    tensor = as_tensor(x)
    axis = normalize_axis_index(axis, tensor.ndim)
    length = tensor.shape[axis]
    cuts = num_or_sections if indices_or_sections is None else indices_or_sections
    if cuts is None or (indices_or_sections is not None and num_or_sections is not None):
        raise ValueError("split needs one of indices_or_sections and num_or_sections")
    if indices_or_sections is None and not isinstance(cuts, int | np.integer):
        cuts = _cuts_between(list(cuts), length)
    if isinstance(cuts, int | np.integer):
        if cuts < 1 or length % cuts:
            raise ValueError(f"axis {axis} of {tensor} does not split into {cuts} equal sections")
        cuts = [length // cuts * n for n in range(1, cuts)]
    bounds = [slice(start, stop) for start, stop in pairwise([0, *cuts, length])]
    keys = [(slice(None),) * axis + (bound,) for bound in bounds]
    if len(keys) > 1 and any(section_of(tensor, axis, range(length)[b]) is None for b in bounds):
        tensor = whole_along(tensor, axis)  # once, not for each section
    return [tensor[key] for key in keys]


def _cuts_between(given: list[int], total: int) -> list[int]:
    lengths = [total - sum(given) - 1 if length == -1 else length for length in given]
    if given.count(-1) > 1 or sum(lengths) != total or min(lengths, default=-1) < 0:
        raise ValueError(f"sections of the lengths {given} do not make up an axis of {total}")
    return list(accumulate(lengths[:-1]))


def section_of(x: Tensor, axis: int, picked: range) -> tuple[int, int, int] | None:
    """(start, stop, sections) if `picked` is whole sections of an axis with a split factor."""
    splits, length = x.value.layout.splits[axis], x.shape[axis]
    sections = splits[0].cut if len(splits) == 1 else 1
    if not isinstance(sections, int) or sections == 1 or not picked or length % sections:
        return None
    size = length // sections
    if picked.step != 1 or picked.start % size or picked.stop % size:
        return None
    return picked.start // size, picked.stop // size, sections


GATHER_AXIS = Op(
    "gather_axis",
    lambda x, axis: x,
    (lambda g, out, x, axis: g,),
    along,
    linear=[(0,)],
    dtype=first_dtype,
)


def whole_along(x: Tensor, axis: int) -> Tensor:
    return GATHER_AXIS(x, axis=axis) if x.layout.splits[axis] else x
