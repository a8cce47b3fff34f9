"""Open a file, a checkpoint, or a folder of these as if it were one file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from simmesh.formats.checkpoint import Checkpoint
from simmesh.formats.checkpoint_formats import is_checkpoint, read_checkpoint
from simmesh.formats.dtypes import as_numbers
from simmesh.formats.files import FORMATS, format_of, read_file
from simmesh.formats.limits import NESTING
from simmesh.formats.stored import UNNAMED, DumpError, TensorFile, reading
from simmesh.formats.trainers import (
    is_whole_model,
    newest_save,
    require_shards,
    why_unused,
    without_bookkeeping,
)

# A file with one of the first suffixes must be ours, so one that is not is damaged. Other programs
# use the second ones too.
_OUR_SUFFIXES = re.compile(r"\.(safetensors|np[yz]|pt|pdparams|pdopt|pdtensors?)", re.IGNORECASE)
_SHARED_SUFFIXES = re.compile(r"\.(pth|bin|ckpt|pkl|pickle|pd(?!f$|b$)\w+)", re.IGNORECASE)

_DISPUTED = "a tensor of which the ranks saved different copies"

# The files of a folder, by the name that each lends to its tensors where they need one.
Parts = dict[str, TensorFile]


def read_tensors(path: str | os.PathLike[str], widen: bool = False) -> TensorFile:
    """List the tensors of the file or folder at `path`. Each is read when it is loaded.

    widen: load bfloat16 as float32, which is exact and needs no ml_dtypes.
    """
    path = Path(path)
    if not path.exists() and not path.is_symlink():
        raise DumpError(f"{path}: no such file or folder")
    parts = read_parts(newest_save(path) if path.is_dir() and not is_whole_model(path) else path)
    return with_numbers(merged(path, parts, names_clash(parts.values())), widen)


def with_numbers(file: TensorFile, widen: bool) -> TensorFile:
    return replace(file, tensors={name: as_numbers(t, widen) for name, t in file.tensors.items()})


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__")


def has_tensor_suffix(path: Path) -> bool:
    return bool(_OUR_SUFFIXES.fullmatch(path.suffix) or _SHARED_SUFFIXES.fullmatch(path.suffix))


def is_foreign(path: Path) -> bool:
    """Whether a file is some other program's, rather than a tensor file, sound or damaged."""
    if _OUR_SUFFIXES.fullmatch(path.suffix) or not path.is_file() or format_of(path):
        return False
    with path.open("rb") as file:
        return not re.match(rb"version https://git-lfs|\0*$", file.read(64))


def read_parts(path: Path) -> Parts:
    """The tensor files at `path` or under it. A file or a checkpoint by itself is named ""."""
    if not path.is_dir():
        return {"": without_bookkeeping(read_file(path))}
    if is_checkpoint(path):
        return {"": whole_checkpoint(read_checkpoint(path))}
    with reading(path):
        found = list(tensor_files(path))
    if is_whole_model(path):
        require_shards(path)
    parts: Parts = {}
    targets = {os.path.realpath(file) for file in found if not file.is_symlink()}
    for file in found:
        relative = file.relative_to(path)
        stem = ".".join((relative if file.is_dir() else relative.with_suffix("")).parts)
        stem = stem if stem not in parts else ".".join(relative.parts)
        if file.is_symlink() and os.path.realpath(file) in targets:  # as latest.pt is
            continue
        if why := why_unused(file):
            parts[stem] = stray(file, why)
        elif is_foreign(file):
            parts[stem] = stray(file, "a file of some other program")
        else:
            parts[stem] = read_parts(file)[""]
    if not parts:
        raise DumpError(f"{path}: no tensor files here. simmesh reads {FORMATS}.")
    return parts


def tensor_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    """The files under `folder` by name, and the folders that count as one, such as checkpoints."""
    NESTING.require(depth)
    for path in sorted(folder.iterdir()):
        if is_hidden(path):
            continue
        if not path.is_dir():
            if has_tensor_suffix(path):
                yield path
        elif is_checkpoint(path) or why_unused(path):
            yield path
        elif not path.is_symlink():
            yield from tensor_files(path, depth + 1)


def stray(path: Path, why: str) -> TensorFile:
    """A file that is not read, and says so."""
    return TensorFile(path, {}, skipped={path.name: why})


def whole_checkpoint(checkpoint: Checkpoint, rank: int | None = None) -> TensorFile:
    """A checkpoint as one file: as `rank` saw it, or else with only what all ranks agree on."""
    file = checkpoint.whole(rank)
    if rank is None:
        disputed = dict.fromkeys(checkpoint.disputed, _DISPUTED)
        tensors = {name: tensor for name, tensor in file.tensors.items() if name not in disputed}
        file = replace(file, tensors=tensors, skipped=file.skipped | disputed)
    common = checkpoint.folder / "common.pt"  # where Megatron keeps what is not sharded
    if not common.is_file():
        return file
    parts = {"": without_bookkeeping(replace(file, path=common)), "common": read_parts(common)[""]}
    return merged(file.path, parts, False)


def names_clash(files: Iterable[TensorFile]) -> bool:
    """Whether two files hold the same name, as step1.pt and step2.pt would."""
    names = [name for file in files for name in file.tensors if name != UNNAMED]
    return len(set(names)) < len(names)


def merged(path: Path, parts: Mapping[str, TensorFile], prefixed: bool) -> TensorFile:
    """The parts as one file. A bare tensor gets its part's name; if `prefixed`, all start so."""
    if list(parts) == [""]:
        return replace(parts[""], path=path)
    held = [file for file in parts.values() if file.tensors]
    whole = TensorFile(path, {}, ordered=len(held) == 1 and held[0].ordered)
    for stem, file in parts.items():
        renamed = partial(_renamed, stem, prefixed)
        for name, tensor in file.tensors.items():
            if renamed(name) in whole.tensors:
                raise DumpError(f"{file.path}: another file in {path} also holds {renamed(name)!r}")
            if (origin := tensor.origin) and origin.of:
                tensor = replace(tensor, origin=replace(origin, of=renamed(origin.of)))
            whole.tensors[renamed(name)] = tensor
        whole.routes.update({renamed(ids): renamed(to) for ids, to in file.routes.items()})
        for name, why in file.skipped.items():
            whole.skipped[renamed(name) if name != file.path.name else name] = why
    return whole


def _renamed(stem: str, prefixed: bool, name: str) -> str:
    if stem and name == UNNAMED:
        return stem
    return f"{stem}.{name}" if stem and prefixed else name
