"""Run a collective on every group along a mesh dim.

The results come from `collectives.py`. What is decided here is what travels when a group lies in
several processes: just what the real collective would send, and so what the trace says.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from simmesh.comm import collectives
from simmesh.comm.blocks import Blocks, map_blocks
from simmesh.comm.collectives import take
from simmesh.comm.device import Array
from simmesh.comm.failures import validity_check
from simmesh.comm.processes import Call
from simmesh.comm.teams import Team, run_teams
from simmesh.layout import Shard
from simmesh.layout.placement import Cut, Ragged
from simmesh.layout.runs import Runs, count, merge, piece, to_array


def all_gather(call: Call, blocks: Blocks, dim: int, source: Shard) -> Blocks:
    """Each rank sends its whole block to every other."""

    def gather(team: Team, parts: list[Array]) -> list[Array]:
        return collectives.all_gather(parts, source)

    return run_teams(call, blocks, dim, compute=gather, alike=True)


def reduce_scatter(call: Call, blocks: Blocks, dim: int, reduce_type: str, target: Shard) -> Blocks:
    """Each rank sends every other that one's piece of its term."""

    def reduce(terms: list[Array], target: Shard) -> list[Array]:
        return collectives.reduce_scatter(terms, reduce_type, target)

    # Integers may have no whole average, which only the rank with that piece would find.
    with validity_check(call) if reduce_type == "avg" else nullcontext():
        return _scatter(call, blocks, dim, target, reduce)


def all_reduce(call: Call, blocks: Blocks, dim: int, reduce_type: str) -> Blocks:
    """Between processes, a reduce-scatter and an all-gather: the two halves of a ring."""

    def reduce(team: Team, terms: list[Array]) -> list[Array]:
        return collectives.all_reduce(terms, reduce_type)

    if blocks.spread.world.size == 1:
        return run_teams(call, blocks, dim, compute=reduce, alike=True)
    flat = map_blocks(lambda term: term.reshape(-1), blocks)
    shares = reduce_scatter(call, flat, dim, reduce_type, Shard(0))
    total = all_gather(call, shares, dim, Shard(0))
    return Blocks.build(total.spread, lambda at: total.at(at).reshape(blocks.at(at).shape))


def all_to_all(
    call: Call,
    blocks: Blocks,
    dim: int,
    source: Shard,
    target: Shard,
    length_at: Callable[[int], int],
) -> Blocks:
    """Each rank sends every other the part of its block that lies in that one's new piece.

    `length_at(position)` is the length of the source's axis in that position's group, joined.
    """

    def exchange(parts: list[Array], target: Shard) -> list[Array]:
        return collectives.all_to_all(parts, source, target)

    if source.dim != target.dim:
        return _scatter(call, blocks, dim, target, exchange)

    # Within one axis, old and new pieces overlap anyhow, so we go by their indices.
    def indices(team: Team, sender: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Of the sender's elements that the team needs: their offsets, and their indices."""
        length, size = length_at(team.positions[0]), len(team.group)
        held = to_array(piece(length, size, team.group.index(sender), source.cut))
        wanted, _ = _pieces_of(team.members, length, size, target.cut)
        offsets = np.flatnonzero(np.isin(held, to_array(wanted)))
        return offsets, held[offsets]

    def needed(team: Team, sender: int, block: Array) -> Array:
        return take(block, source.dim, indices(team, sender)[0])

    def recut(team: Team, parts: list[Array]) -> list[Array]:
        if team.is_whole_group:
            return exchange(parts, target)
        length, joined = length_at(team.positions[0]), np.concatenate(parts, source.dim)
        arrived = np.concatenate([indices(team, sender)[1] for sender in team.group])
        offset_of = np.zeros(length, np.int64)
        offset_of[arrived] = np.arange(len(arrived))
        wanted = (to_array(piece(length, len(parts), m, target.cut)) for m in team.members)
        return [take(joined, source.dim, offset_of[own]) for own in wanted]

    return run_teams(call, blocks, dim, compute=recut, needed=needed)


def all_to_all_v(call: Call, rows: Blocks, dim: int, sent: Blocks, expected: Blocks) -> Blocks:
    """Each rank sends `sent[j]` of its rows to member j, and gets `expected[i]` from member i."""

    def needed(team: Team, sender: int, block: Array) -> Array:
        for_team = np.isin(np.arange(len(team.group)), team.members)
        return take(block, 0, np.flatnonzero(for_team.repeat(sent.at(sender))))

    def deliver(team: Team, parts: list[Array]) -> list[Array]:
        counts = np.stack([expected.at(position) for position in team.positions], axis=1)
        return collectives.all_to_all_v(parts, counts)

    return run_teams(call, rows, dim, compute=deliver, needed=needed)


def _scatter(
    call: Call,
    blocks: Blocks,
    dim: int,
    target: Shard,
    collective: Callable[[list[Array], Shard], list[Array]],
) -> Blocks:
    """Run a collective that ends in `target`. A team is sent its own members' pieces alone."""

    def pieces_in(block: Array, team: Team) -> tuple[Runs, tuple[int, ...]]:
        return _pieces_of(team.members, block.shape[target.dim], len(team.group), target.cut)

    def needed(team: Team, sender: int, block: Array) -> Array:
        return take(block, target.dim, pieces_in(block, team)[0])

    def compute(team: Team, parts: list[Array]) -> list[Array]:
        if team.is_whole_group:
            return collective(parts, target)
        _, lengths = pieces_in(blocks.at(team.positions[0]), team)
        return collective(parts, Ragged(target.dim, lengths=lengths))

    return run_teams(call, blocks, dim, compute=compute, needed=needed)


@lru_cache(maxsize=1024)
def _pieces_of(
    members: tuple[int, ...], length: int, size: int, cut: Cut
) -> tuple[Runs, tuple[int, ...]]:
    """Some members' pieces of an axis, end to end, and the length of each."""
    own = [piece(length, size, member, cut) for member in members]
    return merge(run for runs in own for run in runs), tuple(map(count, own))
