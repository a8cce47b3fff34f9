"""Write a dump folder: the very input of `simmesh check`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from simmesh.formats.layout_file import format_layout_file
from simmesh.formats.output import write_output
from simmesh.formats.safetensors import write_safetensors
from simmesh.formats.stored import Array, Origin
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
    says what each tensor was to the run.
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
    write_safetensors(folder / "reference.safetensors", references, routes=routes, origins=origins)
    for rank in mesh.ranks:
        arrays = {name: held[rank] for name, held in pieces.items() if rank in held}
        write_safetensors(folder / "ranks" / f"rank{rank}.safetensors", arrays, origins=origins)
    for path in (folder / "ranks").glob("rank*.safetensors"):  # of an earlier, larger mesh
        number = path.stem.removeprefix("rank")
        if number.isdecimal() and int(number) not in mesh:
            path.unlink()
    write_output(folder / "layout.toml", format_layout_file(mesh, spelled))
