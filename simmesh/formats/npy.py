"""NumPy's .npy and .npz."""

import math
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from simmesh.formats.stored import (
    UNNAMED,
    Array,
    DumpError,
    Shape,
    Stored,
    TensorFile,
    checked_shape,
    dtype_named,
    from_bytes,
    read_flat,
    require_bytes,
)


def read_npy(path: Path) -> TensorFile:
    with path.open("rb") as file:
        shape, fortran, dtype = _header(file, "the array")
        start = file.tell()
    require_bytes("the array", shape, dtype, path.stat().st_size - start)
    read = partial(read_flat, path, start, math.prod(shape), dtype)
    return TensorFile(path, {UNNAMED: from_bytes(read, shape, dtype, fortran)})


def read_npz(path: Path, archive: zipfile.ZipFile) -> TensorFile:
    tensors: dict[str, Stored] = {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as file:
            shape, fortran, dtype = _header(file, repr(name))
            start = file.tell()
        if dtype.kind in "SU":  # a note beside the tensors
            continue
        require_bytes(repr(name), shape, dtype, member.file_size - start)
        read = partial(read_member, path, 0, member, start, math.prod(shape), dtype)
        tensors[name] = from_bytes(read, shape, dtype, fortran)
    return TensorFile(path, tensors)


def read_member(
    path: Path, base: int, member: zipfile.ZipInfo, skip: int, count: int, dtype: np.dtype[Any]
) -> Array:
    """`count` items, `skip` bytes into a member of the zip that starts at byte `base`.

    zipfile would parse the archive's whole directory again for every tensor.
    """
    at = base + member.header_offset
    name_and_extra = read_flat(path, at + 26, 2, np.dtype("<u2"))
    start = at + 30 + int(name_and_extra.sum())
    if member.compress_type == zipfile.ZIP_STORED:
        return read_flat(path, start + skip, count, dtype)
    try:
        packed = read_flat(path, start, member.compress_size, np.dtype(np.uint8))
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed.data, member.file_size)
        if zlib.crc32(data) != member.CRC:
            raise zlib.error("wrong checksum")
    except zlib.error as error:
        raise DumpError(
            f"{path}: {member.filename} is damaged ({error}). Write it again."
        ) from None
    return np.frombuffer(data, np.uint8, count * dtype.itemsize, skip).view(dtype)


def _header(file: IO[bytes], what: str) -> tuple[Shape, bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.str == "|V2" and dtype.names is None:
        dtype = dtype_named("bfloat16")  # NumPy saves it as two nameless bytes
    elif dtype.kind not in "biufcSU":
        raise DumpError(f"{what} has the dtype {dtype}, which is not a number: use safetensors")
    return checked_shape(shape), fortran, dtype
