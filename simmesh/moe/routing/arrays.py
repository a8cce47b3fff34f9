"""How the routing ops take their arguments."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

CHUNK = 1 << 18  # elements that stay in the CPU's cache over several passes


def accumulator(array: Array) -> type[np.floating[Any]]:
    return np.float64 if array.dtype == np.float64 else np.float32


def host(name: str, value: ArrayLike) -> Array:
    if hasattr(value, "__cuda_array_interface__"):
        raise ValueError(f"{name} is on a GPU; use kernels_cupy, or copy it to the host first")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def ints(name: str, value: ArrayLike, empty: tuple[int, ...] = (0,)) -> Array:
    """As an array. An empty list has no dtype or width of its own, so it gets the expected ones."""
    array = host(name, value)
    if array.size or hasattr(value, "dtype"):
        return array
    return np.empty(empty if array.ndim == 1 else array.shape, np.int64)


def floats(name: str, value: ArrayLike, empty: tuple[int, ...] = (0,)) -> Array:
    """As an array. A list of whole numbers counts as floats."""
    array = ints(name, value, empty)
    is_list = not hasattr(value, "dtype")
    return array.astype(np.float64) if is_list and array.dtype.kind == "i" else array
