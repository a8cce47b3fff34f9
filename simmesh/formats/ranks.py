"""Find and open what each rank of a parallel run saved."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from pathlib import Path

from simmesh.formats.checkpoint_formats import is_checkpoint, read_checkpoint
from simmesh.formats.dtensor import with_whole_norms
from simmesh.formats.files import format_of
from simmesh.formats.folders import (
    Parts,
    has_tensor_suffix,
    is_foreign,
    is_hidden,
    merged,
    names_clash,
    read_parts,
    read_tensors,
    stray,
    tensor_files,
    whole_checkpoint,
    with_numbers,
)
from simmesh.formats.stored import UNNAMED, DumpError, RankFiles, TensorFile
from simmesh.formats.trainers import RANK, files_by_position, is_whole_model, newest_save
from simmesh.layout import ProcessMesh

_NOTES = re.compile(r"\.(txt|log|out|err|md|jsonl?|toml|ya?ml|csv|html|py|sh|tmp)", re.IGNORECASE)


def read_ranks(
    folder: Path, mesh: ProcessMesh | None = None, besides: Path | None = None, widen: bool = False
) -> RankFiles:
    """What each rank saved in `folder`, leaving out the file `besides`.

    mesh: the ranks that must all be there, and no others.
    widen: as in `read_tensors`.
    """
    if not folder.is_dir():
        raise DumpError(f"{folder}: not a folder. Give the one that holds a file for each rank.")
    # Were the reference among the model's files, it would be compared with itself.
    if is_whole_model(folder) and not (besides and _same_file(besides.parent, folder)):
        return RankFiles({0: read_tensors(folder, widen)}, whole=True)
    folder = newest_save(folder)
    if is_checkpoint(folder):
        checkpoint = read_checkpoint(folder)
        # A rank may have had nothing to write, but only the whole shapes can tell that from a loss.
        _require_ranks(folder, checkpoint.writers, mesh, every=not checkpoint.has_shapes)
        file = whole_checkpoint(checkpoint)
        if not checkpoint.disputed:
            return RankFiles({0: with_numbers(file, widen)}, whole=True)
        files = {rank: whole_checkpoint(checkpoint, rank) for rank in sorted(checkpoint.writers)}
    else:
        files = _read_each(folder, mesh, besides)
    return RankFiles(with_whole_norms({r: with_numbers(f, widen) for r, f in files.items()}))


def _same_file(a: Path, b: Path) -> bool:
    return os.path.realpath(a) == os.path.realpath(b)  # Path.resolve fails on a loop of links


def _both(paths: list[Path], rank: int) -> DumpError:
    return DumpError(f"{paths[0]} and {paths[1]} are both rank {rank}: keep one in this folder")


def _require_ranks(
    folder: Path, found: Collection[int], mesh: ProcessMesh | None, every: bool = True
) -> None:
    if mesh is None:
        return
    if every and (absent := sorted(set(mesh.ranks).difference(found))):
        raise DumpError(
            f"{folder}: the mesh {mesh} has {mesh.size} ranks, but the file of "
            f"{_listing(absent)} is missing. Dump every rank, or correct the mesh."
        )
    if surplus := sorted(set(found).difference(mesh.ranks)):
        raise DumpError(
            f"{folder}: there are files for {len(found)} ranks, but the mesh {mesh} has "
            f"{mesh.size} and lacks {_listing(surplus)}. Correct the mesh, or remove old files."
        )


def _listing(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _pattern(path: Path) -> str:
    """Equal for the names that one line of code gave to the ranks' files."""
    return re.sub(r"\d+", "#", path.name)


def _files_by_rank(
    folder: Path, mesh: ProcessMesh | None, besides: Path | None
) -> tuple[dict[int, list[Path]], list[Path]]:
    """Each rank's files or folders, and the strays: tensor files that only look like a rank's."""
    paths = _numbered_paths(folder, besides)
    paths = [path for path in paths if RANK.search(path.name)] or paths
    # A copy such as rank0.pt.bak loses against files with a tensor file's suffix.
    candidates = [path for path in paths if path.is_dir() or has_tensor_suffix(path)] or paths
    counts = Counter(map(_pattern, candidates))
    most = max(counts.values())
    commonest = [path for path in candidates if counts[_pattern(path)] == most]
    found: dict[int, list[Path]] = {}
    for path, rank in _rank_numbers(commonest).items():
        found.setdefault(rank, []).append(path)
    # A name of another pattern fills a gap: ranks may differ in their format, or name their host.
    for path in candidates:
        if counts[_pattern(path)] == most or not (label := RANK.search(path.name)):
            continue
        if (rank := int(label[1])) not in found:
            if mesh is None or rank in mesh:
                found[rank] = [path]
        elif found[rank][0] not in commonest or _is_copy(found[rank][0], of=path):
            raise _both([path, *found[rank]], rank)
    used = {path for own in found.values() for path in own}
    return dict(sorted(found.items())), [path for path in paths if path not in used]


