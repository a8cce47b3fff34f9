"""How finely a dtype rounds, and which dtype a run computed in."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.oracle.files.stored import Array, Stored, dtype_named

_SHORT_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "tf32": "float16",  # both keep 10 bits of the mantissa
    "fp32": "float32",
    "fp64": "float64",
    "fp8": "float8_e4m3fn",
}


@dataclass(frozen=True)
class Precision:
    name: str
    eps: float  # the gap between 1 and the next number
    tiny: float  # the smallest number above 0

    @property
    def unit(self) -> float:
        """The relative error at which two thirds of the digits still agree."""
        return float(self.eps ** (2 / 3))

    @property
    def coarse(self) -> bool:
        """16 bits or fewer."""
        return self.eps > 1e-4


def is_exact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def precision_of(dtype: DTypeLike) -> Precision:
    """The precision of a floating dtype, also by a short name such as "bf16"."""
    hashable: Any = dtype
    return _precision_of(hashable)


@cache
def _precision_of(dtype: Any) -> Precision:
    try:
        if isinstance(dtype, str):
            dtype = dtype_named(_SHORT_NAMES.get(dtype.lower(), dtype.lower()))
        dtype = np.dtype(dtype)
        if np.issubdtype(dtype, np.inexact):
            info = np.finfo(dtype)
        else:
            import ml_dtypes

            info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    except (TypeError, ValueError, AttributeError):
        names = ", ".join(_SHORT_NAMES)
        raise ValueError(f"{dtype} is not a floating-point precision: use {names}") from None
    if float(info.eps) < 2.0**-52:  # long doubles are compared as doubles
        return precision_of("float64")
    return Precision(info.dtype.name, float(info.eps), float(info.smallest_subnormal))


def lowest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=lambda precision: precision.eps, default=precision_of("float64"))


def run_precision(tensors: Iterable[Stored]) -> Precision:
    """The lowest precision of one run's tensors.

    fp8 counts as bf16, in which such runs do their sums. A run that was cast up for saving, as
    NumPy makes people do, counts as what it was.
    """
    floats = [tensor for tensor in tensors if not is_exact(tensor.dtype)]
    stored = lowest(precision_of(dtype) for dtype in {tensor.dtype for tensor in floats})
    if stored.coarse:
        return min(stored, precision_of("bfloat16"), key=lambda precision: precision.eps)
    return _before_the_cast(floats) or stored


def is_widened_float32(tensors: Iterable[Stored]) -> bool:
    """Whether these float64 values were computed in float32, as those of `loss.item()` are.

    All must fit float32, and some fraction must use most of its bits: round numbers fit it too.
    """
    rounded = False
    for tensor in tensors:
        if tensor.dtype.kind == "c":
            return False
        if tensor.dtype.kind == "f":
            values = _sample(tensor.load())
            if _mantissa_bits(values) > 23:
                return False
            rounded |= _mantissa_bits(values[values % 1 != 0]) >= 19
    return rounded


def _before_the_cast(tensors: list[Stored]) -> Precision | None:
    """bf16 or fp16, if every value fits it and some use all of its bits."""
    bits = rounded = 0
    for tensor in tensors:
        if tensor.dtype.kind == "f" and np.prod(tensor.shape) >= 16:
            values = _sample(tensor.load())
            bits = max(bits, _mantissa_bits(values))
            if bits > 10:
                return None
            rounded += _looks_rounded(values)
    name = {7: "bfloat16", 10: "float16"}.get(bits)
    return precision_of(name) if name and rounded >= 2 else None


def _mantissa_bits(values: Array) -> int:
    """How many of a float64's 52 it takes to hold all of these values."""
    used = int(np.bitwise_or.reduce(values.view(np.uint64)) | np.uint64(1 << 52))
    return 53 - (used & -used).bit_length()


def _sample(array: Array) -> Array:
    values = array.flat[:: max(1, array.size // 4096) | 1].astype(np.float64)
    finite: Array = values[np.isfinite(values) & (values != 0)]
    return finite


def _looks_rounded(values: Array) -> bool:
    """Rounding fills the mantissa at every magnitude. Whole numbers, or 64ths, do not."""
    mantissas, exponents = np.frexp(values)
    return len(np.unique(exponents[mantissas * 2**7 % 1 != 0])) >= 5
