"""PyTorch distributed checkpoints: `.metadata` says which box of a tensor is in which file."""

import io
import math
import re
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.formats.pytorch import read_torch
from simmesh.formats.stored import (
    UNNAMED,
    Array,
    Chunk,
    DumpError,
    Shape,
    Stored,
    TensorFile,
    checked_shape,
    dtype_named,
)
from simmesh.formats.unpickle import Inert, unpickle

_Blob = tuple[Path, int, int]  # file, offset, length


def is_checkpoint(folder: Path) -> bool:
    return (folder / ".metadata").is_file() or any(folder.glob("__*_*.distcp"))


def checkpoint_ranks(folder: Path) -> set[int]:
    return {_writer(path) for path in folder.glob("__*_*.distcp")}


def read_checkpoint(folder: Path) -> TensorFile:
    """The checkpoint's tensors, each put together whole when it is loaded."""
    if not (folder / ".metadata").is_file():
        raise DumpError("it has .distcp files but no .metadata: the save did not finish")
    with (folder / ".metadata").open("rb") as file:
        metadata = unpickle(file).state
    blobs = {
        _key(index.state): _blob(folder, place.state)
        for index, place in metadata["storage_data"].items()
    }
    tensors = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.name != "TensorStorageMetadata":
            with suppress(DumpError, KeyError):  # an object of any kind; a Python number counts
                tensors[name] = _read_blob(*blobs[name, None])
            continue
        shape = _size(entry.state["size"])
        dtype = dtype_named(entry.state["properties"].state[0].name)
        boxes = [
            (_size(c.state["offsets"]), _size(c.state["sizes"])) for c in entry.state["chunks"]
        ]
        parts = {
            Chunk(_writer(blobs[name, start][0]), start, lengths): blobs[name, start]
            for start, lengths in boxes
            if 0 not in lengths
        }
        held = sum(min(math.prod(chunk.shape), blob[2]) for chunk, blob in parts.items())
        if held < math.prod(shape):
            raise DumpError(f"{name!r} claims the shape {shape}, which its chunks do not fill")
        load = partial(_assemble, name, shape, dtype, parts)
        tensors[name] = Stored(shape, dtype, load, chunks=tuple(parts))
    return TensorFile(folder, tensors)


def _key(index: dict[str, Any]) -> tuple[str, Shape | None]:
    return index["fqn"], None if index.get("offset") is None else _size(index["offset"])


def _size(size: Inert) -> Shape:
    return checked_shape(size.args[0])


def _writer(path: Path) -> int:
    found = re.match(r"__(\d+)_", path.name)
    return int(found[1]) if found else 0


def _blob(folder: Path, place: dict[str, Any]) -> _Blob:
    path = folder / Path(place["relative_path"]).name
    offset, length = checked_shape([place["offset"], place["length"]])
    if not path.is_file():
        raise DumpError(f"{path.name} is missing")
    if offset + length > path.stat().st_size:
        raise DumpError(f"{path.name} is truncated: a chunk ends at byte {offset + length}")
    return path, offset, length


def _read_blob(path: Path, offset: int, length: int) -> Stored:
    """Each blob is a torch.save file of its own."""
    with path.open("rb") as file:
        file.seek(offset)
        archive = zipfile.ZipFile(io.BytesIO(file.read(length)))
    return read_torch(path, archive, offset).tensors[UNNAMED]


def _assemble(name: str, shape: Shape, dtype: np.dtype[Any], parts: dict[Chunk, _Blob]) -> Array:
    whole = np.zeros(shape, dtype)
    for chunk, (path, offset, length) in parts.items():
        box = tuple(slice(at, at + n) for at, n in zip(chunk.start, chunk.shape, strict=True))
        try:
            whole[box] = _read_blob(path, offset, length).load()
        except Exception as error:
            raise DumpError(f"{path}: cannot read a chunk of {name!r}: {error}") from error
    return whole
