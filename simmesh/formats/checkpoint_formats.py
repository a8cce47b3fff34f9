"""Where PyTorch's and Paddle's distributed checkpoints say that each piece lies."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from simmesh.formats.checkpoint import Checkpoint, Piece
from simmesh.formats.dtypes import file_dtype
from simmesh.formats.files import read_file, signature_of
from simmesh.formats.limits import NAME, Budget, parse_json, require_elements
from simmesh.formats.pickled import read_pickle
from simmesh.formats.pytorch import read_torch
from simmesh.formats.safetensors import read_safetensors
from simmesh.formats.spans import Span, members
from simmesh.formats.stored import (
    UNNAMED,
    Array,
    Chunk,
    DumpError,
    Entries,
    Shape,
    Skipped,
    Stored,
    checked_shape,
    checked_text,
    reading,
)
from simmesh.formats.unpickle import Inert, unpickle

# In each pattern, the group is the rank that wrote the file.
_TORCH_DATA, _TORCH_OWN_METADATA = r"__(\d+)_\d+\.distcp", r"__(\d+)\.metadata"
_PADDLE_DATA = r"(\d+)_\d+\.(?:distcp|safetensors)"
_HUGGING_FACE_DATA = r"shard-(\d+)-model-\d+-of-\d+\.safetensors"
_MARKS = re.compile(rf"(__)?\d*\.metadata|(__)?\d+_\d+\.distcp|{_HUGGING_FACE_DATA}")


def is_checkpoint(folder: Path) -> bool:
    return any(_MARKS.fullmatch(path.name) and path.is_file() for path in folder.iterdir())


def read_checkpoint(folder: Path) -> Checkpoint:
    """The pieces in a folder of any of the kinds of checkpoint."""
    with reading(folder):
        if (folder / ".metadata").is_file():
            return _pytorch(folder, [folder / ".metadata"])
        if own := _numbered(folder, _TORCH_OWN_METADATA):  # saved without collectives
            return _pytorch(folder, own)
        if saves := _numbered(folder, r"(\d+)\.metadata"):  # Paddle numbers each save
            return _paddle(folder, max(saves, key=saves.__getitem__))
        if shards := _numbered(folder, _HUGGING_FACE_DATA):
            return _hugging_face(folder, shards)
        raise DumpError("it has .distcp files but no .metadata: the save did not finish")


def _numbered(folder: Path, pattern: str) -> dict[Path, int]:
    """The files with such a name, and the number in each."""
    matches = {path: re.fullmatch(pattern, path.name) for path in sorted(folder.iterdir())}
    return {path: int(found[1]) for path, found in matches.items() if found and path.is_file()}


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _data_file(folder: Path, name: str) -> Path:
    path = folder / Path(name).name
    if not path.is_file():
        raise DumpError(f"{path.name} is missing")
    return path


def _name(key: Any) -> str:
    NAME.require(len(key))
    return checked_text(key)


def _metadata(path: Path, budget: Budget) -> dict[str, Any]:
    with reading(path):
        root: Inert = unpickle(Span.of(path), budget).root
        return root.attributes


class _Blob(NamedTuple):
    """The stretch of a rank's file that holds a chunk, or an object that is no tensor."""

    file: Path
    span: Span


def _pytorch(folder: Path, metadata_files: Collection[Path]) -> Checkpoint:
    writers = _numbered(folder, _TORCH_DATA)
    checkpoint = Checkpoint(folder, _size([*writers, *metadata_files]))
    budget, blob_entries = Budget(checkpoint.size), cache(_blob_entries)
    for path in metadata_files:
        metadata = _metadata(path, budget)
        blobs = _blobs(folder, metadata["storage_data"])
        for name, entry in metadata["state_dict_metadata"].items():
            if entry.name != "torch.TensorStorageMetadata":
                blob = blobs[_name(name), None]
                checkpoint.add_whole(writers.get(blob.file, 0), _object_entries(blob, budget, name))
                continue
            fields = entry.attributes
            whole, dtype = _torch_size(fields["size"]), _torch_dtype(fields["properties"])
            budget.spend_entries(len(fields["chunks"]))
            for box in (chunk.attributes for chunk in fields["chunks"]):
                start, shape = _torch_size(box["offsets"]), _torch_size(box["sizes"])
                if isinstance(dtype, Skipped):
                    checkpoint.add(name, dtype)
                elif math.prod(shape) or not math.prod(whole):  # an empty chunk may have no blob
                    blob = blobs[_name(name), start]
                    load = partial(_load_chunk, blob, name, blob_entries)
                    chunk = Chunk(writers.get(blob.file, 0), start, shape)
                    checkpoint.add(name, Piece(chunk, whole, dtype, load))
    return checkpoint


