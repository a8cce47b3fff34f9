"""safetensors: an 8-byte length, a JSON header, then the raw tensors."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.formats.output import write_output
from simmesh.formats.stored import (
    Array,
    Claim,
    DumpError,
    Origin,
    Stored,
    TensorFile,
    checked_shape,
    dtype_named,
    from_bytes,
    in_memory,
    read_flat,
    require_bytes,
)

FORMAT = 2  # of the notes that simmesh keeps in the header's metadata

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "C64": "complex64",
    "C128": "complex128",  # our addition: the format has no code for it
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read_safetensors(path: Path) -> TensorFile:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise DumpError(f"it is truncated: the header claims {start} bytes of {size}")
        header = json.loads(file.read(start - 8))
    notes = _notes(header.pop("__metadata__", None) or {})
    tensors = {name: _entry(path, name, entry, start, size) for name, entry in header.items()}
    for name, claim in notes.get("claims", {}).items():
        if name in tensors:
            fields = {key: value and tuple(value) for key, value in claim.items()}
            tensors[name] = replace(tensors[name], claim=Claim(**fields))
    for name, origin in notes.get("origins", {}).items():  # format 1 has none
        if name in tensors:
            tensors[name] = replace(tensors[name], origin=Origin(**origin))
    # Other writers sort the header, so only our own list gives the execution order.
    in_order = {name: tensors[name] for name in notes.get("order", ()) if name in tensors}
    return TensorFile(path, in_order | tensors, "order" in notes, dict(notes.get("routes", {})))


def _notes(metadata: dict[str, str]) -> dict[str, Any]:
    notes: dict[str, Any] = json.loads(metadata.get("simmesh", "{}"))
    if notes.get("format", FORMAT) > FORMAT:
        raise DumpError(
            f"it has dump format {notes['format']} and this simmesh reads up to {FORMAT}: "
            "upgrade simmesh"
        )
    return notes


def _entry(path: Path, name: str, entry: dict[str, Any], start: int, size: int) -> Stored:
    if entry["dtype"] not in _DTYPES:
        raise DumpError(f"{name!r} has the dtype {entry['dtype']}, which simmesh does not read")
    dtype, shape = dtype_named(_DTYPES[entry["dtype"]]), checked_shape(entry["shape"])
    begin, end = checked_shape(entry["data_offsets"])
    require_bytes(repr(name), shape, dtype, end - begin)
    if start + end > size:
        raise DumpError(f"it is truncated: {name!r} ends at byte {start + end} of {size}")
    read = partial(read_flat, path, start + begin, math.prod(shape), dtype)
    return from_bytes(read, shape, dtype)


def write_safetensors(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Array | Stored],
    claims: Mapping[str, Claim] | None = None,
    routes: Mapping[str, str] | None = None,
    origins: Mapping[str, Origin] | None = None,
) -> None:
    """Write the arrays atomically, noting their order in the metadata."""
    notes = {
        "format": FORMAT,
        "order": list(arrays),
        "claims": {name: asdict(claim) for name, claim in (claims or {}).items()},
        "routes": dict(routes or {}),
        "origins": {name: asdict(origin) for name, origin in (origins or {}).items()},
    }
    header: dict[str, Any] = {"__metadata__": {"simmesh": json.dumps(notes)}}
    # Widest items first keeps every tensor aligned, for readers that map the file.
    stored = {
        k: v if isinstance(v, Stored) else in_memory(np.asarray(v)) for k, v in arrays.items()
    }
    ordered = sorted(stored.items(), key=lambda x: -x[1].dtype.itemsize)
    offset = 0
    for name, array in ordered:
        if array.dtype.name not in _CODES or name == "__metadata__":
            raise DumpError(f"safetensors cannot store {name!r} ({array.dtype}): cast or rename it")
        size = math.prod(array.shape) * array.dtype.itemsize
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [offset, offset + size],
        }
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    def parts() -> Iterable[bytes]:
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in ordered:
            array = tensor.load()
            yield (array if array.dtype.isnative else array.byteswap()).tobytes()

    write_output(path, parts())


def write_atomically(path: Path, parts: Iterable[bytes]) -> None:
    write_output(path, parts)
