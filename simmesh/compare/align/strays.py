"""Tensors that are right by value, but whose tokens are not where the other tensors have them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from simmesh.compare.align.cuts import Cut, Grid

_FEW = 8  # fewer than one row in so many, or two, is a slip and no scheme
_RIVALS = 8  # cuts of one outline that are held against each other

Use = tuple[str, Grid, int]  # a tensor, its grid, and the axis that has the cut


@dataclass(frozen=True)
class Stray:
    """`usual` is the tensor's grid with the others' cut in it.

    slip: it alone has a few rows elsewhere. final: no later tensor has the others' cut again.
    """

    name: str
    usual: Grid
    slip: bool
    final: bool


def strays(grids: Mapping[str, list[Grid]], fits: Callable[[str, Grid], bool]) -> Iterator[Stray]:
    """`grids` are those of the forward pass, in order. `fits` measures a tensor under another."""
    order = {name: place for place, name in enumerate(grids)}
    uses: dict[Cut, dict[str, Use]] = {}
    by_rows: dict[int, int] = {}
    for name, own in grids.items():
        for grid in own:
            for axis, cut in enumerate(grid.axes[:-1]):
                uses.setdefault(cut, {}).setdefault(name, (name, grid, axis))
        if own and len(own[-1].axes) == 2:
            by_rows[own[-1].axes[0].length] = by_rows.get(own[-1].axes[0].length, 0) + 1
    tokens = max(by_rows, key=by_rows.__getitem__, default=0)
    alike: dict[object, list[Cut]] = {}
    for cut in uses:
        alike.setdefault(cut.outline, []).append(cut)
    for cuts in alike.values():
        busiest = set(sorted(cuts, key=lambda cut: -len(uses[cut]))[:_RIVALS])
        for usual, odd in combinations([cut for cut in cuts if cut in busiest], 2):
            if usual.shown_by is None and odd.shown_by is None:
                continue
            slip = usual.length == tokens and _moved(usual, odd) <= max(2, usual.length / _FEW)
            returns = order[next(reversed(uses[usual]))] > order[next(iter(uses[odd]))]
            if len(uses[usual]) < len(uses[odd]) and (returns or (slip and len(uses[usual]) == 1)):
                usual, odd, returns = odd, usual, True
            slip &= len(uses[odd]) == 1
            if not slip and not (_in_order(odd) and _in_order(usual) and _same_groups(usual, odd)):
                continue
            # Equal rows leave a cut open, so each side must fail under the other's.
            name, grid = _with(next(iter(uses[odd].values())), usual)
            if not fits(name, grid) and not fits(*_with(next(reversed(uses[usual].values())), odd)):
                yield Stray(name, grid, slip, not returns)


def _with(use: Use, cut: Cut) -> tuple[str, Grid]:
    name, grid, axis = use
    return name, replace(grid, axes=(*grid.axes[:axis], cut, *grid.axes[axis + 1 :]))


def _moved(one: Cut, other: Cut) -> int:
    pairs = ((part, other.parts[slot]) for slot, part in one.parts.items())
    return len({index for ours, theirs in pairs for index in ours[ours != theirs].tolist()})


def _in_order(cut: Cut) -> bool:
    return all((np.diff(part[part >= 0]) > 0).all() for part in cut.parts.values())


def _same_groups(one: Cut, other: Cut) -> bool:
    """Whether the same ranks are replicas under both. If not, they cut different things."""
    pairs = {(part.tobytes(), other.parts[slot].tobytes()) for slot, part in one.parts.items()}
    return len(pairs) == len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs})
