"""Paddle's global_scatter and global_gather, for every rank at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels_cupy.checks import valid_counts
from simmesh.comm.blocks import Blocks, every_rank
from simmesh.comm.device import to_host
from simmesh.comm.transport import look
from simmesh.layout import ProcessMesh, as_mesh
from simmesh.moe.travel import Travel
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.tensor import Tensor, as_tensor, derive

ByRank = Mapping[int, Any]
Counts = NDArray[np.int64]  # [sender, owner, local expert]
Direction = Callable[[Travel, Blocks, int], Blocks]


def global_scatter(
    x: ByRank, local_count: ByRank, global_count: ByRank, group: ProcessMesh | str | None = None
) -> dict[int, Any]:
    """Send each rank's rows, sorted by global expert, to the experts' ranks.

    Each argument is `{rank: value}` over a 1-D `group` (by default the ranks of `x`, ascending).
    With E experts a rank, `local_count[w * E + e]` rows go to expert e of position w, and
    `global_count[w * E + e]` arrive from position w for expert e. A rank's result is ordered by
    expert, then by sender. Arrays give arrays; tensors with no mesh give tensors, with gradients.
    """
    mesh, counts = _checked_counts(x, local_count, global_count, group)
    return _move(x, mesh, counts, counts.sum((1, 2)), "local_count", Travel.scatter, Travel.gather)


def global_gather(
    x: ByRank, local_count: ByRank, global_count: ByRank, group: ProcessMesh | str | None = None
) -> dict[int, Any]:
    """Send the experts' rows `x` back: the inverse of `global_scatter`, and its gradient.

    `local_count`, `global_count` and `group` are the same as were given to that.
    """
    mesh, counts = _checked_counts(x, local_count, global_count, group)
    return _move(x, mesh, counts, counts.sum((0, 2)), "global_count", Travel.gather, Travel.scatter)


def _checked_counts(
    x: ByRank, local_count: ByRank, global_count: ByRank, group: ProcessMesh | str | None
) -> tuple[ProcessMesh, Counts]:
    arguments = {"x": x, "local_count": local_count, "global_count": global_count}
    for name, given in arguments.items():
        if not isinstance(given, Mapping):
            raise ValueError(f"{name} must be a dict of rank to array, not {type(given).__name__}")
    mesh = ProcessMesh(sorted(x), ["ep"]) if group is None else as_mesh(group)
    for name, given in arguments.items():
        if mesh.ndim != 1 or set(given) != set(mesh.ranks):
            raise ValueError(f"{name} has ranks {list(given)}, but the 1-D group is {mesh}")
    size = np.size(local_count[mesh.ranks[0]])
    sent, expected = (_table(name, arguments[name], mesh, size) for name in list(arguments)[1:])
    for i, j, e in np.argwhere(sent != expected.transpose(1, 0, 2))[:1]:
        sender, receiver, n_local = mesh.ranks[i], mesh.ranks[j], sent.shape[2]
        raise ValueError(
            f"local_count[{j * n_local + e}] of rank {sender} is {sent[i, j, e]}, but "
            f"global_count[{i * n_local + e}] of rank {receiver} is {expected[j, i, e]}: "
            "sender and receiver must agree"
        )
    return mesh, sent


def _table(name: str, by_rank: ByRank, mesh: ProcessMesh, size: int) -> Counts:
    rows = [to_host(by_rank[rank]) for rank in mesh.ranks]
    for rank, row in zip(mesh.ranks, rows, strict=True):
        if row.shape != (size,) or not size or size % mesh.size or row.dtype.kind not in "iu":
            raise ValueError(
                f"{name} of rank {rank} is {row.dtype} {row.shape}, but must be integers: "
                f"the same number of experts for each of {mesh.size} ranks"
            )
        valid_counts(f"rank {rank}'s {name}", row)
    return np.array(rows, np.int64).reshape(mesh.size, mesh.size, -1)


def _move(
    x: ByRank,
    mesh: ProcessMesh,
    counts: Counts,
    lengths: Counts,
    name: str,
    there: Direction,
    back: Direction,
) -> dict[int, Any]:
    tensors = [as_tensor(x[rank]) for rank in mesh.ranks]
    first = tensors[0]
    for rank, t, length in zip(mesh.ranks, tensors, lengths, strict=True):
        if (
            t.process_mesh
            or t.ndim != 2
            or (t.shape[1:], t.dtype) != (first.shape[1:], first.dtype)
        ):
            raise ValueError(f"x of rank {rank} is {t}; all must be 2-D and alike, with no mesh")
        if len(t) != length:
            raise ValueError(f"x of rank {rank} has {len(t)} rows, but its {name} sums to {length}")

    sent = Blocks.build(every_rank(mesh), lambda at: counts[at])
    received = Blocks.build(every_rank(mesh), lambda at: counts[:, at])
    travel = Travel(0, sent, received, int(counts.sum() - counts.trace().sum()))

    def run(move: Direction, values: list[DistArray]) -> list[DistArray]:
        blocks = Blocks.build(every_rank(mesh), lambda at: values[at].blocks.arrays[0])
        moved = move(travel, blocks, first.shape[1] * first.dtype.itemsize)
        return list(map(DistArray.without_mesh, look((move.__name__,), moved, range(mesh.size))))

    def backward(*grads: DistArray | None) -> list[DistArray]:
        return run(back, [g or y.map(np.zeros_like) for g, y in zip(grads, results, strict=True)])

    results = run(there, [tensor.value for tensor in tensors])
    if any(isinstance(value, Tensor) for value in x.values()):
        return dict(zip(mesh.ranks, derive(results, tensors, backward), strict=True))
    return {rank: y.blocks.arrays[0] for rank, y in zip(mesh.ranks, results, strict=True)}
