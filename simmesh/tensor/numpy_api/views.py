"""Reshapes, transposes and splits: what NumPy gives as views."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from simmesh.tensor.methods import Axis
from simmesh.tensor.numpy_api.protocol import implements
from simmesh.tensor.ops import shaping
from simmesh.tensor.ops.elementwise import where
from simmesh.tensor.ops.shaping import expand_dims, outline, whole_along
from simmesh.tensor.tensor import Tensor, as_tensor

view = partial(implements, is_view=True)

view(np.expand_dims)(expand_dims)
view(np.squeeze)(shaping.squeeze)
view(np.split)(shaping.split)
view(np.transpose)(shaping.transpose)


@view(np.reshape)
def reshape(a: Tensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    return shaping.reshape(a, shape, order)


@view(np.ravel)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    return shaping.reshape(a, a.size, "C" if order == "K" else order)


@view(np.swapaxes)
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    return a.swapaxes(axis1, axis2)


@view(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Tensor) -> Tensor:
    return x.swapaxes(-1, -2)


@view(np.moveaxis)
def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    # NumPy moves the axes of an array whose lengths are the axes' numbers.
    return a.transpose(np.moveaxis(outline(tuple(range(a.ndim))), source, destination).shape)


@view(np.rollaxis)
def rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    return a.transpose(np.rollaxis(outline(tuple(range(a.ndim))), axis, start).shape)


@view(np.broadcast_to)
def broadcast_to(array: Tensor, shape: Any, subok: bool = False) -> Tensor:
    wanted = np.broadcast_to(outline(array.shape), shape).shape
    if wanted == array.shape:
        return array
    return where(np.ones(wanted, bool), array, np.zeros((), array.dtype))


@view(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tensor, ...]:
    tensors = list(map(as_tensor, args))
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def at_least(x: Any, ndim: int) -> Tensor:
    """`x` with axes of length 1 in front, until it has `ndim`."""
    tensor = as_tensor(x)
    return tensor if tensor.ndim >= ndim else expand_dims(tensor, tuple(range(ndim - tensor.ndim)))


def three_axes(x: Any) -> Tensor:
    matrix = at_least(x, 2)
    return matrix if matrix.ndim > 2 else expand_dims(matrix, 2)


def _one_or_all(tensors: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


view(np.atleast_1d)(lambda *xs: _one_or_all([at_least(x, 1) for x in xs]))
view(np.atleast_2d)(lambda *xs: _one_or_all([at_least(x, 2) for x in xs]))
view(np.atleast_3d)(lambda *xs: _one_or_all([three_axes(x) for x in xs]))


@view(np.array_split)
def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if np.ndim(indices_or_sections) == 0:
        parts = np.array_split(outline(ary.shape), indices_or_sections, axis)
        indices_or_sections = list(accumulate(part.shape[axis] for part in parts[:-1]))
    return shaping.split(ary, indices_or_sections, axis)


@view(np.hsplit)
def hsplit(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return shaping.split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


@view(np.vsplit)
def vsplit(ary: Tensor, indices_or_sections: Any) -> Any:
    return shaping.split(ary, indices_or_sections, 0) if ary.ndim > 1 else NotImplemented


@view(np.dsplit)
def dsplit(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return shaping.split(ary, indices_or_sections, 2)


def unstack(x: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    parts = shaping.split(whole_along(x, axis), x.shape[axis], axis) if x.shape[axis] else []
    return tuple(part.squeeze(axis) for part in parts)


if hasattr(np, "unstack"):  # from NumPy 2.1
    view(np.unstack)(unstack)


@view(np.flip)
def flip(m: Tensor, axis: Axis = None) -> Tensor:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if n in axes else 1) for n in range(m.ndim))]


view(np.flipud)(lambda m: flip(m, 0))
view(np.fliplr)(lambda m: flip(m, 1))
