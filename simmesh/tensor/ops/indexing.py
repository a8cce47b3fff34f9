"""Indexing as in NumPy: slices, integer arrays and masks."""

from __future__ import annotations

import math
import operator
from string import ascii_letters
from typing import Any

import numpy as np

from simmesh.comm.blocks import Blocks
from simmesh.comm.device import Array, add_at, beside
from simmesh.comm.failures import validity_check
from simmesh.comm.transport import share
from simmesh.layout import NO_MESH, Layout, LayoutError, Shape
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.shaping import first_dtype, section_of
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.signature import Signature, letters
from simmesh.tensor.tensor import Tensor, as_tensor


def _at(axis: int, key: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis + (key,)


def _as_slice(picked: range) -> slice:
    if not picked:
        return slice(0)
    return slice(picked.start, picked.stop if picked.stop >= 0 else None, picked.step)


def _placed(g: Array, x: Array, key: tuple[Any, ...]) -> Array:
    grad = np.zeros_like(x)
    grad[key] = g
    return grad


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _slice_signature(shape: Shape, axis: int, picked: range) -> Signature:
    term = letters(len(shape), {axis: "_"})
    return Signature(f"{term}->{term}", shape=with_length(shape, axis, len(picked)))


def _sections(x: Array, axis: int, start: int, stop: int, of: int) -> tuple[Any, ...]:
    size = x.shape[axis] // of
    return _at(axis, slice(start * size, stop * size))


def _sections_signature(shape: Shape, axis: int, start: int, stop: int, of: int) -> Signature:
    result = with_length(shape, axis, shape[axis] // of * (stop - start))
    return Signature("{0}->{0}".format(letters(len(shape))), shape=result, recut=(of, stop - start))


def _find(ids: Array, held: Array) -> tuple[Array, Array]:
    """Where each id is among the indices that this rank holds, and whether it is there at all."""
    at = np.minimum(np.searchsorted(held, ids), len(held) - 1)
    return at, held[at] == ids


def _take(x: Array, ids: Array, held: Array, axis: int) -> Array:
    if not len(held):
        return beside(x, np.zeros((*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :]), x.dtype))
    at, found = _find(ids, held)
    found = found.reshape(ids.shape + (1,) * (x.ndim - axis - 1))
    return np.where(found, x.take(at, axis), x.dtype.type(0))


def _take_gradient(g: Array, out: Array, x: Array, ids: Array, held: Array, axis: int) -> Array:
    grad = np.zeros_like(x)
    if len(held):
        at, found = _find(ids.ravel(), held)
        rows = g.reshape(with_length(x.shape, axis, ids.size))
        add_at(grad, _at(axis, at[found]), rows[_at(axis, found)])
    return grad


def _take_signature(shape: Shape, ids: Shape, held: Shape, axis: int) -> Signature:
    term = letters(len(shape))
    return Signature(f"{term},...,{term[axis]}->{letters(len(shape), {axis: '...'})}")


def _along_key(ids: Array, axis: int) -> tuple[Array, ...]:
    grids = [beside(ids, grid) for grid in np.indices(ids.shape, sparse=True)]
    return (*grids[:axis], ids, *grids[axis + 1 :])


def _along_gradient(g: Array, out: Array, x: Array, ids: Array, axis: int) -> Array:
    grad = np.zeros_like(x)
    add_at(grad, _along_key(ids, axis), g)
    return grad


def _along_signature(shape: Shape, ids: Shape, axis: int) -> Signature:
    picked = letters(len(shape), {axis: ascii_letters[-1]})
    return Signature(f"{letters(len(shape), {axis: '_'})},{picked}->{picked}")


_MOVES: dict[str, Any] = {"linear": [(0,)], "dtype": first_dtype}

SLICE = Op(
    "slice",
    lambda x, axis, picked: x[_at(axis, _as_slice(picked))],
    (lambda g, out, x, axis, picked: _placed(g, x, _at(axis, _as_slice(picked))),),
    _slice_signature,
    **_MOVES,
)
# Whole sections of an axis with a split factor: each rank takes them from its own block.
SECTIONS = Op(
    "sections",
    lambda x, **where: x[_sections(x, **where)],
    (lambda g, out, x, **where: _placed(g, x, _sections(x, **where)),),
    _sections_signature,
    **_MOVES,
)
# `held` is arange(length), split like the axis. A rank gives zeros for ids that it does not
# hold, so a lookup in a split table is a sum over ranks: the vocabulary-parallel embedding.
TAKE = Op("take", _take, (_take_gradient,), _take_signature, **_MOVES)
TAKE_ALONG_AXIS = Op(
    "take_along_axis",
    lambda x, ids, axis: x[_along_key(ids, axis)],
    (_along_gradient,),
    _along_signature,
    **_MOVES,
)


def take(x: Tensor, ids: Tensor, axis: int) -> Tensor:
    """The entries `ids` of an axis. They are known to lie in [0, length)."""
    return TAKE(x, ids, as_tensor(np.arange(x.shape[axis])), axis=axis)


def take_along_axis(x: Tensor, ids: Tensor, axis: int) -> Tensor:
    return TAKE_ALONG_AXIS(x, ids, axis=axis)


def checked_ids(
    ids: Any, low: int, high: int, name: str, error: type[Exception], spare: int | None = None
) -> Tensor:
    """Integer `ids` as int64, once every process knows each to be in [low, high) or `spare`."""
    value = as_tensor(ids).value
    if value.dtype.kind not in "iu":
        raise error(f"{name} must be integers, not {value}")
    value = redistribute(value, value.layout.reduced())

    def check() -> None:
        for block in value.blocks.arrays:
            wrong = ((block < low) | (block >= high)) & (True if spare is None else block != spare)
            if wrong.any():
                found = block.ravel()[int(wrong.argmax())]
                raise error(f"{name} must lie in [{low}, {high}), but one is {found}")

    if value.mesh is NO_MESH:
        check()
    else:
        with validity_check(("the check of", name, value)):
            check()
    return Tensor(value.astype(np.dtype(np.int64)))


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """The indices at which `x` is not zero, as one replicated tensor for each axis."""
    tensor = as_tensor(x)
    if not tensor.ndim:
        raise ValueError("a 0-d tensor has no indices: reshape it to (1,) first")
    mask = tensor.astype(bool).value
    mask = redistribute(mask, Layout.replicated(mask.mesh, mask.shape))
    found = [block.nonzero() for block in mask.blocks.arrays]
    counts = share(("nonzero of", mask), mask.blocks.spread, [len(axes[0]) for axes in found])
    if len(set(counts)) > 1:
        raise LayoutError(f"the replicas of {tensor} differ, so nonzero has no one shape: {counts}")
    layout = Layout.replicated(mask.mesh, counts[:1])
    by_axis = (Blocks(mask.blocks.spread, [axes[n] for axes in found]) for n in range(tensor.ndim))
    return tuple(Tensor(DistArray(layout, np.dtype(np.int64), b, mask.on_gpu)) for b in by_axis)


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`."""
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    advanced = [n for n, entry in enumerate(entries) if isinstance(entry, Tensor | int)]
    adjacent = advanced == list(range(advanced[0], advanced[-1] + 1)) if advanced else True
    shape: list[int] = []
    lookups: dict[int, Tensor | int] = {}
    result, axis = x, 0
    for entry in _one_for_each_axis(x, entries):
        if entry is None:
            shape.append(1)
        elif isinstance(entry, tuple):  # a 0-d mask indexes a new axis
            lookups[len(shape)] = entry[0]
            shape.append(1)
        else:
            if isinstance(entry, int):
                start = _wrapped(entry, x.shape[axis], axis)
                lookups[len(shape)], entry = 0, slice(start, start + 1)
            if isinstance(entry, Tensor):
                lookups[len(shape)] = entry
            else:
                result = _slice(result, axis, range(x.shape[axis])[entry])
            shape.append(result.shape[axis])
            axis += 1
    if not any(isinstance(ids, Tensor) for ids in lookups.values()):
        shape, lookups = [n for at, n in enumerate(shape) if at not in lookups], {}
    result = result if tuple(shape) == result.shape else result.reshape(shape)
    return _look_up(result, lookups, adjacent) if lookups else result


def _entry(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice | Tensor):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return operator.index(entry)
    return as_tensor(np.zeros(0, int) if isinstance(entry, list) and not entry else entry)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == bool


def _one_for_each_axis(x: Tensor, entries: list[Any]) -> list[Any]:
    """Spell out the ellipsis, and turn masks into the indices of their true elements."""
    widths = [e.ndim if _is_mask(e) else int(e is not None and e is not ...) for e in entries]
    spare, dots = x.ndim - sum(widths), sum(entry is ... for entry in entries)
    if spare < 0 or dots > 1:
        raise IndexError(f"too many indices, or more than one ellipsis, for {x}")
    spelled: list[Any] = []
    axis = 0
    for entry, width in zip([*entries, *[...] * (1 - dots)], [*widths, 0], strict=False):
        if entry is ...:
            spelled, width = spelled + [slice(None)] * spare, spare
        elif not _is_mask(entry):
            spelled.append(entry)
        elif entry.shape != x.shape[axis : axis + width]:
            raise IndexError(f"a mask of shape {entry.shape} does not fit {x} from axis {axis}")
        else:
            spelled += nonzero(entry) if width else [nonzero(entry.reshape(1))]
        axis += width
    return spelled


def _wrapped(position: int, length: int, axis: int) -> int:
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for axis {axis} of length {length}")
    return position % length


def _slice(x: Tensor, axis: int, picked: range) -> Tensor:
    if picked == range(x.shape[axis]):
        return x
    if found := section_of(x, axis, picked):
        return SECTIONS(x, axis=axis, start=found[0], stop=found[1], of=found[2])
    return SLICE(x, axis=axis, picked=picked)


def _look_up(x: Tensor, lookups: dict[int, Tensor | int], adjacent: bool) -> Tensor:
    """Merge the indexed axes into one, and take from it. NumPy puts scattered ones in front."""
    flat: Tensor | None = None
    for axis, given in lookups.items():
        length = x.shape[axis]
        ids = checked_ids(given, -length, length, f"indices into axis {axis}", IndexError)
        ids = ids % max(length, 1)
        flat = ids if flat is None else flat * length + ids
    assert flat is not None
    first = min(lookups) if adjacent else 0
    others = [axis for axis in range(x.ndim) if axis not in lookups]
    if len(lookups) > 1 or not adjacent:
        lengths = [x.shape[axis] for axis in others]
        lengths.insert(first, math.prod(x.shape[axis] for axis in lookups))
        x = x.transpose([*others[:first], *lookups, *others[first:]]).reshape(lengths)
    return take(x, flat, first)
