"""How finely a dtype rounds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.formats.stored import Array, dtype_named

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
    if isinstance(dtype, str) and dtype.lower() in ("bf16", "bfloat16"):
        return Precision("bfloat16", 2.0**-7, 2.0**-133)  # ml_dtypes is slow to import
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


def sampled(array: Array) -> Array:
    """Some of the finite values that are not zero, as float64."""
    values = array.flat[:: max(1, array.size // 4096) | 1].astype(np.float64)
    finite: Array = values[np.isfinite(values) & (values != 0)]
    return finite


def mantissa_bits(array: Array) -> int:
    """How many of a float64's 52 it takes to hold the values, going by a sample."""
    used = int(np.bitwise_or.reduce(sampled(array).view(np.uint64)) | np.uint64(1 << 52))
    return 53 - (used & -used).bit_length()
