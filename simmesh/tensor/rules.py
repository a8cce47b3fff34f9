"""Placement rules, derived from an op's signature.

A *row* says: on one mesh dim, with the operands placed so, the op's plain kernel gives a result
placed so, and nothing is communicated. Three clauses give every row:

1. All operands R: the result is R.
2. A factor is split: operands that have it are S along it, and the others R. The result is S if
   it has the factor too. If not, the factor was summed over, and the result is P.
3. A group of operands in which the op is linear is P, and the others R: the result is P.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from simmesh.layout import Layout, LayoutError, P, Partial, Placement, ProcessMesh, R, Shape, Shard
from simmesh.layout import format_placements as text
from simmesh.layout.layout import placements_of
from simmesh.layout.placement import Cut, Split, shard
from simmesh.tensor.signature import Axes, Factors

Groups = Sequence[Sequence[int]]


class Row(NamedTuple):
    operands: tuple[Placement, ...]
    result: Placement
    factor: str | None = None

    def __str__(self) -> str:
        return f"{text(self.operands)} -> {self.result}"


def all_rows(factors: Factors, linear: Groups, reduce_type: str = "sum") -> list[Row]:
    """The whole table, for people to read."""
    splits = [_split_row(factors, factor, 1, reduce_type) for factor in factors.splittable]
    return [_linear_row(factors, ()), *splits, *(_linear_row(factors, g) for g in linear)]


def choose_layouts(
    factors: Factors, linear: Groups, reduce_type: str, layouts: Sequence[Layout]
) -> tuple[list[Layout], Layout]:
    """The layouts to reshard the operands to, and the result's: the cheapest row on each dim."""
    mesh, allowed = layouts[0].mesh, factors.splittable
    while True:
        rows = [
            _cheapest(factors, _reachable(factors, allowed, linear, reduce_type, held), held, size)
            for size, *held in zip(mesh.shape, *(x.placements for x in layouts), strict=True)
        ]
        orders = {
            row.factor: _order(row.factor, rows, factors, layouts) for row in rows if row.factor
        }

        operands = [
            _layout(mesh, axes, [row.operands[n] for row in rows], orders, factors.shapes[n])
            for n, axes in enumerate(factors.operands)
        ]
        result = _layout(mesh, factors.result, [row.result for row in rows], orders, factors.shape)
        misfits = [f for f in orders if not _pieces_line_up(f, factors, operands, result)]
        if not misfits:
            return operands, result
        allowed = [factor for factor in allowed if factor not in misfits]


def _layout(
    mesh: ProcessMesh,
    axes: Axes,
    placements: list[Placement],
    orders: dict[str, list[int]],
    shape: Shape,
) -> Layout:
    cuts = [[Split(d, _cut(placements[d])) for d in orders.get(f or "", [])] for f in axes]
    return Layout(mesh, placements_of(cuts, placements), shape)


def _split_row(factors: Factors, factor: str, cut: Cut, reduce_type: str) -> Row:
    operands = tuple(shard(a.index(factor), cut) if factor in a else R for a in factors.operands)
    if factor not in factors.result:
        return Row(operands, Partial(reduce_type), factor)
    axis, recut = factors.result.index(factor), factors.signature.recut
    if recut and cut == recut[0] and factors.shape[axis] != factors.length_in(factor):
        cut = recut[1]
    return Row(operands, shard(axis, cut), factor)


def _linear_row(factors: Factors, group: Sequence[int]) -> Row:
    operands = tuple(P if n in group else R for n in range(len(factors.operands)))
    return Row(operands, P if group else R)


def _reachable(
    factors: Factors, allowed: list[str], linear: Groups, reduce_type: str, held: list[Placement]
) -> list[Row]:
    """The rows that keep some operand as it is, and the row of all R."""
    rows = [
        _split_row(factors, factor, placement.cut, reduce_type)
        for axes, placement in zip(factors.operands, held, strict=True)
        if isinstance(placement, Shard) and (factor := axes[placement.dim]) and factor in allowed
    ]
    rows += [_linear_row(factors, group) for group in linear if any(held[n] == P for n in group)]
    return [*rows, _linear_row(factors, ())]


