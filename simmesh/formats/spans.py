"""Stretches of bytes that stay in their file until they are needed, zip members among them."""

import io
import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from simmesh.formats.limits import UNPACKED
from simmesh.formats.stored import Array, DumpError, Shape, Stored


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes of a file, or in memory. Pickle's protocol 2 spells bytes as Latin-1 text."""

    source: Path | bytes | str
    offset: int
    length: int

    @classmethod
    def of(cls, source: Path | bytes | str) -> Self:
        return cls(source, 0, source.stat().st_size if isinstance(source, Path) else len(source))

    def part(self, offset: int, length: int | None = None) -> "Span":
        """`length` bytes from `offset`, or all that follow it."""
        end = max(self.length, offset) if length is None else offset + length
        if not 0 <= offset <= end <= self.length:
            raise DumpError(
                f"it is truncated: a part ends at byte {end} of {self.length}. Write it again."
            )
        return Span(self.source, self.offset + offset, end - offset)

    def head(self, most: int) -> bytes:
        return self.part(0, min(most, self.length)).read()

    def open(self) -> IO[bytes]:
        """The source, at this span's start. It does not end where the span does."""
        source = self.source.encode("latin1") if isinstance(self.source, str) else self.source
        file = source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        file.seek(self.offset)
        return file

    def read(self) -> bytes:
        with self.open() as file:
            return file.read(self.length)

    def items(self, dtype: np.dtype[Any]) -> Array:
        """The bytes as a flat array. Read, not mapped, so that memory comes back at once."""
        data = np.empty(self.length, np.uint8)
        file: Any
        with self.open() as file:
            if file.readinto(data) != self.length:
                raise DumpError("it is truncated: it ends inside a tensor. Write it again.")
        return data.view(dtype)


@dataclass(frozen=True, slots=True)
class Member:
    """A file in a zip archive. zipfile would parse the whole directory again for each tensor."""

    archive: Span
    info: zipfile.ZipInfo

    @property
    def length(self) -> int:
        return self.info.file_size

    def part(self, offset: int, length: int) -> Span:
        """As `Span.part`. A compressed member is unpacked up to the part's end."""
        info = self.info
        name_and_extra = self.archive.part(info.header_offset + 26, 4).items(np.dtype("<u2"))
        start = info.header_offset + 30 + int(name_and_extra.sum())
        packed = self.archive.part(start, info.compress_size)
        if info.compress_type == zipfile.ZIP_STORED:
            return packed.part(offset, length)
        end = max(offset + length, 1)  # zlib takes 0 for no end
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed.head(2 * end + 2**16), end)
        if len(data) == self.length:
            self._verify(data)
        return Span.of(data).part(offset, length)

    def unpack(self) -> Span:
        """A member that must be parsed whole, such as a pickle."""
        UNPACKED.require(self.length, self.archive.length)
        whole = self.part(0, self.length)
        if self.info.compress_type == zipfile.ZIP_STORED:
            self._verify(whole.read())
        return whole

    def _verify(self, data: bytes) -> None:
        if self.info.CRC not in (0, zlib.crc32(data)):  # torch can leave checksums at 0
            raise DumpError(
                f"its {self.info.filename} is damaged (wrong checksum). Write it again."
            )


def members(archive: Span) -> dict[str, Member]:
    """The files of a zip archive, by name."""
    whole = isinstance(archive.source, Path) and archive == Span.of(archive.source)
    with archive.open() if whole else io.BytesIO(archive.read()) as file:
        infos = [info for info in zipfile.ZipFile(file).infolist() if not info.is_dir()]
    for info in infos:
        if (
            info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            or info.flag_bits & 1
        ):
            raise DumpError("it is encrypted, or compressed by other than deflate: zip it anew")
    return {info.filename: Member(archive, info) for info in infos}


def dense(
    data: Span | Member, shape: Shape, dtype: np.dtype[Any], fortran: bool = False, start: int = 0
) -> Stored:
    """The tensor whose items, of any byte order, fill `data` from byte `start` to its end."""
    needed, held = math.prod(shape) * dtype.itemsize, data.length - start
    if needed != held:
        state = "truncated" if held < needed else "damaged, or was appended to"
        raise DumpError(f"it is {state}: a tensor {shape} claims {needed} bytes but holds {held}")
    native = dtype if dtype.isnative else dtype.newbyteorder("=")

    def load() -> Array:
        flat = data.part(start, needed).items(dtype)
        return flat.reshape(shape, order="F" if fortran else "C").astype(native, copy=False)

    return Stored(shape, native, load)
