"""Pictures of meshes, layouts, reshards and rules."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from simmesh.layout import Layout, ProcessMesh, format_placements
from simmesh.layout.runs import overlap
from simmesh.show import svg, tiles
from simmesh.show.moves import Move, backward_moves, in_short, moves
from simmesh.show.op_rules import RuleTable
from simmesh.show.svg import Figure, box, column, element, grid, row, text
from simmesh.show.words import counted, elide

_MOST_BOXES = 256  # in one rank's miniature
_SLANT = 0.45  # how far a step into the page goes up, and to the right

Extent = tuple[float, float]  # from and to, in pixels


def mesh_figure(mesh: ProcessMesh) -> Figure:
    def rank(position: int) -> Figure:
        label = text(f"r{mesh.ranks[position]}", svg.BLACK, 13)
        return box(max(52, label.width + 16), 36, tiles.COLOURS[0], label, radius=6)

    return svg.titled(f"{mesh}: {counted(mesh.size, 'rank')}", _on_mesh(mesh, rank, 8, 8))


def layout_figure(layout: Layout, dtype: np.dtype) -> Figure:
    """The tensor as a map of its holders, and then what each rank has of it."""
    if not layout.mesh.ndim:
        note = text("It counts as Replicate on whichever mesh it meets.", "dim")
        return svg.titled(f"{dtype} {layout}", note)
    whole = column([text("the tensor", "dim"), _map(layout)], 8)
    held = column([text("what each rank holds", "dim"), ranks_figure(layout, layout)], 8)
    if whole.width + held.width > 820:
        views = column([whole, held], 16)
    else:
        views = row([f._replace(height=max(whole.height, held.height)) for f in (whole, held)], 36)
    meanings = svg.table(tiles.meanings(layout), ["ink", "accent", "dim"])
    notes = [text(tiles.footprint(layout, dtype.itemsize), "dim"), *_key([layout])]
    return svg.titled(f"{dtype} {layout}", meanings, views, *notes)


def reshard_figure(source: Layout, target: Layout, dtype: np.dtype) -> Figure:
    """The ranks before and after each step. Data keeps its colour as it moves."""
    route = moves(source, target, dtype.itemsize)
    colouring = source if any(source.splits) else target
    layouts = [source, *(move.after for move in route)]
    names = [text(format_placements(x.placements), "accent", 14, True) for x in layouts]
    rows = [[names[0], ranks_figure(source, colouring)]]
    for name, move in zip(names[1:], route, strict=True):
        rows += [_step(move), [name, ranks_figure(move.after, colouring)]]
    back = backward_moves(source, target, dtype.itemsize)
    totals = svg.table([("forward", in_short(route)), ("backward", in_short(back))], ["dim", "ink"])
    change = " -> ".join(format_placements(x.placements) for x in (source, target))
    title = f"{dtype} {source.shape} {change} on {source.mesh}"
    return svg.titled(
        title, grid(rows, 18, 12, "^<"), *[totals] * (len(route) != 1), *_key(layouts)
    )


def rules_figure(table: RuleTable) -> Figure:
    header, *rows = table.cells()
    cells = [[text(words, "dim") for words in header]]
    cells += [[text(first, "accent", bold=True), *map(text, rest)] for first, *rest in rows]
    notes = column([text(note, "dim") for note in table.notes], 2)
    title = f"{table.op}: {table.signature}"
    return svg.titled(title, text(table.call, "dim"), grid(cells, 24, 4, "<"), notes)


def _step(move: Move) -> list[Figure]:
    facts = svg.table(move.facts().items(), ["dim", "ink"])
    words = column([text(move.title, size=13, bold=True), facts], 4)
    tip = round(words.height)
    path = f"M6 0V{tip}M0 {tip - 7}l6 7 6-7"
    return [Figure(12, tip, element("path", stroke="dim", d=path, stroke_width=1.5)), words]


def _key(layouts: Sequence[Layout]) -> list[Figure]:
    notes = []
    if any(layout.partials for layout in layouts):
        notes.append(svg.key((box(18, 12, tiles.COLOURS[0], striped=True, radius=2), "one term")))
    if len(layouts[0].shape) > 2:
        deep, down, across = _drawn_axes(layouts)
        words = f"In a box, axis {deep} goes into the page, axis {down} down, axis {across} across."
        notes.append(text(words, "dim", 11))
    return notes


def _map(layout: Layout) -> Figure:
    found = tiles.panels(layout, 6)
    return column([_panel(panel, layout) if panel else text("...", "dim") for panel in found], 10)


def _panel(panel: tiles.Panel, layout: Layout) -> Figure:
    """Tiles grow with their lengths, from a size that holds any label."""
    ndim, gap = len(layout.shape), text("...", "dim")
    heads = [text(str(span or "...") * (ndim > 0), "dim", 11) for span in panel.columns]
    labels = [[text(t.holders, svg.BLACK) if t else gap for t in line] for line in panel.tiles]
    least = 14 + max(label.width for label in [*heads, *(x for line in labels for x in line)])
    down, across = (1, 1, *layout.shape)[-2:]
    scale = (200 if ndim < 3 else 120) / max(down, across, 1)
    widths = _stretched(panel.columns, least, max(across * scale, 70))
    heights = _stretched(panel.rows, 26, max(down * scale, 50) if ndim > 1 else 36)
    cells = [[Figure(0, 0), *heads]]
    for span, line, names, height in zip(panel.rows, panel.tiles, labels, heights, strict=True):
        side = text(str(span or "...") * (ndim > 1), "dim", 11)
        drawn = [
            box(width, height, tile.colour, name) if tile else name
            for tile, name, width in zip(line, names, widths, strict=True)
        ]
        cells.append([side._replace(width=side.width + 4), *drawn])
    title = [text(panel.title, size=11)] if panel.title else []
    return column([*title, grid(cells, 3, align=">^")], 2)


def _stretched(spans: Sequence[tiles.Span | None], least: float, total: float) -> list[float]:
    lengths = [max(len(span.indices), 1) if span else 0 for span in spans]
    return [max(least, total * length / sum(lengths)) for length in lengths]


def _on_mesh(
    mesh: ProcessMesh, draw: Callable[[int], Figure], most_rows: int, most_columns: int
) -> Figure:
    """A figure for each position. The last mesh dim runs across, and the others down."""
    *outer, last = mesh.dim_names
    across, gap = mesh.shape[-1], text("...", "dim")
    columns = elide(range(across), most_columns if across <= most_columns else 5)
    down = range(0, mesh.size, across)
    heads = [gap if n is None else text(f"{last} {n}", "dim", 11) for n in columns]
    cells = [[Figure(0, 0), *heads]]
    for start in elide(down, most_rows if len(down) <= most_rows else 4):
        if start is None:
            cells.append([gap] * len(cells[0]))
            continue
        place = zip(outer, mesh.coordinates[start], strict=False)
        side = text(", ".join(f"{name} {index}" for name, index in place), "dim", 11)
        cells.append([side, *(gap if n is None else draw(start + n) for n in columns)])
    return grid(cells if outer else [line[1:] for line in cells], 6, align=">^" if outer else "^")


def ranks_figure(layout: Layout, colouring: Layout) -> Figure:
    """A card for each rank, with its part of the tensor in the colours of `colouring`'s blocks."""
    miniature = _Miniature(layout, colouring)
    widest = text(f"r{max(layout.mesh.ranks)} {layout.shape_at(0)}", size=11).width

    def card(position: int) -> Figure:
        shape = layout.shape_at(position)
        name = text(f"r{layout.mesh.ranks[position]}", size=11, bold=True)
        caption = row([name, text("empty" if 0 in shape else str(shape), "dim", 11)], 6)
        inside = column([miniature.of(position), caption], 4, "^")
        return box(max(inside.width, widest) + 18, inside.height + 14, "card", inside, radius=6)

    return _on_mesh(layout.mesh, card, 6, 8 if widest < 100 else 5)


