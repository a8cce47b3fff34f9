"""Arrays as JSON: a dtype's name, a shape, and the values in row-major order."""

import math
from typing import Any

import numpy as np

from simmesh.formats.stored import Array, checked_shape, dtype_named

FORMAT = 2  # which added the kind "gate"

Json = dict[str, Any]
Case = tuple[Json, Json]  # input, expected


def sixteenths(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Values that JSON and every floating dtype down to bf16 hold exactly."""
    return (random.integers(-16, 17, shape) / 16).astype(np.float32)


def encode(value: Any) -> Any:
    """The value, with every array in it spelled out."""
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return {
            "dtype": value.dtype.name,
            "shape": [*value.shape],
            "values": value.ravel().tolist(),
        }
    return value


def decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return _array(value) if "values" in value else {k: decode(item) for k, item in value.items()}


def _array(entry: Json) -> Array:
    try:
        shape, dtype = checked_shape(entry["shape"]), dtype_named(entry["dtype"])
        given = np.array(entry["values"])
        if given.dtype.kind not in "biuf" or dtype.kind in "OSUMm":
            raise TypeError("they must be numbers")
        if given.size != math.prod(shape):
            raise ValueError(f"the shape {list(shape)} needs {math.prod(shape)}, not {given.size}")
        with np.errstate(all="ignore"):
            array = given.astype(dtype).reshape(shape)
        if dtype.kind in "biu" and not np.array_equal(array.ravel(), given.ravel()):
            raise ValueError(f"they are not all {dtype}")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"cannot read an array's values ({error}): write "
            '{"dtype": "float32", "shape": [2], "values": [0.5, 1]}'
        ) from None
    return array