def _blobs(folder: Path, places: dict[Inert, Inert]) -> dict[tuple[str, Shape | None], _Blob]:
    """The blobs by their tensor's name and their chunk's start."""
    data_file, span_of = cache(partial(_data_file, folder)), cache(Span.of)
    blobs = {}
    for key, value in places.items():
        index, place = key.args.attributes, value.attributes
        if place.get("transform_descriptors"):
            raise DumpError("it was saved through an extension, such as zstd: save it without")
        start = None if index.get("offset") is None else _torch_size(index["offset"])
        file = data_file(_name(place["relative_path"]))
        with reading(file):
            span = span_of(file).part(*checked_shape([place["offset"], place["length"]]))
        blobs[_name(index["fqn"]), start] = _Blob(file, span)
    return blobs


def _torch_size(size: Inert) -> Shape:
    return checked_shape(size.args[0])


def _torch_dtype(properties: Inert) -> Any:
    dtype = properties.attributes.get("dtype") or properties.state[0]
    return file_dtype(dtype.name.removeprefix("torch."))


def _object_entries(blob: _Blob, budget: Budget, name: str) -> Entries:
    """What `torch.save` made of an object, such as a number or a tuple of tensors."""
    with reading(blob.file):
        kind = signature_of(blob.span)
        if kind == "zip":
            entries = read_torch(members(blob.span), budget, name)
        elif kind == "pickle":
            entries = read_pickle(blob.span, budget, name)
        else:
            entries = {name: Skipped("bytes that are no tensor")}
        require_elements((e for e in entries.values() if isinstance(e, Stored)), budget.size)
    return entries


def _blob_entries(file: Path, offset: int) -> Entries:
    return read_safetensors(Span.of(file).part(offset)).entries


def _load_chunk(blob: _Blob, name: str, blob_entries: Callable[[Path, int], Entries]) -> Array:
    """A blob is a `torch.save` file, or else starts the safetensors file of all that rank's."""
    file, span = blob
    with reading(file):
        if signature_of(span) == "zip":
            tensor = read_torch(members(span), Budget(span.length))[UNNAMED]
        else:
            tensor = blob_entries(file, span.offset)[name]
        if not isinstance(tensor, Stored):
            raise DumpError(f"a chunk of {name!r} is {tensor.why}")
        require_elements([tensor], span.length)
        return tensor.load()


def _hugging_face(folder: Path, shards: dict[Path, int]) -> Checkpoint:
    """`HuggingFaceStorageWriter(save_distributed=True)`. It counts the ranks from 1."""
    checkpoint = Checkpoint(folder, _size(shards), has_shapes=False)
    for path, number in shards.items():
        rank = max(number - 1, 0)
        checkpoint.writers.add(rank)
        with reading(path):
            span = Span.of(path)
            entries, _, metadata = read_safetensors(span)
            places = parse_json(metadata["DCP_SHARDING_INFO"], span.length)
            for name, entry in entries.items():
                if isinstance(entry, Skipped):
                    checkpoint.add(name, entry)
                    continue
                start = checked_shape(places[name]["saved_offsets"])
                chunk = Chunk(rank, start, entry.shape)
                checkpoint.add(name, Piece(chunk, None, entry.dtype, entry.load))
    return checkpoint


def _paddle(folder: Path, metadata_file: Path) -> Checkpoint:
    """Each rank's file is a state_dict of its pieces, under the names of the whole tensors."""
    writers = _numbered(folder, _PADDLE_DATA)
    checkpoint = Checkpoint(folder, _size([*writers, metadata_file]))
    budget, read = Budget(checkpoint.size), cache(lambda name: read_file(_data_file(folder, name)))
    metadata = _metadata(metadata_file, budget)
    boxes: dict[object, dict[str, Any]] = {}
    for name, entries in metadata["state_dict_metadata"].items():
        budget.spend_entries(len(entries))
        boxes |= {(name, *_paddle_place(box.attributes)): box.attributes for box in entries}
    for key, file_name in metadata["storage_metadata"].items():
        index = key.args.attributes
        name, (start, flat) = _name(index["tensor_key"]), _paddle_place(index)
        box, file = boxes[name, start, flat], read(_name(file_name))
        rank, dtype = writers.get(file.path, 0), file_dtype(_name(box["dtype"]).lower())
        if isinstance(dtype, Skipped):
            checkpoint.add(name, dtype)
            continue
        if name not in file.tensors:
            raise DumpError(
                f"{file.path.name} lacks {name!r}, so the metadata is of another save: Paddle "
                "keeps the old one when it saves to the same folder again"
            )
        chunk = Chunk(rank, start, checked_shape(box["local_shape"]))
        whole = None if box.get("global_shape") is None else checked_shape(box["global_shape"])
        checkpoint.add(name, Piece(chunk, whole, dtype, file.tensors[name].load, flat))
    return checkpoint


def _paddle_place(fields: dict[str, Any]) -> tuple[Shape, range | None]:
    ends = fields.get("flattened_range")
    return checked_shape(fields["global_offset"]), ends and range(*checked_shape(ends))
