"""The collectives, for one group: each member's block goes in, and each member's result comes out.

This is all of their arithmetic. `along.py` runs them on every group of a mesh dim.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from simmesh.comm.device import Array, beside
from simmesh.comm.reductions import reduce_terms
from simmesh.layout import Shard
from simmesh.layout.runs import Runs, pieces, to_array


def all_gather(blocks: Sequence[Array], source: Shard) -> list[Array]:
    """S to R: every member gets all the pieces, joined."""
    return [join(blocks, source)] * len(blocks)


def all_reduce(terms: Sequence[Array], reduce_type: str) -> list[Array]:
    """P to R: every member gets the total."""
    return [reduce_terms(terms, reduce_type)] * len(terms)


def reduce_scatter(terms: Sequence[Array], reduce_type: str, target: Shard) -> list[Array]:
    """P to S: each member gets its piece of the total."""
    return split(reduce_terms(terms, reduce_type), target, len(terms))


def all_to_all(blocks: Sequence[Array], source: Shard, target: Shard) -> list[Array]:
    """S to another S: each member gets its new piece of the joined ones."""
    return split(join(blocks, source), target, len(blocks))


def all_to_all_v(blocks: Sequence[Array], counts: NDArray[np.int64]) -> list[Array]:
    """Member i's next `counts[i, j]` rows go to member j, who gets them in order of sender."""
    rows = np.concatenate(blocks)
    by_receiver = np.split(transposed_rows(counts), counts.sum(0).cumsum()[:-1])
    return [take(rows, 0, own) for own in by_receiver]


def join(blocks: Sequence[Array], source: Shard) -> Array:
    """Undo a Shard: one array from every member's piece."""
    joined = np.concatenate(blocks, source.dim)
    if source.split_factor == 1:
        return joined
    held = pieces(joined.shape[source.dim], len(blocks), source.cut)
    return take(joined, source.dim, np.argsort(np.concatenate(list(map(to_array, held)))))


def split(whole: Array, target: Shard, parts: int) -> list[Array]:
    """Make a Shard: every member's piece of one array."""
    held = pieces(whole.shape[target.dim], parts, target.cut)
    return [take(whole, target.dim, runs) for runs in held]


def take(block: Array, axis: int, indices: Runs | NDArray[np.int64]) -> Array:
    """These indices along an axis. One run gives a view."""
    if isinstance(indices, tuple) and len(indices) == 1:
        return block[(slice(None),) * axis + (slice(indices[0].start, indices[0].stop),)]
    listed = to_array(indices) if isinstance(indices, tuple) else indices
    return block.take(beside(block, listed), axis)


def transposed_rows(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index that reorders segments of `counts[a, b]` rows from (a, b) to (b, a)."""
    column = np.tile(np.arange(counts.shape[1]), len(counts))
    return np.argsort(column.repeat(counts.ravel()), kind="stable")
