"""The reshard planner: the steps from one layout to another on the same mesh.

A step changes one mesh dim. The cuts of an axis form a stack: only the innermost can be undone,
and a new one goes innermost. So the planner unwinds each axis until it starts as the target
does, then builds it up. No mesh dim takes part in more than one collective.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from simmesh.layout.layout import Layout, Splits, placements_of
from simmesh.layout.placement import Partial, Placement, R, Split, shard
from simmesh.layout.runs import Runs, count, overlap

Partials = tuple[tuple[int, str], ...]


class ReshardStep(NamedTuple):
    """One mesh dim goes from `source` to `target`, which leaves the tensor in `placements`."""

    kind: str  # a collective's name; or "slice" or "make_partial", which move no data
    mesh_dim: int
    source: Placement
    target: Placement
    placements: tuple[Placement, ...]

    @property
    def is_collective(self) -> bool:
        return self.kind not in ("slice", "make_partial")


_KINDS = {
    "RS": "slice",
    "RP": "make_partial",
    "SR": "all_gather",
    "SS": "all_to_all",
    "PR": "all_reduce",
    "PS": "reduce_scatter",
}


def plan(source: Layout, target: Layout) -> tuple[ReshardStep, ...]:
    """The steps that reshard `source` to `target`."""
    ndim = source.mesh.ndim
    steps = _plan(ndim, source.splits, source.partials, target.splits, target.partials)
    if len(steps) > 1 and any(s.cut != 1 for axis in source.splits + target.splits for s in axis):
        other = _plan(
            ndim, _unstrided(source), source.partials, _unstrided(target), target.partials
        )
        return min(steps, other, key=lambda found: sum(step.is_collective for step in found))
    return steps


@lru_cache(maxsize=4096)
def _plan(
    ndim: int, splits: Splits, partials: Partials, goal: Splits, goal_partials: Partials
) -> tuple[ReshardStep, ...]:
    planner = _Planner(ndim, splits, partials, goal, goal_partials)
    # Moves that shrink the blocks come first, so that later collectives send less.
    while planner.place_next_cut() or planner.reduce(wait=True) or planner.gather() or (
        planner.reduce(wait=False)
    ):  # fmt: skip
        pass
    for dim, reduce_type in goal_partials:
        if dim not in planner.partials:
            planner.partials[dim] = reduce_type
            planner.emit(dim, R, Partial(reduce_type))
    return tuple(planner.steps)


class _Planner:
    """The layout so far, and the three moves that bring it nearer to the goal."""

    def __init__(
        self, ndim: int, splits: Splits, partials: Partials, goal: Splits, goal_partials: Partials
    ) -> None:
        self.ndim, self.goal = ndim, goal
        self.stacks = [list(axis) for axis in splits]
        self.partials = dict(partials)
        self.to_reduce = _to_reduce(partials, goal_partials)
        self.to_split = {split.mesh_dim for axis in goal for split in axis}
        self.steps: list[ReshardStep] = []

    def place_next_cut(self) -> bool:
        """Make a cut that the goal wants next: by a slice, reduce-scatter or all-to-all."""
        moves = []
        for axis, goal in enumerate(self.goal):
            done = self._agreed(axis)
            if done == len(goal):
                continue
            dim, surplus = goal[done].mesh_dim, self.stacks[axis][done:]
            if all(split.mesh_dim == dim for split in surplus) and self._can_release(dim):
                moves.append((dim in self.partials or self._axis_of(dim) is not None, axis, done))
        if moves:
            _, axis, done = min(moves)
            split = self.goal[axis][done]
            source = self._release(split.mesh_dim)
            self.stacks[axis].append(split)
            self.emit(split.mesh_dim, source, shard(axis, split.cut))
        return bool(moves)

    def reduce(self, wait: bool) -> bool:
        """All-reduce a Partial. With `wait`, spare those that may yet be reduce-scattered."""
        for dim in sorted(self.to_reduce, reverse=True):
            if self._can_release(dim) and not (wait and dim in self.to_split):
                self.emit(dim, self._release(dim), R)
                return True
        return False

    def gather(self) -> bool:
        """Undo a cut that is in the way; for choice, one that the goal has no use for."""
        stacks = [s for axis, s in enumerate(self.stacks) if self._agreed(axis) < len(s)]
        if stacks:
            dim = min((s[-1].mesh_dim for s in stacks), key=lambda d: (d in self.to_split, -d))
            self.emit(dim, self._release(dim), R)
        return bool(stacks)

    def emit(self, dim: int, source: Placement, target: Placement) -> None:
        others = [Partial(self.partials[d]) if d in self.partials else R for d in range(self.ndim)]
        kind = _KINDS[repr(source)[0] + repr(target)[0]]
        self.steps.append(
            ReshardStep(kind, dim, source, target, placements_of(self.stacks, others))
        )

    def _agreed(self, axis: int) -> int:
        """How many of the axis's cuts are already as in the goal."""
        stack, goal = self.stacks[axis], self.goal[axis]
        return next(n for n in range(len(stack), -1, -1) if tuple(stack[:n]) == goal[:n])

    def _axis_of(self, dim: int) -> int | None:
        holders = (a for a, stack in enumerate(self.stacks) if dim in [s.mesh_dim for s in stack])
        return next(holders, None)

    def _can_release(self, dim: int) -> bool:
        if dim in self.partials:
            inner = (kind for d, kind in self.partials.items() if d > dim)
            return all(_commute(self.partials[dim], kind) for kind in inner)
        axis = self._axis_of(dim)
        return axis is None or self.stacks[axis][-1].mesh_dim == dim

    def _release(self, dim: int) -> Placement:
        """Free a mesh dim, and return the placement that it had."""
        if dim in self.partials:
            self.to_reduce.discard(dim)
            return Partial(self.partials.pop(dim))
        axis = self._axis_of(dim)
        return R if axis is None else shard(axis, self.stacks[axis].pop().cut)


