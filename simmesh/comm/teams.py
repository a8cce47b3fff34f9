"""The bookkeeping under a collective, which keeps 4,096 ranks in one process cheap.

A *group* is the ranks along a mesh dim that a collective joins. A *team* is those of a group's
members that live in one process. A team receives, and computes, once for all its members; and of
groups that hold the same data, only one is worked on. With one process a rank, a team is one rank.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from simmesh.comm.blocks import Blocks, Spread
from simmesh.comm.device import Array
from simmesh.comm.processes import Call
from simmesh.comm.transport import Want, c_order, fetch


class Team(NamedTuple):
    group: range  # positions in the mesh
    members: tuple[int, ...]  # ascending indices into `group`
    slots: tuple[int, ...]  # where each member's result goes in its process's Blocks
    positions: tuple[int, ...]  # each member's: in this group, or in one with the same data

    @property
    def is_whole_group(self) -> bool:
        return len(self.members) == len(self.group)


@lru_cache(maxsize=4096)
def teams_of(result: Spread, dim: int) -> list[list[Team]]:
    """For each process, the teams that make its blocks of `result`."""
    size, stride = result.mesh.shape[dim], result.mesh.strides[dim]
    by_process = []
    for held in result.held_by:
        found: dict[int, list[tuple[int, int, int]]] = {}
        for slot, position in enumerate(held.values()):
            member = position // stride % size
            first = result.block_at[position - member * stride]
            found.setdefault(first, []).append((member, slot, position))
        teams = []
        for entries in found.values():
            members, slots, positions = zip(*sorted(entries), strict=True)
            start = positions[0] - members[0] * stride
            group = range(start, start + size * stride, stride)
            teams.append(Team(group, members, slots, positions))
        by_process.append(teams)
    return by_process


def run_teams(
    call: Call,
    blocks: Blocks,
    dim: int,
    *,
    compute: Callable[[Team, list[Array]], Sequence[Array]],
    needed: Callable[[Team, int, Array], Array] | None = None,
    alike: bool = False,
) -> Blocks:
    """Send each team a part of every block of its group, and have it compute its members' results.

    `needed(team, position, block)` is the part, by default all of the block. `alike` says that all
    members of a group get the same result, so that they can share one array.
    """
    varying = blocks.spread.varying
    result = blocks.spread.over(varying & ~(1 << dim) if alike else varying | 1 << dim)

    def wants(team: Team) -> list[Want]:
        if needed is None or team.is_whole_group:
            return [(position, None) for position in team.group]
        return [(position, partial(needed, team, position)) for position in team.group]

    everyone, size = teams_of(result, dim), result.mesh.shape[dim]
    received = fetch(call, blocks, [[w for t in teams for w in wants(t)] for teams in everyone])
    arrays: list[Array] = [None] * len(result.positions)
    for n, team in enumerate(everyone[result.world.index]):
        results = compute(team, received[n * size : (n + 1) * size])
        for slot, block in zip(team.slots, results, strict=False):
            # A view would keep the other members' pieces alive.
            is_view = len(team.members) > 1 and block.base is not None
            arrays[slot] = block.copy() if is_view else c_order(block)
    return Blocks(result, arrays)
