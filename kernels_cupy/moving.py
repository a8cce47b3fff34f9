"""Launchers for moving.cu: permute, combine, and their gradients."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from kernels_cupy import checks
from kernels_cupy.arguments import explained
from kernels_cupy.launch import (
    IDS,
    WARP,
    DeviceArray,
    Kernels,
    c_type,
    ceil_div,
    dense,
    empty,
    float_format,
    instances,
    status,
    zeros,
)

DEPTH = 4  # as in moving.cu

# The arguments of a Pack: for plain bytes by how many, and for floats one or 16 bytes' worth.
_BYTE_PACKS = {1: "char, 1", 2: "short, 1", 4: "int, 1", 8: "int, 2", 16: "int, 4"}
_FLOAT_PACKS = [
    f"{name}, {n}"
    for name, most in [("Half", 8), ("BFloat16", 8), ("float", 4), ("double", 2)]
    for n in (1, most)
]

KERNELS = Kernels(
    "moving.cu",
    *instances("invert", IDS.values()),
    *instances("permute", _BYTE_PACKS.values()),
    *instances("combine", _FLOAT_PACKS),
    *instances("combine_grad", _FLOAT_PACKS),
)


@explained
def permute(x: DeviceArray, pos: DeviceArray, topk: int) -> DeviceArray:
    """Each slot's token, in the order of `pos`: `x[pos // topk]`. A -1 gives a row of zeros."""
    x, pos = dense("x", x), dense("pos", pos)
    checks.permute(x, pos, topk)
    n_token, topk = x.shape[0], int(topk)
    rows = empty((pos.size, *x.shape[1:]), x.dtype)
    size = _alignment(x)
    n_pack = _row_bytes(x) // size
    with _inverted(pos, n_token * topk, rows) as inverse:
        args = x, inverse, n_token, topk, n_pack, rows
        KERNELS.launch(f"permute<{_BYTE_PACKS[size]}>", _threads(n_token, n_pack), *args)
    return rows


@explained
def permute_grad(grad: DeviceArray, pos: DeviceArray, n_token: int, topk: int) -> DeviceArray:
    """The gradient of `permute`'s `x`: each token's rows, summed in slot order."""
    grad, pos = dense("grad", grad), dense("pos", pos)
    checks.permute_grad(grad, pos, n_token, topk)
    return _combine(grad, pos, None, int(n_token), int(topk))


@explained
def combine(rows: DeviceArray, pos: DeviceArray, weights: DeviceArray) -> DeviceArray:
    """For each token, the sum of its slots' rows times their weights, in slot order.

    `rows[i]` belongs to slot `pos[i]`, and slots absent from `pos` add nothing. The arithmetic is
    float32 (float64 for float64 rows), and the result has the dtype of `rows`.
    """
    rows, pos, weights = dense("rows", rows), dense("pos", pos), dense("weights", weights)
    checks.combine(rows, pos, weights)
    return _combine(rows, pos, weights, *weights.shape)


@explained
def combine_grad(
    grad: DeviceArray, rows: DeviceArray, pos: DeviceArray, weights: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """The gradients of `combine`'s `rows` and `weights`. An absent slot's weight gets zero."""
    grad, rows = dense("grad", grad), dense("rows", rows)
    pos, weights = dense("pos", pos), dense("weights", weights)
    checks.combine_grad(grad, rows, pos, weights)
    grad, rows = _realigned(grad), _realigned(rows)
    rows_grad, weights_grad = empty(rows.shape, rows.dtype), empty(weights.shape, weights.dtype)
    pack, n_pack = _float_pack(rows)
    with _inverted(pos, weights.size, rows_grad) as inverse:
        inputs = grad, rows, inverse, weights, float_format(weights.dtype)
        args = *inputs, weights.size, weights.shape[1], n_pack, rows_grad, weights_grad
        KERNELS.launch(f"combine_grad<{pack}>", weights.size * WARP, *args)
    return rows_grad, weights_grad


def _combine(
    rows: DeviceArray, pos: DeviceArray, weights: DeviceArray | None, n_token: int, topk: int
) -> DeviceArray:
    combined = empty((n_token, rows.shape[1]), rows.dtype)
    pack, n_pack = _float_pack(rows)
    weights_format = 0 if weights is None else float_format(weights.dtype)
    with _inverted(pos, n_token * topk, None) as inverse:
        args = rows, inverse, weights, weights_format, n_token, topk, n_pack, combined
        KERNELS.launch(f"combine<{pack}>", _threads(n_token, n_pack), *args)
    return combined


@contextlib.contextmanager
def _inverted(pos: DeviceArray, n_slot: int, rows: DeviceArray | None) -> Iterator[DeviceArray]:
    """Each slot's row, as `invert` writes it. Zeroes the `rows` that no slot owns.

    The verdict on `pos` is read on the way out, so the GPU has its next kernel in the meantime.
    """
    inverse = zeros(n_slot, np.uint64)
    row_bytes = 0 if rows is None else _row_bytes(rows)
    args = pos, pos.size, n_slot, inverse, rows, row_bytes, status.address()
    KERNELS.launch(f"invert<{c_type(pos.dtype)}>", pos.size, *args)
    inverted = status.mark()
    yield inverse
    if status.invalid(inverted):
        checks.valid_pos(pos.get(), n_slot)


def _row_bytes(array: DeviceArray) -> int:
    return int(math.prod(array.shape[1:]) * array.itemsize)


def _alignment(array: DeviceArray) -> int:
    """The widest access, in bytes, that suits every row. A new array like it is no worse."""
    return math.gcd(16, _row_bytes(array), array.data.ptr)


def _realigned(array: DeviceArray) -> DeviceArray:
    """A copy, if an odd address would change the pack, and with it the order of a dot product."""
    return array.copy() if array.data.ptr % 16 and _row_bytes(array) % 16 == 0 else array


def _float_pack(array: DeviceArray) -> tuple[str, int]:
    """The arguments of the Pack that suits the array, and the packs in a row."""
    n = 16 // array.itemsize if _alignment(array) == 16 else 1
    return f"{c_type(array.dtype)}, {n}", array.shape[1] // n


def _threads(n_token: int, n_pack: int) -> int:
    return n_token * ceil_div(n_pack, DEPTH * WARP) * WARP
