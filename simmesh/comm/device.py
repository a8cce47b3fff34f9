"""Blocks on the host or on a GPU. CuPy is imported only when it is asked for."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np

# A NumPy or a CuPy array. NumPy's functions pass CuPy arrays on to CuPy, so kernels serve both.
Array: TypeAlias = Any


def is_on_gpu(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def to_host(array: Array) -> np.ndarray:
    return np.asarray(array.get() if is_on_gpu(array) else array)


def to_gpu(array: Array) -> Array:
    import cupy

    return cupy.asarray(array)


def beside(other: Array, array: np.ndarray) -> Array:
    """A host array, moved to wherever `other` is."""
    return to_gpu(array) if is_on_gpu(other) else array


def add_at(target: Array, key: tuple[Any, ...], values: Array) -> None:
    """`np.add.at`, which NumPy does not pass on to CuPy when the key is a tuple."""
    (sys.modules["cupy"] if is_on_gpu(target) else np).add.at(target, key, values)


def require_gpu() -> None:
    """Raise unless CuPy imports and sees a GPU."""
    try:
        import cupy
    except ImportError:
        raise ValueError(
            'the device "cuda" needs CuPy, which does not import: install the "cuda" extra'
        ) from None
    try:
        found = cupy.cuda.runtime.getDeviceCount() > 0
    except RuntimeError:
        found = False
    if not found:
        raise ValueError('the device "cuda" needs a GPU, and CuPy finds none: use the device "cpu"')
