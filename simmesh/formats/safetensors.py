"""safetensors: an 8-byte length, a JSON header, then the raw tensors."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simmesh.formats.dtypes import file_dtype
from simmesh.formats.limits import ENTRIES, HEADER, NAME, parse_json
from simmesh.formats.notes import Notes, parse_notes
from simmesh.formats.output import write_output
from simmesh.formats.spans import Span, dense
from simmesh.formats.stored import (
    Array,
    Claim,
    DumpError,
    Entries,
    Origin,
    Skipped,
    Stored,
    checked_shape,
    checked_text,
    in_memory,
)

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "complex64": "C64",
}
# Dump format 1 made up a code for complex128.
_DTYPES = {code: name for name, code in _CODES.items()} | {"C128": "complex128"}


class Safetensors(NamedTuple):
    entries: Entries
    notes: Notes
    metadata: dict[str, Any]


def read_safetensors(span: Span) -> Safetensors:
    length = int.from_bytes(span.part(0, 8).read(), "little")
    if 8 + length > span.length:
        raise DumpError(f"it is truncated: the header claims {8 + length} bytes of {span.length}")
    HEADER.require(length)
    header = parse_json(span.part(8, length).read().decode(), span.length)
    ENTRIES.require(len(header), span.length)
    metadata = header.pop("__metadata__", None) or {}
    notes = parse_notes(metadata.get("simmesh", "{}"), span.length)
    data, pairs = span.part(8 + length), set(notes.complex128)
    entries: Entries = {name: Skipped(why) for name, why in notes.skipped.items()}
    for name in dict.fromkeys([*(notes.order or ()), *header]):
        NAME.require(len(name))
        if name in header:
            entry = _entry(data, header[name], name in pairs)
            if isinstance(entry, Stored) and (name in notes.claims or name in notes.origins):
                entry = replace(entry, claim=notes.claims.get(name), origin=notes.origins.get(name))
            entries[name] = entry
    return Safetensors(entries, notes, metadata)


def _entry(data: Span, entry: dict[str, Any], complex128: bool) -> Stored | Skipped:
    shape, (begin, end) = checked_shape(entry["shape"]), checked_shape(entry["data_offsets"])
    own, code = data.part(begin, end - begin), checked_text(entry["dtype"])
    if complex128 and code == "F64":
        return dense(own, shape[:-1], np.dtype(np.complex128))
    dtype = file_dtype(_DTYPES.get(code, code))
    return dtype if isinstance(dtype, Skipped) else dense(own, shape, dtype)


def can_store(dtype: np.dtype[Any]) -> bool:
    """Whether `write_safetensors` takes an array of this `dtype`."""
    return dtype.name in _DTYPES.values()


def write_safetensors(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Array | Stored],
    claims: Mapping[str, Claim] | None = None,
    routes: Mapping[str, str] | None = None,
    origins: Mapping[str, Origin] | None = None,
    skipped: Mapping[str, str] | None = None,
    layout_checksum: int | None = None,
) -> None:
    """Write `arrays` to `path`, loading one at a time, with their order in the notes.

    claims, origins: the placements of some arrays, and what they were to the run.
    routes: for each array of expert ids, the name of its router scores.
    skipped: what could not be recorded, and why.
    layout_checksum: marks a file of `write_dump`, which may then replace it.
    """
    tensors = {
        name: array if isinstance(array, Stored) else in_memory(np.asarray(array))
        for name, array in arrays.items()
    }
    pairs = [name for name, tensor in tensors.items() if tensor.dtype.name == "complex128"]
    notes = Notes(
        list(arrays),
        claims or {},
        routes or {},
        origins or {},
        skipped or {},
        pairs,
        layout_checksum,
    )
    header: dict[str, Any] = {"__metadata__": {"simmesh": notes.to_json()}}
    # Widest items first keeps every tensor aligned, for readers that map the file.
    ordered, offset = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize), 0
    for name, tensor in ordered:
        if not can_store(tensor.dtype) or name == "__metadata__":
            raise DumpError(
                f"safetensors cannot store {name!r} ({tensor.dtype}): cast or rename it"
            )
        code, size = _CODES.get(tensor.dtype.name), math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": code or "F64",
            "shape": tensor.shape if code else (*tensor.shape, 2),
            "data_offsets": [offset, offset + size],
        }
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def parts() -> Iterator[bytes]:
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in ordered:
            array = tensor.load()
            yield (array if array.dtype.isnative else array.byteswap()).tobytes()

    write_output(path, parts())