def _cheapest(factors: Factors, rows: list[Row], held: list[Placement], size: int) -> Row:
    def cost(row: Row) -> float:
        moves = zip(held, row.operands, factors.shapes, strict=True)
        sent = sum(
            _price(have, need, size) * (math.prod(shape) or 1) for have, need, shape in moves
        )
        # A row that is not free also pays for the reduction that it leaves pending.
        return sent + (2 * math.prod(factors.shape) if sent and row.result.is_partial() else 0)

    return rows[0] if len(rows) == 1 else min(rows, key=cost)


def _price(have: Placement, need: Placement, size: int) -> float:
    """What a change of placement sends, where an all-gather is 1."""
    if isinstance(have, Shard) and isinstance(need, Shard):
        return 0 if (have.dim, have.cut) == (need.dim, need.cut) else 1 / size
    if have in (R, need):
        return 0
    return 2 if have.is_partial() and not need.is_shard() else 1


def _cut(placement: Placement) -> Cut:
    assert isinstance(placement, Shard)
    return placement.cut


def _order(factor: str, rows: list[Row], factors: Factors, layouts: Sequence[Layout]) -> list[int]:
    """The mesh dims that split a factor, in the order of the operand that has most of them."""
    dims = [dim for dim, row in enumerate(rows) if row.factor == factor]
    if len(dims) == 1:
        return dims
    having = [(n, axes.index(factor)) for n, axes in enumerate(factors.operands) if factor in axes]
    known = [[d for d, _ in layouts[n].all_splits()[axis] if d in dims] for n, axis in having]
    order = list(dict.fromkeys([*max(known, key=len), *dims]))
    # Pieces of given lengths are lengths of the whole axis, so they can only come first.
    return sorted(order, key=lambda dim: isinstance(_cut(rows[dim].operands[having[0][0]]), int))


def _pieces_line_up(factor: str, factors: Factors, operands: list[Layout], result: Layout) -> bool:
    """Where a factor changes length, does each rank's piece turn into its piece of the result?"""
    if factor not in factors.result:
        return True
    operand, axes = next(p for p in zip(operands, factors.operands, strict=True) if factor in p[1])
    before, after = axes.index(factor), factors.result.index(factor)
    n_in, n_out = operand.shape[before], result.shape[after]
    if n_in == n_out:
        return True
    cuts = [split.cut for split in operand.splits[before]]
    if factors.signature.recut:
        return cuts in ([], [factors.signature.recut[0]])
    return all(isinstance(cut, int) for cut in cuts) and all(
        [(run.start * n_out, run.stop * n_out) for run in operand.runs_at(position)[before]]
        == [(run.start * n_in, run.stop * n_in) for run in result.runs_at(position)[after]]
        for position in operand.cutters(before)
    )


def gradient_layouts(
    operands: Sequence[Layout], result: Layout, arriving: Layout
) -> tuple[Layout, list[Layout]]:
    """Read the rows backwards: S stays, while R and P trade places.

    Returns the layout that the result's gradient must have, and those that the operands' get.
    Where a row is all R, a gradient that is already whole is left so.
    """
    layouts = [result, *operands]
    keep_whole = [
        all(x.placements[dim] == R for x in layouts) and arriving.placements[dim] != P
        for dim in range(result.mesh.ndim)
    ]
    cotangent, *gradients = (dual(layout, keep_whole) for layout in layouts)
    return cotangent, gradients


def dual(layout: Layout, keep_whole: Sequence[bool]) -> Layout:
    """The layout of a gradient: P for R (but R on the dims in `keep_whole`), and R for P."""
    placements = [
        p if isinstance(p, Shard) else P if p == R and not whole else R
        for p, whole in zip(layout.placements, keep_whole, strict=True)
    ]
    return Layout(layout.mesh, placements, layout.shape)


def share_of_term(layout: Layout) -> float:
    """How much of the whole's gradient each term of a Partial gets."""
    share = 1.0
    for dim, reduce_type in layout.partials:
        if reduce_type not in ("sum", "avg"):
            raise LayoutError(
                f"the terms of {layout} have no gradient of their own: only P and Pavg do. "
                "Stack the terms along an axis and reduce that axis with an op"
            )
        share /= layout.mesh.shape[dim] if reduce_type == "avg" else 1
    return share
