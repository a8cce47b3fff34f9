"""What a reader finds in a file: tensors that are described now and loaded later."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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

    path: Path | None = None  # set once the message names its file


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in here becomes one error that names the file."""
    try:
        yield
    except Exception as error:  # a damaged file can trip a parser in any way
        if isinstance(error, DumpError) and error.path:
            raise
        if isinstance(error, OSError) and error.filename:
            raise
        why = (
            f"it is truncated or damaged ({type(error).__name__}: {error!s:.200}). Write it again."
        )
        if isinstance(error, MemoryError):
            why = "it is damaged, or too large for the memory that is left"
        named = DumpError(f"{path}: {error if isinstance(error, DumpError) else why}")
        named.path = path
        raise named from error


@dataclass(frozen=True)
class Claim:
    """The placements that the stack itself gave a tensor, on the stack's own mesh."""

    placements: tuple[str, ...]
    mesh_shape: Shape  # empty where the user gave the placements, for the whole mesh
    dim_names: tuple[str, ...] | None = None
    ranks: tuple[int, ...] | None = None  # the global ranks of the stack's mesh, row-major
    norm: float | None = None  # p, where each "P" holds the p-norm of the rank's own piece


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
    start: int | None = None  # of a flat slice: where it begins in this rank's flattened `of`


@dataclass(frozen=True)
class Chunk:
    """The box of a checkpointed tensor that one rank wrote."""

    rank: int
    start: Shape
    shape: Shape


@dataclass(frozen=True, slots=True)
class Stored:
    """One tensor in a file. `load` reads it anew at each call, as an array of `dtype`."""

    shape: Shape
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    claim: Claim | None = None
    chunks: tuple[Chunk, ...] = ()
    origin: Origin | None = None
    widened_from: str | None = None  # the dtype in the file, where `dtype` is a wider one
    doubt: str | None = None  # why the file may not hold the values that the run had

    @property
    def dtype_name(self) -> str:
        """The dtype that the tensor was saved in."""
        return self.widened_from or self.dtype.name


@dataclass(frozen=True, slots=True)
class Skipped:
    """An entry that was not read. `why` says what it is, as in "a sparse tensor"."""

    why: str


@dataclass(frozen=True)
class TensorFile:
    """The tensors of a file or folder. If `ordered`, they come as they were recorded."""

    path: Path
    tensors: dict[str, Stored]
    ordered: bool = True
    routes: dict[str, str] = field(default_factory=dict)  # expert ids -> their router scores
    skipped: dict[str, str] = field(default_factory=dict)  # what was not read -> why


Entries = dict[str, Stored | Skipped]


def file_of(path: Path, entries: Entries, ordered: bool = True) -> TensorFile:
    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Stored)}
    skipped = {name: entry.why for name, entry in entries.items() if isinstance(entry, Skipped)}
    return TensorFile(path, tensors, ordered, skipped=skipped)


@dataclass(frozen=True)
class RankFiles:
    """What each rank of a run saved.

    A checkpoint is `whole`: `files` then has one entry, under rank 0, of whole tensors.
    """

    files: dict[int, TensorFile]
    whole: bool = False


class LazyArrays(Mapping[Key, Array], Generic[Key]):
    """A mapping that reads an array of `stored` when it is asked for, and keeps none."""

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
    """Lengths, offsets or strides from a file, once they are seen to be such."""
    if not isinstance(lengths, list | tuple) or len(lengths) > 32:
        raise DumpError("a shape in it is not a list of at most 32 lengths")
    if not all(type(n) is int and abs(n) < 2**63 for n in lengths):
        raise DumpError("a shape in it has a length that is not a 64-bit integer")
    if min(lengths, default=0) < 0:
        raise DumpError(f"{tuple(lengths)} is not a shape")
    return tuple(lengths)


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text was expected, not a {type(text).__name__}")
    return text


def in_memory(array: Array) -> Stored:
    return Stored(array.shape, array.dtype, lambda: array)