def _drawn_axes(layouts: Sequence[Layout]) -> list[int]:
    """Up to three axes, with the split ones for choice."""
    axes = range(len(layouts[0].shape))
    return sorted(sorted(axes, key=lambda a: (any(x.splits[a] for x in layouts), a))[-3:])


class _Miniature:
    """The outline of the whole tensor, with one rank's part filled in as `colouring` has it."""

    def __init__(self, layout: Layout, colouring: Layout) -> None:
        self.layout, self.colouring = layout, colouring
        self.axes = _drawn_axes([layout, colouring])
        self.spans = {axis: tiles.spans(colouring, axis) for axis in self.axes}
        self.lengths = [1] * (3 - len(self.axes)) + [max(layout.shape[a], 1) for a in self.axes]
        cut = sum(bool(layout.splits[a] or colouring.splits[a]) for a in self.axes)
        self.most_parts = round(_MOST_BOXES ** (1 / max(cut, 1)))
        longest = max(self.lengths)
        self.ruled = longest <= 16 and len(self.axes) < 3  # few enough to show every element
        if self.ruled:
            self.sizes = [length * min(14, 72 / longest) for length in self.lengths]
        else:
            self.sizes = [max(64 * length / longest, 32) for length in self.lengths]
        self.depth = self.sizes[0] * _SLANT if len(self.axes) == 3 else 0

    def of(self, position: int) -> Figure:
        _, height, width = self.sizes
        body = self._faces([(0, size) for size in self.sizes], "paper", "line")
        parts = [[((0.0, size), 0)] for size in self.sizes[: 3 - len(self.axes)]]
        parts += [self._parts(position, axis) for axis in self.axes]
        if 0 not in self.layout.shape_at(position):
            # From the back, the bottom and the left, so that nearer faces cover farther ones.
            for pieces in product(parts[0][::-1], parts[1][::-1], parts[2]):
                extents = [extent for extent, _ in pieces]
                colour = tiles.colour(self.colouring, sum(offset for _, offset in pieces))
                body += self._faces(extents, colour, "#39414d" if self.depth else "")
                body += self._faces(extents, svg.STRIPES) if self.layout.partials else ""
        return Figure(width + self.depth, height + self.depth, body + self._rulings())

    def _parts(self, position: int, axis: int) -> list[tuple[Extent, int]]:
        """Where the rank's runs along an axis lie, cut wherever the colour changes."""
        runs, spans = self.layout.runs_at(position)[axis], self.spans[axis]
        room = self.sizes[self.axes.index(axis) - len(self.axes)]
        length, most = max(self.layout.shape[axis], 1), self.most_parts
        parts = [(run, span.offset) for span in spans for run in overlap(runs, (span.indices,))]
        if len(parts) > most:  # too fine to see: one colour for each run
            parts = [(run, parts[0][1]) for run in runs[:: math.ceil(len(runs) / most)]]
        found = []
        for run, offset in parts:
            extent = max(room * len(run) / length, 4)  # a sliver must still be seen
            start = min(room * run.start / length, room - extent)
            found.append(((start, start + extent), offset))
        return found

    def _faces(self, extents: Sequence[Extent], fill: str, stroke: str = "") -> str:
        (near, far), (top, bottom), (left, right) = extents
        shift, back = (near * _SLANT, (far - near) * _SLANT) if self.depth else (0, 0)
        x, y, width, height = left + shift, top + self.depth - shift, right - left, bottom - top
        path = f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h{-width:.1f}z"
        if back:
            path += f"l{back:.1f} {-back:.1f}h{width:.1f}v{height:.1f}l{-back:.1f} {back:.1f}"
            path += f"v{-height:.1f}l{back:.1f} {-back:.1f}l{-back:.1f} {back:.1f}z"
        return element("path", fill, stroke, d=path, stroke_width=0.7, stroke_linejoin="round")

    def _rulings(self) -> str:
        if not self.ruled:
            return ""
        (_, rows, columns), (_, height, width) = self.lengths, self.sizes
        path = "".join(f"M0 {height * n / rows:.1f}h{width:.1f}" for n in range(rows + 1))
        path += "".join(f"M{width * n / columns:.1f} 0v{height:.1f}" for n in range(columns + 1))
        return element("path", stroke="#6b7685", d=path, stroke_width=0.5, opacity=0.45)
