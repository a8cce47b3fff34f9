"""The dtypes that are read. bfloat16 travels as its bits, because ml_dtypes is slow to import."""

from dataclasses import replace
from typing import Any

import numpy as np

from simmesh.formats.stored import Array, Skipped, Stored, dtype_named

BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])

_READ = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
}


def file_dtype(name: str) -> np.dtype[Any] | Skipped:
    """The dtype that a file names, or the reason to skip a tensor of it."""
    if name == "bfloat16":
        return BFLOAT16_BITS
    return dtype_named(name) if name in _READ else unknown_dtype(name)


def unknown_dtype(name: object) -> Skipped:
    return Skipped(f"a tensor of the dtype {name!s:.40}, which simmesh does not read")


def as_numbers(tensor: Stored, widen: bool) -> Stored:
    """bfloat16's bits as bfloat16, or with `widen` as float32, of which they are the upper half."""
    if tensor.dtype != BFLOAT16_BITS:
        return tensor
    if not widen:
        dtype = dtype_named("bfloat16")
        return replace(tensor, dtype=dtype, load=lambda: tensor.load().view(dtype))

    def load() -> Array:
        bits = tensor.load().view(np.uint16).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)

    return replace(tensor, dtype=np.dtype(np.float32), load=load, widened_from="bfloat16")
