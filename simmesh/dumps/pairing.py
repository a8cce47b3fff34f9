"""Line up the files of two runs: which tensor goes with which, in what order, with what layout."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

import numpy as np

from simmesh.compare.finding import listing
from simmesh.compare.roles import gradient_of as is_gradient
from simmesh.compare.tiling import Declared
from simmesh.formats import DumpError, LazyArrays, Stored, find_rank_files, read_tensors
from simmesh.formats.checkpoint import checkpoint_ranks, is_checkpoint
from simmesh.formats.layout_file import LayoutFile, lookup
from simmesh.formats.stored import Array, Claim, TensorFile
from simmesh.layout import Layout, ProcessMesh, R, Shard, as_placements

# What DDP, torch.compile, FSDP, activation checkpointing and Paddle's DataParallel add to names.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_layers"}


@dataclass(frozen=True)
class Pairing:
    """A reference run and a parallel one, both under the reference's names."""

    layout: LayoutFile
    references: dict[str, Stored]  # in execution order, if `ordered`
    held: dict[str, dict[int, Stored]]
    ordered: bool
    routes: dict[str, str]
    ignored: tuple[str, ...]
    checkpoint: bool  # the parallel run is a distributed checkpoint, held whole under rank 0

    def pieces(self, name: str) -> tuple[Mapping[int, Array], Declared]:
        """A tensor's pieces, and its placements by the layout file or else by the stack."""
        mesh, held = self.layout.mesh, self.held.get(name, {})
        declared = lookup(self.layout.placements, name)
        if self.checkpoint and held:
            return _cut_checkpointed(held[0], self.references[name], mesh, declared)
        claim = next((piece.claim for piece in held.values() if piece.claim), None)
        return LazyArrays(held), declared or _on_mesh(claim, mesh, self.references[name])


def pair_files(reference_path: Path, ranks_path: Path, layout: LayoutFile) -> Pairing:
    """Read every header, so that unusable input is refused before any tensor is compared."""
    reference = read_tensors(reference_path)
    checkpoint = ranks_path.is_dir() and is_checkpoint(ranks_path)
    if checkpoint:
        files = {0: read_tensors(ranks_path)}
        _require_ranks(ranks_path, checkpoint_ranks(ranks_path), layout.mesh)
    else:
        paths = find_rank_files(ranks_path, besides=reference_path)
        _require_ranks(ranks_path, set(paths), layout.mesh)
        files = {rank: read_tensors(path) for rank, path in paths.items()}
    names = _Names(reference, layout.rename)
    held: dict[str, dict[int, Stored]] = {}
    routes = dict(reference.routes)
    for rank, file in files.items():
        for theirs, tensor in file.tensors.items():
            if held.setdefault(names[theirs], {}).setdefault(rank, tensor) is not tensor:
                raise DumpError(f"{file.path}: two tensors stand for {names[theirs]!r}: drop one")
        routes |= {names[ids]: names[scores] for ids, scores in file.routes.items()}
    everything = dict.fromkeys([*reference.tensors, *held])
    layout.require_matches(everything)
    ignored = [n for n in everything if any(n == p or fnmatchcase(n, p) for p in layout.ignore)]
    order, ordered = _execution_order(reference, list(files.values()), names)
    skip = set(ignored)
    references = {name: reference.tensors[name] for name in order if name not in skip}
    held = {name: pieces for name, pieces in held.items() if name not in skip}
    if not references.keys() & held.keys():
        raise DumpError(
            f"{reference_path} and {ranks_path} have no tensor in common. The reference has "
            f"{_some(references)}; the ranks have {_some(held)}. "
            "Map a prefix with --rename OLD=NEW."
        )
    return Pairing(
        layout, references, held, ordered, routes | layout.routes, tuple(ignored), checkpoint
    )


def _some(tensors: Mapping[str, object]) -> str:
    return ", ".join(map(repr, islice(tensors, 3))) + ", ..." * (len(tensors) > 3) or "none"


def _require_ranks(folder: Path, found: set[int], mesh: ProcessMesh) -> None:
    absent, surplus = sorted(set(mesh.ranks) - found), sorted(found - set(mesh.ranks))
    if absent:
        raise DumpError(
            f"{folder}: the mesh {mesh} has {mesh.size} ranks, but the file of "
            f"{listing('rank', absent)} is missing. Dump every rank, or correct the mesh."
        )
    if surplus:
        raise DumpError(
            f"{folder}: there are files for {len(found)} ranks, but the mesh {mesh} has "
            f"{mesh.size} and lacks {listing('rank', surplus)}. "
            "Correct the mesh, or remove old files."
        )


