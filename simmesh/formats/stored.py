"""What a reader finds in a file: tensors that are described now and loaded later."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Key = TypeVar("Key")

# The name of the one tensor in a file that stores no names.
UNNAMED = "tensor"


class DumpError(ValueError):
    """A file or folder that cannot be used as a dump."""


@dataclass(frozen=True)
class Claim:
    """The placements that the stack itself gave a tensor, on the stack's own mesh."""

    placements: tuple[str, ...]
    mesh_shape: Shape  # empty where the user gave the placements, for the whole mesh
    dim_names: tuple[str, ...] | None = None
    ranks: tuple[int, ...] | None = None  # the global ranks of the stack's mesh, row-major


Role = Literal[
    "input",
    "parameter",
    "buffer",
    "activation",
    "loss",
    "activation_gradient",
    "gradient",
    "update",
]


@dataclass(frozen=True)
class Origin:
    """What a tensor was to the run that recorded it."""

    role: Role
    of: str | None = None  # the name of the tensor whose gradient or update this is
    step: int = 0
    source: str | None = None  # the user's `file.py:line`


@dataclass(frozen=True)
class Chunk:
    """The box of a checkpointed tensor that one rank wrote."""

    rank: int
    start: Shape
    shape: Shape


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor in a file. `load` reads it anew at each call."""

    shape: Shape
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    claim: Claim | None = None
    chunks: tuple[Chunk, ...] = ()
    origin: Origin | None = None


@dataclass(frozen=True)
class TensorFile:
    """The tensors of a file or folder. If `ordered`, they come as they were recorded."""

    path: Path
    tensors: dict[str, Stored]
    ordered: bool = True
    routes: dict[str, str] = field(default_factory=dict)  # expert ids -> their router scores
    skipped: dict[str, str] = field(default_factory=dict)  # what was not read -> why


@dataclass(frozen=True)
class RankFiles:
    """What the ranks of a run saved. A checkpoint is `whole`: one file, under rank 0, of whole
    tensors. Otherwise each rank has its own pieces."""

    files: dict[int, TensorFile]
    whole: bool = False


class LazyArrays(Mapping[Key, Array], Generic[Key]):
    """A mapping that reads an array when it is asked for, and keeps none."""

    def __init__(self, stored: Mapping[Key, Stored]) -> None:
        self.stored = stored

    def __getitem__(self, key: Key) -> Array:
        return self.stored[key].load()

    def __contains__(self, key: object) -> bool:
        return key in self.stored

    def __iter__(self) -> Iterator[Key]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def headers(arrays: Mapping[Key, Array]) -> Mapping[Key, Array | Stored]:
    """Something with a `shape` and a `dtype` for each array, without reading any."""
    return arrays.stored if isinstance(arrays, LazyArrays) else arrays


def dtype_named(name: str) -> np.dtype[Any]:
    """The dtype with this name, among NumPy's and ml_dtypes'."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


def checked_shape(lengths: Any) -> Shape:
    shape = tuple(lengths)
    if not all(type(n) is int and n >= 0 for n in shape):
        raise DumpError(f"{shape} is not a shape")
    return shape


def require_bytes(what: str, shape: Shape, dtype: np.dtype[Any], available: int) -> None:
    needed = math.prod(shape) * dtype.itemsize
    if needed != available:
        raise DumpError(f"{what} claims {needed} bytes ({dtype} {shape}) but holds {available}")


def read_flat(path: Path, offset: int, count: int, dtype: np.dtype[Any]) -> Array:
    """`count` items from a byte offset. Read, not mapped, so that memory comes back at once."""
    data = np.fromfile(path, np.uint8, count * dtype.itemsize, offset=offset)
    if data.size != count * dtype.itemsize:
        raise DumpError(f"{path}: the file ends inside a tensor. Write it again.")
    return data.view(dtype)


def from_bytes(
    read: Callable[[], Array], shape: Shape, dtype: np.dtype[Any], fortran: bool = False
) -> Stored:
    """A tensor whose items `read` returns as one flat array, of any byte order."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")

    def load() -> Array:
        return read().reshape(shape, order="F" if fortran else "C").astype(native, copy=False)

    return Stored(shape, native, load)


def in_memory(array: Array) -> Stored:
    return Stored(array.shape, array.dtype, lambda: array)
