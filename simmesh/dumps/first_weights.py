"""The weights that a reference run is to start from, in place of its own."""

import math
from functools import partial

import numpy as np

from simmesh.formats.recording import Recording
from simmesh.formats.stored import Array, Stored
from simmesh.layout import Layout, ProcessMesh, as_placements

_SAMPLE = 4096  # elements that are looked at in each weight


def own_weights(recording: Recording, rank: int = 0) -> dict[str, Stored]:
    tensors = recording.ranks[rank].tensors(1).tensors
    roles = ("parameter", "buffer")
    return {name: t for name, t in tensors.items() if t.origin and t.origin.role in roles}


def same_data(twin: Recording, reference: Recording) -> bool:
    """Whether their inputs differ by no more than rounding. Only then is it a twin."""
    theirs = twin.ranks[0].tensors(reference.steps).tensors
    for name, ours in reference.ranks[0].tensors(twin.steps).tensors.items():
        if ours.origin and ours.origin.role == "input":
            if name not in theirs or theirs[name].shape != ours.shape:
                return False
            a, b = (
                np.nan_to_num(t.load().astype(float)).clip(-1e4, 1e4) for t in (ours, theirs[name])
            )
            if np.linalg.norm(a - b) > 0.05 * np.linalg.norm(a):
                return False
    return True


def drawn_by_shard(reference: Recording, parallel: Recording) -> dict[str, Stored] | None:
    """The ranks' weights, joined, if they differ because each rank drew its own shard.

    None if they differ in another way, which is a finding. A rank with another seed draws as many
    numbers as the reference, and weights that are loaded, cut or scaled wrongly still resemble its.
    """
    whole = sum(event["count"] for event in reference.events("drawn"))
    if whole and all(event["count"] >= whole for event in parallel.events("drawn")):
        return None
    held = {rank: own_weights(parallel, rank) for rank in parallel.ranks}
    joined, shards, redrawn = {}, 0, 0
    for name, ours in own_weights(reference).items():
        pieces = {rank: tensors[name] for rank, tensors in held.items() if name in tensors}
        if not pieces or not ours.origin or ours.origin.role != "parameter":
            continue
        try:
            theirs = _joined(pieces, ours)
        except ValueError:
            return None
        expected = ours.load()
        if np.array_equal(theirs, expected):
            continue
        if not _same_distribution(theirs.ravel(), expected.ravel()):
            return None
        if len(pieces) < len(held) or any(piece.shape != ours.shape for piece in pieces.values()):
            shards, redrawn = shards + 1, redrawn + _fresh(theirs.ravel(), expected.ravel())
        joined[name] = Stored(ours.shape, theirs.dtype, partial(_joined, pieces, ours))
    return joined if 2 * redrawn > shards else None


def _joined(pieces: dict[int, Stored], whole: Stored) -> Array:
    """By the stack's placements, or else end to end in rank order."""
    first = next(iter(pieces.values()))
    if first.claim and first.claim.ranks:
        mesh = ProcessMesh(np.reshape(first.claim.ranks, first.claim.mesh_shape))
        layout = Layout(mesh, as_placements(first.claim.placements), whole.shape)
        array = np.empty(whole.shape, first.dtype)
        for rank in mesh.ranks:
            if rank not in pieces:
                raise ValueError
            array[layout.index(rank)] = pieces[rank].load()
        return array
    flat = len(first.shape) != len(whole.shape)
    axes = [] if flat else [i for i, n in enumerate(first.shape) if n != whole.shape[i]]
    parts: list[Array] = []
    for piece in pieces.values():
        if sum(part.size for part in parts) < math.prod(whole.shape):
            parts.append(np.atleast_1d(piece.load()))
    return np.concatenate(parts, axes[0] if axes else 0).reshape(whole.shape)


def _same_distribution(theirs: Array, ours: Array) -> bool:
    """Their mean and spread are ours, to within six standard errors."""
    theirs, ours = theirs.astype(float), ours.astype(float)
    slack = 6 * math.sqrt(2 / ours.size) * max(ours.std(), theirs.std())
    return bool(max(abs(theirs.mean() - ours.mean()), abs(theirs.std() - ours.std())) <= slack)


def _fresh(theirs: Array, ours: Array) -> bool:
    """Neither the reference's values with an error, nor the same values in other places."""
    theirs, ours = theirs.astype(float), ours.astype(float)
    near = np.mean((theirs - ours) ** 2) < ours.var() / 2
    # Pairs of neighbours, since single values of a narrow dtype all recur by chance.
    pairs = (theirs[:-1] + 1j * theirs[1:])[:: max(1, theirs.size // _SAMPLE)]
    moved = np.isin(pairs, (ours[:-1] + 1j * ours[1:])[np.isin(ours[:-1], pairs.real)]).mean() > 0.8
    return not near and not moved
