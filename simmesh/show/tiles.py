"""A layout as a map: the tensor cut into tiles, each named after the ranks that hold it.

All of it comes from shapes, and what is too much to draw is left out, so size costs nothing.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from simmesh.layout import Layout, Partial, R, Shard
from simmesh.layout.runs import count, piece
from simmesh.show.words import counted, elide, in_bytes, joined

# Light enough for black text, on a light page or a dark one.
COLOURS = (
    "#8ab8f0", "#f7b37a", "#8fd3a0", "#e9a0c8", "#c0aaf0", "#f0da78",
    "#7fd4d8", "#f29d94", "#c3d982", "#d4b896", "#a9b4d8", "#b9c4c0",
)  # fmt: skip
_MOST_PANELS = 4


class Span(NamedTuple):
    """A run of indices along one axis. A tile's mesh position is the sum of its spans' offsets."""

    indices: range
    offset: int

    def __str__(self) -> str:
        return f"{self.indices.start}:{self.indices.stop}"


class Tile(NamedTuple):
    holders: str
    colour: str


class Panel(NamedTuple):
    """The last two axes, at one span of each axis before them. None stands for a gap."""

    title: str
    rows: list[Span | None]
    columns: list[Span | None]
    tiles: list[list[Tile | None]]


@lru_cache(maxsize=32)
def spans(layout: Layout, axis: int) -> list[Span]:
    found = [Span(run, at) for at in layout.cutters(axis) for run in layout.runs_at(at)[axis]]
    return sorted(found, key=lambda span: span.indices.start) or [Span(range(0), 0)]


def panels(layout: Layout, most_columns: int, longest_label: int = 30) -> Iterator[Panel | None]:
    """The map. A tensor of fewer than two axes is drawn as one row."""
    axes = [spans(layout, axis) for axis in range(len(layout.shape))]
    *leading, all_rows, all_columns = [[Span(range(1), 0)]] * (2 - len(axes)) + axes
    rows = elide(all_rows, 8 if len(all_rows) <= 8 else 5)
    columns = elide(all_columns, most_columns)

    def tile(position: int) -> Tile:
        return Tile(holders(layout, position, longest_label), colour(layout, position))

    for number in elide(range(math.prod(map(len, leading))), _MOST_PANELS):
        if number is None:
            yield None
            continue
        chosen: list[Span] = []
        for axis in reversed(leading):
            number, index = divmod(number, len(axis))
            chosen.insert(0, axis[index])
        base = sum(span.offset for span in chosen)
        tiles = [
            [tile(base + r.offset + c.offset) if r and c else None for c in columns] for r in rows
        ]
        title = f"[{', '.join(map(str, chosen))}, :, :]" if chosen else ""
        yield Panel(title, rows, columns, tiles)


def colour(layout: Layout, position: int) -> str:
    """One colour for each block. Its copies and its terms share it."""
    number, mesh = 0, layout.mesh
    for dim in sorted(split.mesh_dim for axis in layout.splits for split in axis):
        number = number * mesh.shape[dim] + mesh.coordinates[position][dim]
    return COLOURS[number % len(COLOURS)]


def holders(layout: Layout, position: int, longest: int) -> str:
    """`r0 = r1` for copies, `r0+r1` for terms, and `r0+r1 = r2+r3` for both."""
    mesh = layout.mesh
    copying = [dim for dim, placement in enumerate(layout.placements) if placement == R]
    steps = [range(0, mesh.shape[d] * mesh.strides[d], mesh.strides[d]) for d in copying]
    copies = [position + sum(offsets) for offsets in product(*steps)]
    names = [
        "..." if at is None else _terms(layout, at, layout.partials) for at in elide(copies, 4)
    ]
    if len(label := " = ".join(names)) <= longest:
        return label
    others = len(copies) * math.prod(mesh.shape[dim] for dim, _ in layout.partials) - 1
    return f"r{mesh.ranks[position]} and {others:,} more"


def _terms(layout: Layout, at: int, partials: tuple[tuple[int, str], ...]) -> str:
    mesh = layout.mesh
    if not partials:
        return f"r{mesh.ranks[at]}"
    dim, kind = partials[0]
    terms = [
        "..." if index is None else _terms(layout, at + index * mesh.strides[dim], partials[1:])
        for index in elide(range(mesh.shape[dim]), 4)
    ]
    return "+".join(terms) if kind == "sum" else f"{kind}({','.join(terms)})"


def meanings(layout: Layout) -> list[tuple[str, str, str]]:
    """For each mesh dim: its name and size, its placement, and what that does, in words."""
    mesh = layout.mesh
    return [
        (f"{name}={mesh.shape[dim]}", repr(layout.placements[dim]), _meaning(layout, dim))
        for dim, name in enumerate(mesh.dim_names)
    ]


def _meaning(layout: Layout, dim: int) -> str:
    placement, size = layout.placements[dim], layout.mesh.shape[dim]
    if size == 1:
        return "does nothing, at size 1"
    if isinstance(placement, Partial):
        kind = {"avg": "mean", "prod": "product"}.get(placement.reduce_type, placement.reduce_type)
        return f"holds {size:,} terms, whose {kind} is the value"
    if not isinstance(placement, Shard):
        return f"holds {size:,} copies"
    axis = placement.dim
    order = [split.mesh_dim for split in layout.splits[axis]]
    what = f"axis {axis}"
    if earlier := order[: order.index(dim)]:
        what = f"{layout.mesh.dim_names[earlier[-1]]}'s pieces of {what}"
    if placement.split_factor > 1:
        return f"cuts {what} into {placement.split_factor:,} sections, and splits each"
    if earlier:
        return f"splits {what} again"
    lengths = [count(piece(layout.shape[axis], size, n, placement.cut)) for n in range(size)]
    return f"splits {what} into {joined(lengths, ' + ', 5)}"


def footprint(layout: Layout, itemsize: int) -> str:
    """How much a rank stores, and which ranks store nothing."""
    lengths = [
        [count(layout.runs_at(at)[axis]) for at in layout.cutters(axis)]
        for axis in range(len(layout.shape))
    ]
    least, most = (itemsize * math.prod(map(pick, lengths)) for pick in (min, max))
    total = in_bytes(layout.size * itemsize)
    text = f"A rank holds {'up to ' * (least < most)}{in_bytes(most)} of the tensor's {total}."
    if least or not most:
        return text
    empty = [f"r{rank}" for rank in layout.mesh.ranks if 0 in layout.local_shape(rank)]
    many = f" ({counted(len(empty), 'rank')})" if len(empty) > 4 else ""
    return f"{text} Empty: {joined(empty, most=4)}{many}."