def _is_copy(path: Path, of: Path) -> bool:
    """As rank0_old.pt is of rank0.pt. Old files must not stand in for a run that lost a rank."""
    return path.stem != of.stem and path.stem.startswith(of.stem)


def _numbered_paths(folder: Path, besides: Path | None) -> list[Path]:
    paths = [
        path
        for path in sorted(folder.iterdir())
        if re.search(r"\d", path.name)
        and not is_hidden(path)
        and not (besides and _same_file(path, besides))
        and _may_hold_tensors(path)
    ]
    if not paths:
        raise DumpError(f"{folder}: no rank files here. Name them rank0.pt, rank1.pt and so on.")
    if all(re.fullmatch(r"checkpoint-\d+|global_step\d+|iter_\d+", path.name) for path in paths):
        raise DumpError(
            f"{folder}: it holds checkpoints, not ranks. Give one, such as {paths[-1]}."
        )
    return paths


def _may_hold_tensors(path: Path) -> bool:
    if path.is_dir():
        return is_checkpoint(path) or any(tensor_files(path))
    if has_tensor_suffix(path):
        return not is_foreign(path)
    if _NOTES.fullmatch(path.suffix) or not path.is_file():
        return False
    return format_of(path) is not None or not (path.suffix or path.stat().st_size)


def _rank_numbers(paths: list[Path]) -> dict[Path, int]:
    """The number after "rank", or else the one number that varies between the names."""
    labelled = {path: RANK.findall(path.name) for path in paths}
    if all(len(found) == 1 for found in labelled.values()):
        return {path: int(found[0]) for path, found in labelled.items()}
    numbers = [[int(n) for n in re.findall(r"\d+", path.name)] for path in paths]
    varying = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    if len(varying) > 1 or len({len(row) for row in numbers}) > 1:
        raise DumpError(
            f"{paths[0].parent}: cannot tell which number is the rank in {paths[0].name} and "
            f"{paths[-1].name}. Name them by global rank: rank0, rank1 and so on."
        )
    return dict(zip(paths, varying[0] if varying else [min(r) for r in numbers], strict=True))


def _read_each(
    folder: Path, mesh: ProcessMesh | None, besides: Path | None
) -> dict[int, TensorFile]:
    """Each rank's files as one, under names that do not depend on what else lies beside them."""
    read = cache(read_parts)
    if by_position := files_by_position(folder, mesh):
        parts = {rank: _parts_of(own, read) for rank, own in by_position.items()}
        paths = {rank: list(own.values()) for rank, own in by_position.items()}
        strays = list[Path]()
    else:
        paths, strays = _files_by_rank(folder, mesh, besides)
        _require_ranks(folder, paths, mesh)
        parts = {}
        for rank, own in paths.items():
            stems = {_pattern(path): path for path in own}
            parts[rank] = _parts_of(stems, read)
            if len(own) > 1 and (len(stems) < len(own) or names_clash(parts[rank].values())):
                raise _both(own, rank)
    _drop_extra_copies(list(parts.values()))
    prefixed = any(names_clash(own.values()) for own in parts.values())
    unused = dict.fromkeys((path.name for path in strays), "a file that is not named like the rest")
    files = {}
    for rank, held in parts.items():
        file = merged(paths[rank][0] if len(paths[rank]) == 1 else folder, held, prefixed)
        files[rank] = replace(file, skipped=file.skipped | unused)
    return files


def _parts_of(paths: dict[str, Path], read: Callable[[Path], Parts]) -> Parts:
    if len(paths) == 1:
        return dict(read(*paths.values()))
    return {
        f"{stem}.{inner}" if inner else stem: file
        for stem, path in paths.items()
        for inner, file in read(path).items()
    }


def _drop_extra_copies(ranks: list[Parts]) -> None:
    """A file that only some ranks have is a stray if it repeats names of those that all have."""
    everywhere = set.intersection(*({s for s in parts if parts[s].tensors} for parts in ranks))
    for parts in ranks:
        usual = {name for stem in everywhere for name in parts[stem].tensors} - {UNNAMED}
        for stem, file in parts.items():
            if stem not in everywhere and not usual.isdisjoint(file.tensors):
                parts[stem] = stray(file.path, "a file that other ranks lack, of the same tensors")
