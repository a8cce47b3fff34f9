"""`paddle.save` files: a pickle of NumPy arrays, or one tensor in Paddle's binary format."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from simmesh.formats.arrays import pickled_array
from simmesh.formats.dtypes import BFLOAT16_BITS, file_dtype
from simmesh.formats.spans import Span, dense
from simmesh.formats.stored import (
    UNNAMED,
    DumpError,
    Entries,
    Skipped,
    Stored,
    checked_shape,
    checked_text,
)
from simmesh.formats.unpickle import Inert

NAMES_KEY, _SPLITS_KEY = "StructuredToParameterName@@", "UnpackBigParamInfor@@"

# A binary file starts with two versions and a count of levels between them, which are all 0.
BINARY_SIGNATURE = bytes(16)
_BINARY_DTYPES = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["uint8", "int8", "bfloat16", "complex64", "complex128"], 20)),
    **dict(enumerate(["float8_e4m3fn", "float8_e5m2"], 32)),
    **dict(enumerate(["uint16", "uint32", "uint64"], 36)),
}


def paddle_tensor(node: Any, in_paddle_file: bool) -> Any:
    """The tensor that `node` stands for in a pickle of Paddle's. Otherwise `node`."""
    match node:
        case Inert(name="builtins.tuple", args=((str(), Inert() as array),)):  # after its name
            pass
        case Inert(name="builtins.eval", args=("data", {"data": array})):  # a raw DenseTensor
            pass
        case (str(), Inert() as array) | (Inert() as array) if in_paddle_file:
            pass
        case dict() if _SPLITS_KEY in node:
            return _joined(node)
        case _:
            return node
    if (found := pickled_array(array)) is array:
        return node
    # NumPy has no bfloat16, so Paddle hands it over as uint16.
    if isinstance(found, Stored) and found.dtype == np.uint16:
        return replace(found, dtype=BFLOAT16_BITS, load=lambda: found.load().view(BFLOAT16_BITS))
    return found


def _joined(state: dict[Any, Any]) -> dict[Any, Any]:
    """Under protocols 2 and 3, Paddle flattens a parameter of over 1 GB and saves it in slices."""
    joined = {key: value for key, value in state.items() if key != _SPLITS_KEY}
    for name, split in state[_SPLITS_KEY].items():
        keys = [checked_text(key) for key in split["slices"]]
        if not joined.keys() >= set(keys):
            raise DumpError(f"it is damaged: a slice of {name!r} is missing. Write it again.")
        slices = [paddle_tensor(joined.pop(key), True) for key in keys]
        joined[name] = _concatenated(slices, checked_shape(split["OriginShape"]))
    return joined


def _concatenated(slices: list[Any], shape: tuple[int, ...]) -> Stored:
    if sum(math.prod(part.shape) for part in slices) != math.prod(shape):
        raise DumpError(f"it is damaged: the slices of a tensor do not fill its shape {shape}")
    (dtype,) = {part.dtype for part in slices}
    return Stored(
        shape, dtype, lambda: np.concatenate([s.load().ravel() for s in slices]).reshape(shape)
    )


def read_binary(span: Span) -> Entries:
    """What `paddle.save(tensor, path, use_binary_format=True)` writes."""
    length = int.from_bytes(span.part(16, 4).read(), "little")
    # A protocol buffer of varints, each after its field's tag: the dtype, then the lengths.
    numbers, shift = [], 0
    for byte in span.part(20, length).head(400):
        if not shift:
            numbers.append(0)
        numbers[-1] |= (byte & 0x7F) << shift
        shift = shift + 7 if byte & 0x80 else 0
    dtype = file_dtype(_BINARY_DTYPES.get(numbers[1], f"number {numbers[1]}"))
    if isinstance(dtype, Skipped):
        return {UNNAMED: dtype}
    shape, data = checked_shape(numbers[3::2]), span.part(20 + length)
    if data.length > math.prod(shape) * dtype.itemsize:
        raise DumpError(
            "it has several tensors in Paddle's binary format, which keeps no names: "
            "save the state_dict with paddle.save"
        )
    return {UNNAMED: dense(data, shape, dtype)}