def _commute(first: str, second: str) -> bool:
    return first == second or {first, second} == {"sum", "avg"}


def _to_reduce(partials: Partials, goal: Partials) -> set[int]:
    """The Partials that change, and those nested in them that do not commute with the change."""
    changing = set(partials) ^ set(goal)
    for dim, kind in partials:
        if any(outer < dim and not _commute(kind, other) for outer, other in changing):
            changing.add((dim, kind))
    return {dim for dim, kind in partials if (dim, kind) in changing}


@lru_cache(maxsize=1024)
def _unstrided(layout: Layout) -> Splits:
    """The layout's cuts, with `S0/2,S0` read as `S0@1,S0@0` wherever both hold the same."""
    axes, sizes = list(layout.splits), layout.mesh.shape
    for axis, splits in enumerate(layout.splits):
        order: list[int] = []
        for dim, cut in reversed(splits):
            outer = [
                n for n in range(len(order) + 1) if math.prod(sizes[d] for d in order[:n]) == cut
            ]
            if not outer:
                break
            order.insert(outer[0], dim)
        else:
            trial = [*axes[:axis], tuple(Split(dim, 1) for dim in order), *axes[axis + 1 :]]
            other = Layout(layout.mesh, placements_of(trial, [R] * len(sizes)), layout.shape)
            if all(other.runs_at(p)[axis] == layout.runs_at(p)[axis] for p in layout.cutters(axis)):
                axes = trial
    return tuple(axes)


def elements_sent(step: ReshardStep, before: Layout) -> int:
    """How many elements a step sends between different ranks; a ring's count for reductions."""
    mesh = before.mesh
    if not step.is_collective:
        return 0
    if step.kind == "all_to_all":
        return elements_missing(before, Layout(mesh, step.placements, before.shape))
    pieces = math.prod(mesh.shape[split.mesh_dim] for axis in before.splits for split in axis)
    held, group = before.size * (mesh.size // pieces), mesh.shape[step.mesh_dim]
    if step.kind == "all_gather":
        return held * (group - 1)
    return held // group * (group - 1) * (2 if step.kind == "all_reduce" else 1)


@lru_cache(maxsize=1024)
def elements_missing(source: Layout, target: Layout) -> int:
    """How many elements the ranks hold in `target` that they did not hold in `source`."""
    return sum(missing_from(source, rank, target.runs(rank)) for rank in target.mesh.ranks)


def missing_from(source: Layout, rank: int, wanted: tuple[Runs, ...]) -> int:
    """How many of the `wanted` elements `rank` does not hold in `source`."""
    held = map(overlap, wanted, source.runs(rank)) if rank in source.mesh else [()]
    return math.prod(map(count, wanted)) - math.prod(map(count, held))
