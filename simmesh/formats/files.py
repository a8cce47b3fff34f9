"""Open one file of any known format. Its content decides the format, not its suffix."""

import re
from dataclasses import replace
from pathlib import Path

from simmesh.formats.limits import Budget, require_elements
from simmesh.formats.npy import read_npy, read_npz
from simmesh.formats.paddle import BINARY_SIGNATURE, read_binary
from simmesh.formats.pickled import read_pickle
from simmesh.formats.pytorch import read_torch
from simmesh.formats.safetensors import read_safetensors
from simmesh.formats.spans import Span, members
from simmesh.formats.stored import Array, DumpError, Entries, Stored, TensorFile, file_of, reading

FORMATS = "safetensors, .npy, .npz, pickles, torch.save, paddle.save and distributed checkpoints"

_SIGNATURES = {
    "safetensors": rb".{5}\0\0\0\{",
    "npy": rb"\x93NUMPY",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "paddle": re.escape(BINARY_SIGNATURE) + rb".\0\0\0\x08",
    # Protocols 0 and 1 have no signature, and start with a class, a dict or a list.
    "pickle": rb"\x80[\x02-\x05]|\(*c[\w.]+\n\w+\n|\(+[dl]p\d|\(*[}\]]q",
}
_FOREIGN = {
    b"version https://git-lfs": "it is a Git LFS pointer: run `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip: unpack it",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd: unpack it",
    b"\xfd7zXZ": "it is compressed with xz: unpack it",
    b"BZh": "it is compressed with bzip2: unpack it",
    b"\x89HDF": "it is an HDF5 file",
    b"GGUF": "it is a GGUF file",
}


def signature_of(span: Span) -> str | None:
    """The kind of tensor file that these bytes begin like."""
    head = span.head(200)
    known = (kind for kind, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(known, None)


def format_of(path: Path) -> str | None:
    """As `signature_of`. A .safetensors whose length is damaged is still one."""
    span = Span.of(path)
    damaged = path.suffix == ".safetensors" and span.head(9)[8:] == b"{"
    return signature_of(span) or ("safetensors" if damaged else None)


def read_file(path: Path) -> TensorFile:
    """The tensors of one file, with bfloat16 as its bits."""
    with reading(path):
        if not path.is_file():
            link = path.is_symlink() and not path.exists()
            raise DumpError("it is a link to nothing" if link else "it is not a regular file")
        span, kind = Span.of(path), format_of(path)
        if kind == "safetensors":
            entries, notes, _ = read_safetensors(span)
            file = replace(
                file_of(path, entries, notes.order is not None), routes=dict(notes.routes)
            )
        else:
            file = file_of(path, _entries(path, span, kind))
        require_elements(file.tensors.values(), span.length)
    return replace(file, tensors={name: blaming(path, t) for name, t in file.tensors.items()})


def _entries(path: Path, span: Span, kind: str | None) -> Entries:
    budget = Budget(span.length)
    if kind == "npy":
        return read_npy(span, budget)
    if kind == "paddle":
        return read_binary(span)
    if kind == "pickle":
        return read_pickle(span, budget, paddle=path.suffix.startswith((".pd", ".distcp")))
    if kind == "zip":
        files = members(span)
        if any(name.endswith("/data.pkl") for name in files):
            return read_torch(files, budget)
        if not files or any(name.endswith(".npy") for name in files):
            return read_npz(files, budget)
        raise DumpError("it is not a tensor file: it is a zip of other files, so unpack it")
    head = span.head(32)
    if len(head) < 9:
        raise DumpError("it is empty or truncated: write it again")
    what = "".join(f": {what}" for start, what in _FOREIGN.items() if head.startswith(start))
    raise DumpError(f"it is not a tensor file{what}. simmesh reads {FORMATS}.")


def blaming(path: Path, tensor: Stored) -> Stored:
    """The tensor, with `path` named in any error that comes when it is loaded."""

    def load() -> Array:
        with reading(path):
            return tensor.load()

    return replace(tensor, load=load)
