"""The two runs as `check` is given them: paths, files that are open, or values in memory."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.compare.finding import listing
from simmesh.formats import DumpError, RankFiles, TensorFile, read_ranks, read_tensors
from simmesh.formats.dtensor import with_whole_norms
from simmesh.formats.stored import in_memory
from simmesh.layout import ProcessMesh

PathLike = str | os.PathLike[str]
Run = PathLike | TensorFile | Mapping[str, Any]
Ranks = PathLike | Mapping[int, TensorFile | Mapping[str, Any] | None]

# Up to this size bf16 is read as float32, which saves more in imports than it costs in memory.
_SMALL = 1 << 24


def is_small(reference: Run) -> bool:
    is_path = isinstance(reference, str | os.PathLike)
    return is_path and os.path.isfile(reference) and os.path.getsize(reference) < _SMALL  # type: ignore[arg-type]


def open_run(run: Run, what: str, widen: bool) -> TensorFile:
    if isinstance(run, TensorFile):
        return run
    if isinstance(run, str | os.PathLike):
        return read_tensors(run, widen)
    if not isinstance(run, Mapping):
        raise DumpError(
            f"{what} is a {type(run).__name__}: give a path, or a dict of name to array"
        )
    from simmesh.capture.frameworks import snapshot
    from simmesh.tensor import Tensor
    from simmesh.tensor.nested import named_leaves

    tensors, skipped = {}, {}
    for name, value in named_leaves(run):
        value = value.numpy() if isinstance(value, Tensor) else value
        taken = (value, None) if type(value) is np.ndarray else snapshot(value)
        if name in tensors:
            raise DumpError(f"{what} has two values named {name!r}")
        if taken and isinstance(taken[0], np.ndarray) and taken[0].dtype.kind not in "OSUMm":
            tensors[name] = replace(in_memory(taken[0]), claim=taken[1])
        elif value is not None:
            skipped[name] = f"a {type(value).__name__}, which is not an array of numbers"
    return TensorFile(Path(what), tensors, skipped=skipped)


def open_ranks(ranks: Ranks, mesh: ProcessMesh, reference: Run, widen: bool) -> RankFiles:
    if isinstance(ranks, str | os.PathLike):
        besides = Path(reference) if isinstance(reference, str | os.PathLike) else None
        if besides and _same_file(besides, Path(ranks)):
            raise _itself(besides)
        found = read_ranks(Path(ranks), mesh, besides, widen)
        if besides and all(_same_file(besides, file.path) for file in found.files.values()):
            raise _itself(besides)
        return found
    if not isinstance(ranks, Mapping) or not all(isinstance(r, int | np.integer) for r in ranks):
        raise DumpError("give the ranks as a folder, or as a dict of rank to {name: array}")
    if absent := sorted(set(mesh.ranks) - set(ranks)):
        raise DumpError(f"the mesh is {mesh}, but there is no result of {listing('rank', absent)}")
    if surplus := sorted(set(ranks) - set(mesh.ranks)):
        raise DumpError(f"the mesh is {mesh}, and has no place for {listing('rank', surplus)}")
    if all(result is reference for result in ranks.values()):
        raise _itself("the reference")
    files = {
        int(rank): open_run({} if result is None else result, f"rank {rank}'s result", widen)
        for rank, result in sorted(ranks.items(), key=lambda entry: entry[0])
    }
    return RankFiles(with_whole_norms(files))


def _same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def _itself(reference: object) -> DumpError:
    return DumpError(f"{reference} is on both sides, and a run always equals itself: give two runs")
