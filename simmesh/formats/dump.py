"""Write a dump folder: the very input of `simmesh check`."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from simmesh.formats.layout_file import format_layout_file
from simmesh.formats.output import write_output
from simmesh.formats.safetensors import read_safetensors, write_safetensors
from simmesh.formats.spans import Span
from simmesh.formats.stored import Array, DumpError, Origin, reading
from simmesh.layout import PlacementsLike, ProcessMesh, as_mesh, as_placements, format_placements

__all__ = ["write_dump"]


def write_dump(
    folder: str | os.PathLike[str],
    references: Mapping[str, Array],
    pieces: Mapping[str, Mapping[int, Array]],
    mesh: ProcessMesh | str,
    placements: Mapping[str, PlacementsLike],
    routes: Mapping[str, str] | None = None,
    origins: Mapping[str, Origin] | None = None,
) -> None:
    """Write reference.safetensors, ranks/rank<N>.safetensors and layout.toml.

    `references` gives the execution order. A tensor's `pieces` may be on some ranks only, and its
    `placements` have one entry for each dim of `mesh`; those of a tensor without any are inferred.
    `routes` names the router scores that go with each tensor of expert ids, and `origins`
    says what each tensor was to the run. A file that is in the way and is not from an earlier
    dump is a `DumpError`, and nothing is written.
    """
    folder, mesh = Path(folder), as_mesh(mesh)
    for name, held in pieces.items():
        if strangers := [rank for rank in held if rank not in mesh]:
            raise ValueError(f"{name} has a piece on rank {strangers[0]}, outside of {mesh}")
    # The pieces give their own lengths, so a ragged shard is a plain one here.
    spelled = {
        name: re.sub(r"\[.*?\]", "", format_placements(as_placements(given)))
        for name, given in placements.items()
    }
    layout_text = format_layout_file(mesh, spelled)
    layout_file, reference_file = folder / "layout.toml", folder / "reference.safetensors"
    rank_files = {rank: folder / "ranks" / f"rank{rank}.safetensors" for rank in mesh.ranks}
    _require_own(layout_file, reference_file, rank_files.values())
    for path in (folder / "ranks").glob("rank*.safetensors"):  # of an earlier, larger mesh
        stale = path not in rank_files.values() and _layout_checksum(path) is not None
        if stale and not path.is_symlink():
            path.unlink()
    write = partial(write_safetensors, layout_checksum=zlib.crc32(layout_text.encode()))
    for rank, path in rank_files.items():
        arrays = {name: held[rank] for name, held in pieces.items() if rank in held}
        write(path, arrays, origins=origins)
    write(reference_file, references, routes=routes, origins=origins)
    write_output(layout_file, layout_text)


def _require_own(layout_file: Path, reference_file: Path, rank_files: Iterable[Path]) -> None:
    """Only what an earlier dump wrote, and nobody has edited since, may be replaced."""
    foreign = [
        path
        for path in (reference_file, *rank_files)
        if _has_content(path) and _layout_checksum(path) is None
    ]
    if _has_content(layout_file) and (
        zlib.crc32(layout_file.read_bytes()) != _layout_checksum(reference_file)
    ):
        foreign.append(layout_file)
    if foreign:
        raise DumpError(
            f"the dump would replace {foreign[0]}, which no dump wrote or which was edited since: "
            "choose another folder, or remove that file"
        )


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _layout_checksum(path: Path) -> int | None:
    """What a file of `write_dump` is marked with, and None for any other."""
    with suppress(DumpError), reading(path):
        if path.is_file():
            return read_safetensors(Span.of(path)).notes.layout_checksum
    return None
