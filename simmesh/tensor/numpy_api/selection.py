"""Functions that pick, order or accumulate along an axis. A split axis is gathered, once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from simmesh.tensor.dispatch import Op
from simmesh.tensor.numpy_api.protocol import implements
from simmesh.tensor.numpy_api.views import at_least, broadcast_to, moveaxis
from simmesh.tensor.ops import indexing, reducing
from simmesh.tensor.ops.elementwise import where
from simmesh.tensor.ops.indexing import checked_ids, with_length
from simmesh.tensor.ops.scans import ARGSORT, CUMPROD, CUMSUM
from simmesh.tensor.ops.shaping import concatenate, expand_dims, whole_along
from simmesh.tensor.placing import reduced, to_tensor
from simmesh.tensor.tensor import Tensor, as_tensor

implements(np.nonzero)(indexing.nonzero)


def _along(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """No axis stands for all the elements in a row."""
    a = a.reshape(a.size) if axis is None or not a.ndim else a
    return a, normalize_axis_index(axis or 0, a.ndim)


def _rearranged(a: Tensor, axis: int, how: Callable[..., np.ndarray], *args: Any) -> Tensor:
    """NumPy's `how(indices, *args)` rearranges the indices of an axis, and those are then taken."""
    unchanged = np.arange(a.shape[axis])
    ids = how(unchanged, *args)
    if np.array_equal(ids, unchanged):
        return a
    return indexing.take(whole_along(a, axis), as_tensor(ids), axis)


def _numbers(given: Any) -> Any:
    """An argument that decides a shape. If it is a tensor, every rank needs all of it."""
    return to_tensor(given).numpy() if isinstance(given, Tensor) else given


@implements(np.roll)
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return roll(a.reshape(a.size), shift, 0).reshape(a.shape)
    for distance, along in np.broadcast(_numbers(shift), axis):
        a = _rearranged(a, normalize_axis_index(along, a.ndim), np.roll, distance)
    return a


@implements(np.repeat)
def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    (a, axis), counts = _along(a, axis), _numbers(repeats)
    if not isinstance(counts, int | np.integer) or counts < 2:
        return _rearranged(a, axis, np.repeat, counts)
    # Copies stay beside their original, so an axis that is split evenly need not be gathered.
    column = expand_dims(a, axis + 1)
    copies = broadcast_to(column, with_length(column.shape, axis + 1, int(counts)))
    return copies.reshape(with_length(a.shape, axis, a.shape[axis] * int(counts)))


@implements(np.tile)
def tile(A: Tensor, reps: Any) -> Tensor:
    counts = np.ravel(_numbers(reps))
    result = at_least(A, len(counts))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        result = _rearranged(result, axis, np.tile, count)
    return result


@implements(np.delete)
def delete(arr: Tensor, obj: Any, axis: int | None = None) -> Tensor:
    return _rearranged(*_along(arr, axis), np.delete, _numbers(obj))


@implements(np.pad)
def pad(array: Tensor, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    widths = np.asarray(_numbers(pad_width))
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or widths.dtype.kind != "i":
        return NotImplemented
    if (widths < 0).any():
        raise ValueError(f"the widths to pad by must be 0 or more, not {pad_width}")
    fills = broadcast_to(as_tensor(constant_values).astype(array.dtype), (array.ndim, 2))
    for axis, both in enumerate(np.broadcast_to(widths, (array.ndim, 2)).tolist()):
        if mode != "constant":
            array = _rearranged(array, axis, np.pad, both, mode)
        elif any(both):
            before, after = (
                broadcast_to(fills[axis, side], with_length(array.shape, axis, width))
                for side, width in enumerate(both)
            )
            array = concatenate([before, array, after], axis)
    return array


@implements(np.take)
def take(
    a: Tensor, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise"
) -> Any:
    a, axis = _along(a, axis)
    ids, length = as_tensor(indices), a.shape[axis]
    if mode not in ("raise", "wrap", "clip") or not length:
        return NotImplemented
    ids = ids.astype(np.int64) if ids.dtype.kind in "biu" or not ids.size else ids
    if mode != "raise":
        ids = ids % length if mode == "wrap" else ids.clip(0, length - 1)
    return indexing.take(a, _from_the_front(ids, length), axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    arr, axis = _along(arr, axis)
    if indices.ndim != arr.ndim:
        raise ValueError(f"{arr} and its indices {indices} must have as many axes")
    ids = _from_the_front(indices, arr.shape[axis])
    others = np.broadcast_shapes(*(with_length(x.shape, axis, 1) for x in (arr, ids)))
    arr, ids = (broadcast_to(x, with_length(others, axis, x.shape[axis])) for x in (arr, ids))
    return indexing.take_along_axis(arr, ids, axis)


def _from_the_front(ids: Tensor, length: int) -> Tensor:
    return checked_ids(ids, -length, length, "indices", IndexError) % max(length, 1)


@implements(np.diagonal, is_view=True)
def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    rows = np.arange(max(-offset, 0), min(a.shape[-2], a.shape[-1] - offset))
    square = _rearranged(a, a.ndim - 2, lambda _: rows)
    return take_along_axis(square, at_least((rows + offset)[:, None], a.ndim), -1).squeeze(-1)


@implements(np.diag)
def diag(v: Tensor, k: int = 0) -> Any:
    if v.ndim != 1:
        return diagonal(v, k) if v.ndim == 2 else NotImplemented
    by_row = expand_dims(pad(v, (max(-k, 0), max(k, 0))), 1)
    return where(np.eye(len(by_row), k=k, dtype=bool), by_row, np.zeros((), v.dtype))


@implements(np.trace)
def trace(
    a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype=dtype)


@implements(np.argmax)
def argmax(
    a: Tensor, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Tensor:
    return reducing.argmax(a, axis, keepdims)


@implements(np.argmin)
def argmin(
    a: Tensor, axis: int | None = None, out: None = None, *, keepdims: bool = False
) -> Tensor:
    # ~ reverses the order of integers too, and unlike - it cannot overflow.
    return reducing.argmax(~a if a.dtype.kind in "biu" else -a.detach(), axis, keepdims)


@implements(np.argsort)
def argsort(
    a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tensor:
    a, axis = _along(a, axis)
    return ARGSORT(a, axis=axis, kind="stable" if stable else kind)


@implements(np.sort)
def sort(
    a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tensor:
    a, axis = _along(a, axis)
    a = reduced(whole_along(a, axis))
    return indexing.take_along_axis(a, ARGSORT(a, axis=axis, kind="stable"), axis)


def _scan(op: Op) -> Callable[..., Tensor]:
    def form(
        a: Tensor, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Tensor:
        a, axis = _along(a, axis)
        return op(a, axis=axis) if dtype is None else op(a.astype(dtype), axis=axis).astype(dtype)

    return form


implements(np.cumsum)(_scan(CUMSUM))
implements(np.cumprod)(_scan(CUMPROD))


@implements(np.diff)
def diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n <= 0:
        return NotImplemented if n else a
    axis = normalize_axis_index(axis, a.ndim)
    parts = [as_tensor(part) for part in (prepend, a, append) if part is not None]
    one_row = with_length(a.shape, axis, 1)
    a = concatenate([x if x.ndim else broadcast_to(x, one_row) for x in parts], axis)
    for _ in range(n):
        later, earlier = (a[(slice(None),) * axis + (cut,)] for cut in (slice(1, None), slice(-1)))
        a = later != earlier if a.dtype == bool else later - earlier
    return a
