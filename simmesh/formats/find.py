"""Open a file or folder of any known format, and find each rank's dump by its name."""

import os
import re
import zipfile
from pathlib import Path

from simmesh.formats.checkpoint import checkpoint_ranks, is_checkpoint, read_checkpoint
from simmesh.formats.npy import read_npy, read_npz
from simmesh.formats.pickled import read_pickle
from simmesh.formats.pytorch import read_torch
from simmesh.formats.safetensors import read_safetensors
from simmesh.formats.stored import UNNAMED, DumpError, RankFiles, TensorFile
from simmesh.layout import ProcessMesh

_SUFFIXES = re.compile(r"\.(safetensors|np[yz]|pth?|bin|ckpt|pkl|pickle|pd\w+)", re.IGNORECASE)
_NOTES = re.compile(r"\.(txt|log|out|err|md|jsonl?|toml|ya?ml|csv|html|py|sh|tmp)", re.IGNORECASE)
_FORMATS = "safetensors, .npy, .npz, torch.save, paddle.save or a PyTorch distributed checkpoint"


def read_tensors(path: str | os.PathLike[str]) -> TensorFile:
    """List the tensors of a file or folder. The content decides the format, not the suffix."""
    path = Path(path)
    if not path.exists():
        raise DumpError(f"{path}: no such file or folder")
    if path.is_dir() and not is_checkpoint(path):
        return _read_folder(path)
    try:
        return read_checkpoint(path) if path.is_dir() else _read_file(path)
    except DumpError as error:
        raise DumpError(f"{path}: {error}") from None
    except OSError:
        raise
    except Exception as error:  # a damaged file can trip a parser in any way
        raise DumpError(
            f"{path}: it is truncated or damaged ({type(error).__name__}: {error}). Write it again."
        ) from error


def _read_file(path: Path) -> TensorFile:
    if not path.is_file():
        raise DumpError("it is not a regular file")
    with path.open("rb") as file:
        head = file.read(9)
    if len(head) < 9 and not head.endswith(b"."):  # a pickle can be that short
        raise DumpError("it is empty or truncated: write it again")
    if head[8:] == b"{" and (head[5:8] == bytes(3) or path.suffix == ".safetensors"):
        return read_safetensors(path)
    if head.startswith(b"\x93NUMPY"):
        return read_npy(path)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/data.pkl") for name in archive.namelist()):
                return read_torch(path, archive)
            if all(name.endswith(".npy") for name in archive.namelist()):
                return read_npz(path, archive)
    # Pickle protocols 0 and 1 have no signature.
    if head.startswith(b"\x80") or re.match(rb"c\w+[\n.]|\([dl]p|[}\]]q", head):
        return read_pickle(path)
    raise DumpError(f"it is not a tensor file. simmesh reads {_FORMATS}.")


def _read_folder(folder: Path) -> TensorFile:
    """All the files in a folder as one. A file with a single bare tensor lends it its name."""
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and _SUFFIXES.fullmatch(path.suffix) and not path.name.startswith(".")
    ]
    if not paths:
        raise DumpError(f"{folder}: no tensor files here. simmesh reads {_FORMATS}.")
    files = [read_tensors(path) for path in paths]
    names = [name for file in files for name in file.tensors if name != UNNAMED]
    clash = len(set(names)) < len(names)  # step1.pt and step2.pt, say
    tensors = {}
    for file in files:
        stem = ".".join(file.path.relative_to(folder).with_suffix("").parts)
        for name, tensor in file.tensors.items():
            full = stem if name == UNNAMED else f"{stem}.{name}" if clash else name
            if full in tensors:
                raise DumpError(f"{file.path}: another file in {folder} also holds {full!r}")
            tensors[full] = tensor
    routes = {ids: scores for file in files for ids, scores in file.routes.items()}
    return TensorFile(folder, tensors, len(files) == 1 and files[0].ordered, routes)


def read_ranks(
    folder: Path, mesh: ProcessMesh | None = None, besides: Path | None = None
) -> RankFiles:
    """What each rank of `mesh` saved in `folder`, leaving out the file `besides`."""
    whole = folder.is_dir() and is_checkpoint(folder)
    paths = {0: folder} if whole else find_rank_files(folder, besides)
    found = checkpoint_ranks(folder) if whole else set(paths)
    if mesh and not whole and (absent := sorted(set(mesh.ranks) - found)):
        raise DumpError(
            f"{folder}: the mesh {mesh} has {mesh.size} ranks, but the file of "
            f"{_ranks(absent)} is missing. Dump every rank, or correct the mesh."
        )
    if mesh and (surplus := sorted(found - set(mesh.ranks))):
        raise DumpError(
            f"{folder}: there are files for {len(found)} ranks, but the mesh {mesh} has "
            f"{mesh.size} and lacks {_ranks(surplus)}. Correct the mesh, or remove old files."
        )
    return RankFiles({rank: read_tensors(path) for rank, path in paths.items()}, whole)


def _ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + ", ..." * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


def find_rank_files(folder: Path, besides: Path | None = None) -> dict[int, Path]:
    """Each rank's file or folder: `rank3.pt`, `rank_03/`, `dump.3.npz`, `step7_3_of_8.pt`."""
    if not folder.is_dir():
        raise DumpError(f"{folder}: not a folder. Give the one that holds a file for each rank.")
    paths = [
        path
        for path in sorted(folder.iterdir())
        if re.search(r"\d", path.name)
        and not path.name.startswith(".")
        and not _NOTES.fullmatch(path.suffix)
        and not (besides and path.resolve() == besides.resolve())
    ]
    if not paths:
        raise DumpError(f"{folder}: no rank files here. Name them rank0.pt, rank1.pt and so on.")
    found: dict[int, Path] = {}
    for path, rank in _rank_numbers(paths).items():
        if rank in found:
            raise DumpError(f"{found[rank]} and {path} are both rank {rank}: remove one")
        found[rank] = path
    return dict(sorted(found.items()))


def _rank_numbers(paths: list[Path]) -> dict[Path, int]:
    """The number after "rank", or else the one number that varies between the names."""
    labelled = {path: re.findall(r"rank[-_.= ]?(\d+)", path.name, re.IGNORECASE) for path in paths}
    if any(labelled.values()) and all(len(found) <= 1 for found in labelled.values()):
        return {path: int(found[0]) for path, found in labelled.items() if found}
    numbers = [[int(n) for n in re.findall(r"\d+", path.name)] for path in paths]
    varying = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    if len(varying) > 1 or len({len(row) for row in numbers}) > 1:
        raise DumpError(
            f"{paths[0].parent}: cannot tell which number is the rank in {paths[0].name} and "
            f"{paths[-1].name}. Name them by global rank: rank0, rank1 and so on."
        )
    return dict(zip(paths, varying[0] if varying else [min(r) for r in numbers], strict=True))