class _Names(dict[str, str]):
    """The reference's name for each name on the ranks."""

    def __init__(self, reference: TensorFile, rename: Mapping[str, str]) -> None:
        self.known, self.rename = reference.tensors, rename
        self.bare = {_unwrapped(name): name for name in reference.tensors}

    def __missing__(self, theirs: str) -> str:
        name = theirs
        for old, new in self.rename.items():  # at the start, or after a dot as in "grad."
            name = new.join(re.split(rf"(?:^|(?<=\.)){re.escape(old)}", name, maxsplit=1))
        self[theirs] = name if name in self.known else self.bare.get(_unwrapped(name), name)
        return self[theirs]


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _execution_order(
    reference: TensorFile, ranks: list[TensorFile], names: _Names
) -> tuple[list[str], bool]:
    if reference.ordered:
        return list(reference.tensors), True
    for file in ranks:
        theirs = [names[name] for name in file.tensors]
        if file.ordered and set(theirs) >= reference.tensors.keys():
            return [name for name in theirs if name in reference.tensors], True
    return sorted(reference.tensors, key=_likely_order), False


def _likely_order(name: str) -> tuple[int, list[int | str]]:
    """Inputs, layers upwards, the loss, gradients downwards, and their norm."""
    if is_gradient(name):
        stage, direction = 5 if name.endswith("norm") else 4, -1
    else:
        marks = (r"^(input|label|ids|embed)", r"\d", r"^(?!.*loss)", "")
        stage, direction = next(i for i, mark in enumerate(marks) if re.search(mark, name)), 1
    parts = re.split(r"(\d+)", name)
    return stage, [direction * int(part) if i % 2 else part for i, part in enumerate(parts)]


def _on_mesh(claim: Claim | None, mesh: ProcessMesh, reference: Stored) -> Declared:
    """What a stack's claim says about our mesh. Often it knows only some of the dims."""
    unknown = (None,) * mesh.ndim
    if claim is None:
        return unknown
    placements = as_placements(claim.placements)
    if not claim.mesh_shape:
        return placements
    if any(isinstance(p, Shard) and p.dim >= len(reference.shape) for p in placements):
        return unknown
    sizes = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    if claim.dim_names and tuple(map(sizes.get, claim.dim_names)) == claim.mesh_shape:
        by_name = dict(zip(claim.dim_names, placements, strict=True))
        return tuple(map(by_name.get, mesh.dim_names))
    return placements if claim.mesh_shape == mesh.shape else unknown


def _cut_checkpointed(
    tensor: Stored, reference: Stored, mesh: ProcessMesh, declared: Declared | None
) -> tuple[Mapping[int, Array], Declared]:
    """A checkpoint keeps one copy of each block. Deal the tensor out again, to name the ranks."""
    whole = tensor.load()
    placements = [R if p is None or p.is_partial() else p for p in declared or _cuts(tensor, mesh)]
    if whole.ndim != len(reference.shape):
        placements = [R] * mesh.ndim
    layout = Layout(mesh, placements, whole.shape)
    blocks: dict[object, Array] = {}  # replicas share an array, which is then compared once
    for rank in mesh.ranks:
        if layout.runs(rank) not in blocks:
            blocks[layout.runs(rank)] = np.asarray(whole[layout.index(rank)])
    return {rank: blocks[layout.runs(rank)] for rank in mesh.ranks}, layout.placements


def _cuts(tensor: Stored, mesh: ProcessMesh) -> Declared:
    """The axis that each mesh dim cuts, going by which rank wrote which chunk."""
    chunks = [chunk for chunk in tensor.chunks if chunk.rank in mesh]
    cuts = []
    for dim in range(mesh.ndim):
        lines: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        for chunk in chunks:
            at = mesh.coordinate(chunk.rank)
            lines.setdefault(at[:dim] + at[dim + 1 :], []).append(chunk.start)
        axes = {
            axis
            for starts in lines.values()
            for axis, along in enumerate(zip(*starts, strict=True))
            if len(set(along)) > 1
        }
        cuts.append(Shard(axes.pop()) if len(axes) == 1 else R)
    return tuple(cuts)
