"""A distributed checkpoint: pieces that know where they lie, and are put together when loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.formats.files import blaming
from simmesh.formats.limits import require_elements
from simmesh.formats.stored import (
    Array,
    Chunk,
    DumpError,
    Entries,
    Shape,
    Skipped,
    Stored,
    TensorFile,
    file_of,
    reading,
)


@dataclass(frozen=True)
class Piece:
    """A box of a tensor of the shape `whole`, or the stretch `flat` of the flattened box."""

    chunk: Chunk
    whole: Shape | None  # None where the checkpoint does not say: the pieces' extent then does
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    flat: range | None = None

    @property
    def place(self) -> object:
        """Equal for the copies that replicas wrote."""
        return self.chunk.start, self.chunk.shape, self.flat

    @property
    def size(self) -> int:
        return math.prod(self.chunk.shape) if self.flat is None else len(self.flat)


@dataclass
class Checkpoint:
    """The pieces of each tensor in `folder`, whose files have `size` bytes."""

    folder: Path
    size: int
    writers: set[int] = field(default_factory=set)  # not those of files that an older save left
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    skipped: dict[str, Skipped] = field(default_factory=dict)
    has_shapes: bool = True  # of the whole tensors

    def add(self, name: str, piece: Piece | Skipped) -> None:
        if isinstance(piece, Skipped):
            self.skipped[name] = piece
        else:
            self.pieces.setdefault(name, []).append(piece)
            self.writers.add(piece.chunk.rank)

    def add_whole(self, rank: int, entries: Entries) -> None:
        for name, entry in entries.items():
            if isinstance(entry, Skipped):
                self.add(name, entry)
            else:
                chunk = Chunk(rank, (0,) * len(entry.shape), entry.shape)
                self.add(name, Piece(chunk, entry.shape, entry.dtype, entry.load))

    def whole(self, rank: int | None = None) -> TensorFile:
        """Every tensor. With `rank`, those that it has a piece of, and with its own copies."""
        entries: Entries = dict(self.skipped)
        with reading(self.folder):
            for name, pieces in self.pieces.items():
                own = [piece for piece in pieces if rank in (None, piece.chunk.rank)]
                if own:
                    entries[name] = blaming(self.folder, _whole(name, own + pieces))
            file = file_of(self.folder, entries)
            require_elements(file.tensors.values(), self.size)
        return file

    @cached_property
    def disputed(self) -> list[str]:
        """The tensors of which several ranks wrote copies that are not the same."""
        with reading(self.folder):
            return [name for name, pieces in self.pieces.items() if _copies_differ(pieces)]


def _copies_differ(pieces: list[Piece]) -> bool:
    copies: dict[object, list[Piece]] = {}
    for piece in pieces:
        copies.setdefault(piece.place, []).append(piece)
    for first, *others in copies.values():
        data = first.load().tobytes() if others else b""
        if any(other.load().tobytes() != data for other in others):
            return True
    return len({(piece.whole, piece.dtype) for piece in pieces}) > 1


def _whole(name: str, pieces: list[Piece]) -> Stored:
    """Of several copies, the first counts."""
    first, distinct = pieces[0], dict[object, Piece]()
    for piece in pieces:
        if (piece.whole, piece.dtype) == (first.whole, first.dtype):
            distinct.setdefault(piece.place, piece)
    pieces = [piece for piece in distinct.values() if piece.size] or [first]
    ends = [[a + n for a, n in zip(p.chunk.start, p.chunk.shape, strict=True)] for p in pieces]
    extent = tuple(map(max, zip(*ends, strict=True)))
    shape = extent if first.whole is None else first.whole
    inside = all(end <= length for end, length in zip(extent, shape, strict=True))
    if not inside or sum(piece.size for piece in pieces) < math.prod(shape):
        raise DumpError(
            f"{name!r} claims the shape {shape}, which its chunks do not fill: "
            "a rank's files are missing, or the save did not finish"
        )
    chunks = tuple(piece.chunk for piece in pieces if piece.flat is None)
    return Stored(shape, first.dtype, partial(_assemble, shape, first.dtype, pieces), chunks=chunks)


def _assemble(shape: Shape, dtype: np.dtype[Any], pieces: list[Piece]) -> Array:
    whole = np.zeros(shape, dtype)
    for piece in pieces:
        data, chunk = piece.load(), piece.chunk
        if data.size != piece.size or data.itemsize != dtype.itemsize:
            raise DumpError(f"a chunk of rank {chunk.rank} is not what the metadata says it is")
        index: Any = [slice(a, a + n) for a, n in zip(chunk.start, chunk.shape, strict=True)]
        box = whole[*index, ...]  # a view, even of a scalar
        if piece.flat is None:
            box[...] = data.view(dtype).reshape(chunk.shape)
        else:
            box.flat[piece.flat.start : piece.flat.stop] = data.view(dtype).ravel()
    return whole
