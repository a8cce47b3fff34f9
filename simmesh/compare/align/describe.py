"""An arrangement in words."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simmesh.compare.align.arrangement import Arrangement, identity
from simmesh.compare.align.locate import spelled_out
from simmesh.layout import ProcessMesh

_MOST_RANGES = 4
_BY_PARTS = "cut part by part"


def ranges(indices: Iterable[int]) -> str:
    """Such as "0-3, 8, 12-15"."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and index <= runs[-1][1] + 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    shown = [str(low) if low == high else f"{low}-{high}" for low, high in runs[:_MOST_RANGES]]
    return ", ".join(shown) + ", ..." * (len(runs) > _MOST_RANGES)


class Description(NamedTuple):
    words: str
    usual: bool  # a scheme that stacks use on purpose, and that a slip does not make


def describe(
    arrangement: Arrangement, mesh: ProcessMesh, tokens: bool, pooled: bool, computed: bool
) -> Description:
    """What a stack did to get these pieces.

    tokens: the rows are tokens. pooled: the reference is itself one of several calls.
    computed: it is a result, whose padding may leak into the next. That of a weight is harmless.
    """
    arrangement, usual, odd = arrangement.located(), [], []
    patches, holders = [patch for _, patch in arrangement], arrangement.patches
    if pooled or max(Counter((h.rank, h.label) for h in holders).values(), default=0) > 1:
        usual.append("in micro-batches")
    if (most := max(Counter((h.rank, h.call) for h in holders).values(), default=0)) > 1:
        usual.append(f"in {most} tensors on a rank")
    if any(patch.transposed for patch in patches):
        odd.append("transposed")
    if any(map(arrangement.is_sequence_first, holders)):
        usual.append("sequence-first" if tokens else "with the first two axes swapped")
    if any(patch.span or patch.picks is not None for patch in patches):
        usual += ["in flat shards"] * (len(arrangement.shape) > 1)
    elif arrangement.is_shuffled():
        odd.append("with the rows or columns in another order")
    elif order := _order(arrangement, mesh, tokens):
        (odd if order.startswith(_BY_PARTS) else usual).append(order)
    if arrangement.left_over() and not pooled:
        (odd if computed else usual).append("fused with other values or padded")
    words = ", ".join(usual + odd) or "in plain shards that the mesh does not give"
    return Description(words, bool(usual) and not odd)


def _order(arrangement: Arrangement, mesh: ProcessMesh, tokens: bool) -> str:
    shape, held = arrangement.shape, _positions(arrangement)
    for axis, length in enumerate(shape):
        sets = {rank: indices for (rank, along), indices in held.items() if along == axis}
        if kind := _pattern(sorted(set(sets.values()), key=min), length):
            over = " x ".join(_dims_that_tell_apart(sets, mesh))
            if tokens and axis < 2:
                return f"with the tokens {kind}{f' over {over}' * bool(over)}"
            return f"{kind} along axis {axis}{f' over {over}' * bool(over)}"
    copies = Counter(tuple(map(identity, patch.axes)) for _, patch in arrangement)
    times = max(copies.values(), default=0)
    if len(copies) > 1 and times > 1 and len(arrangement.patches) <= mesh.size:
        return f"in {len(copies)} shards, each repeated on {times} ranks"
    return ""


def _positions(arrangement: Arrangement) -> dict[tuple[int, int], frozenset[int]]:
    """The indices that each rank holds along each axis, by (rank, axis)."""
    found: dict[tuple[int, int], frozenset[int]] = {}
    unsure = arrangement.unsure()
    for holder, patch in arrangement:
        *rows, columns = map(spelled_out, patch.axes)
        if rows:
            sure = rows[0][~unsure[rows[0]]]
            rows = list(np.unravel_index(sure if sure.size else rows[0], arrangement.shape[:-1]))
        for axis, along in enumerate([*rows, columns]):
            key = holder.rank, axis
            found[key] = found.get(key, frozenset()) | frozenset(along.tolist())
    return found


def _pattern(sets: list[frozenset[int]], length: int) -> str:
    """The name of the way in which these sets share an axis, unless they are plain shards."""
    if len(sets) < 2 or max(map(len, sets)) > length / 2 + 1:
        return ""
    if all(max(before) < min(after) for before, after in pairwise(sets)):
        return ""
    parts, grid = len(sets), np.arange(length)
    if all(len({index % parts for index in each}) == 1 for each in sets):
        return "strided"
    if length % (2 * parts) == 0:
        chunks = grid.reshape(2 * parts, -1)
        pairs = [{*chunks[n], *chunks[-1 - n]} for n in range(parts)]
        if all(any(each <= pair for pair in pairs) for each in sets):
            return "in zigzag order"
    return _BY_PARTS


def _dims_that_tell_apart(sets: dict[int, frozenset[int]], mesh: ProcessMesh) -> list[str]:
    def apart(group: Iterable[int]) -> bool:
        held = [sets[rank] for rank in group if rank in sets]
        return any(held[0].isdisjoint(other) for other in held[1:])

    return [name for name in mesh.dim_names if any(map(apart, mesh.groups(name)))]
