"""Tensors inside nested containers, and plain pickles of NumPy arrays, as Paddle saves them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.formats.stored import (
    UNNAMED,
    DumpError,
    Stored,
    TensorFile,
    checked_shape,
    dtype_named,
    from_bytes,
    in_memory,
    read_flat,
    require_bytes,
)
from simmesh.formats.unpickle import Inert, Span, unpickle_lazily

_PADDLE_NAMES = "StructuredToParameterName@@"
_TORCH_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_DEPTH, _MAX_ENTRIES = 32, 1_000_000


def named_tensors(root: Any, tensor_of: Callable[[Any], Stored | None]) -> dict[str, Stored]:
    """Every tensor and number under `root`. Nested keys and list positions join with dots."""
    tensors: dict[str, Stored] = {}
    for count, (keys, tensor) in enumerate(_walk(root, (), tensor_of)):
        if count > _MAX_ENTRIES:
            raise DumpError(f"it has over {_MAX_ENTRIES:,} entries: save only the tensors")
        if tensor is not None:
            name = ".".join(keys) or UNNAMED
            if name in tensors:
                raise DumpError(f"two of its tensors are both named {name!r}: rename one")
            tensors[name] = tensor
    return tensors


def _walk(
    node: Any, keys: tuple[str, ...], tensor_of: Callable[[Any], Stored | None]
) -> Iterator[tuple[tuple[str, ...], Stored | None]]:
    if len(keys) > _MAX_DEPTH:
        raise DumpError("its containers hold themselves, or nest too deeply")
    tensor = tensor_of(node) or _numbers(node)
    yield keys, tensor
    if tensor is None and isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk(child, (*keys, str(key)), tensor_of)


def _numbers(node: Any) -> Stored | None:
    """A Python number, such as `loss.item()`, or a flat list of them."""
    items = node if isinstance(node, list | tuple) and node else [node]
    if not all(isinstance(item, int | float) for item in items):
        return None
    array = np.array(node)
    return None if array.dtype == object else in_memory(array)


def numpy_array(node: Any, uint16_is_bf16: bool = False) -> Stored | None:
    """The array that `node` stands for, in any of the ways NumPy pickles one."""
    match node:
        case Inert(name="_reconstruct", state=(_, shape, described, fortran, data)):
            pass
        case Inert(name="_frombuffer", args=(data, described, shape, order)):
            fortran = order == "F"
        case Inert(name="scalar", args=(described, data)):
            shape, fortran = (), False
        case Inert(name="_reconstruct" | "_frombuffer" | "scalar"):
            raise DumpError("it holds a NumPy array in an unknown form: use pickle protocol 4")
        case _:
            return None
    dtype, shape = _dtype(described), checked_shape(shape)
    if dtype is None:
        return None
    if uint16_is_bf16 and dtype == np.uint16:
        dtype = dtype_named("bfloat16")
    if isinstance(data, Span):
        require_bytes("an array", shape, dtype, data.length)
        read = partial(read_flat, data.path, data.offset, math.prod(shape), dtype)
        return from_bytes(read, shape, dtype, fortran)
    if isinstance(data, Inert):  # protocol 2 spells bytes as text
        data = data.args[0].encode("latin1") if data.args else b""
    require_bytes("an array", shape, dtype, len(data))
    flat = np.frombuffer(data, np.uint8).view(dtype)
    return from_bytes(lambda: flat, shape, dtype, fortran)


def _dtype(described: Inert) -> np.dtype[Any] | None:
    code = described.args[0]
    if not isinstance(code, str):
        return dtype_named(code.name)
    dtype: np.dtype[Any] = np.dtype(code).newbyteorder(described.state[1])
    if dtype.kind in "SU":
        return None
    if dtype.kind not in "biufc":
        raise DumpError(f"it holds an array of {dtype}, which is not a number")
    return dtype


def read_pickle(path: Path) -> TensorFile:
    root = unpickle_lazily(path)
    if root == _TORCH_LEGACY_MAGIC:
        raise DumpError(
            "it has torch.save's format from before PyTorch 1.6: load and save it again"
        )
    # Paddle has no uint16 of its own, and stores bfloat16 under that name.
    paddle = path.suffix.startswith(".pd") or (isinstance(root, dict) and _PADDLE_NAMES in root)

    def tensor_of(node: Any) -> Stored | None:
        match node:  # Paddle saves a Tensor as (its name, its array)
            case Inert(name="tuple", args=((str(), array),)) | ("", array):
                return numpy_array(array, uint16_is_bf16=True)
            case (str(), array) if paddle:
                return numpy_array(array, uint16_is_bf16=True)
        return numpy_array(node, paddle)

    return TensorFile(path, named_tensors(root, tensor_of))
