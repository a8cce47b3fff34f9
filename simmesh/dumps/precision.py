"""Which dtype a recorded run computed in."""

from collections.abc import Iterable

import numpy as np

from simmesh.formats.precision import (
    Precision,
    is_exact,
    lowest,
    mantissa_bits,
    precision_of,
    sampled,
)
from simmesh.formats.stored import Array, Stored


def run_precision(tensors: Iterable[Stored]) -> Precision:
    """The lowest precision of one run's tensors.

    fp8 counts as bf16, in which such runs do their sums. A run that was cast up for saving, as
    NumPy makes people do, counts as what it was.
    """
    floats = [tensor for tensor in tensors if not is_exact(tensor.dtype) and all(tensor.shape)]
    stored = lowest(precision_of(dtype) for dtype in {t.widened_from or t.dtype for t in floats})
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
            values = sampled(tensor.load())
            if mantissa_bits(values) > 23:
                return False
            rounded |= mantissa_bits(values[values % 1 != 0]) >= 19
    return rounded


def _before_the_cast(tensors: list[Stored]) -> Precision | None:
    """bf16 or fp16, if every value fits it and some use all of its bits."""
    bits = rounded = 0
    for tensor in tensors:
        if tensor.dtype.kind == "f" and np.prod(tensor.shape) >= 16:
            values = sampled(tensor.load())
            bits = max(bits, mantissa_bits(values))
            if bits > 10:
                return None
            rounded += _looks_rounded(values)
    name = {7: "bfloat16", 10: "float16"}.get(bits)
    return precision_of(name) if name and rounded >= 2 else None


def _looks_rounded(values: Array) -> bool:
    """Rounding fills the mantissa at every magnitude. Whole numbers, or 64ths, do not."""
    mantissas, exponents = np.frexp(values)
    return len(np.unique(exponents[mantissas * 2**7 % 1 != 0])) >= 5
