"""`simmesh explain` in the terminal. Colour only helps: the text says everything."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import numpy as np
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from simmesh.layout import Layout, R, format_placements
from simmesh.show.moves import backward_moves, in_short, moves
from simmesh.show.op_rules import RuleTable
from simmesh.show.spelling import spellings
from simmesh.show.tiles import Panel, colour, footprint, meanings, panels
from simmesh.show.words import as_slices, elide, in_bytes

_MOST_RANKS = 12  # in the table of ranks


def print_layout(layout: Layout, dtype: np.dtype, console: Console) -> None:
    spelled = [(stack, str(spelling)) for stack, spelling in spellings(layout).items()]
    _print(
        console,
        [Text(f"{dtype} {layout}", "bold"), *_aligned(meanings(layout))],
        [*_map(layout, console), *_key(layout)],
        [*_ranks(layout, dtype.itemsize), Text(f"  {footprint(layout, dtype.itemsize)}")],
        _aligned(spelled, "dim"),
    )


def print_reshard(source: Layout, target: Layout, dtype: np.dtype, console: Console) -> None:
    route = moves(source, target, dtype.itemsize)
    change = " -> ".join(format_placements(layout.placements) for layout in (source, target))
    blocks = [[Text(f"{dtype} {source.shape} {change} on {source.mesh}", "bold")]]
    blocks.append(_map(source, console))
    for number, move in enumerate(route, 1):
        title = Text(f"{number}. {move.title}", "bold")
        blocks += [[title, *_aligned(move.facts().items(), "dim")], _map(move.after, console)]
    back = backward_moves(source, target, dtype.itemsize)
    totals = [("forward", in_short(route)), ("backward", in_short(back))]
    _print(console, *blocks, [Text("In all", "bold"), *_aligned(totals, "dim")])


def print_rules(table: RuleTable, console: Console) -> None:
    header, *rows = _aligned(table.cells())
    header.stylize("dim")
    title = [Text(f"{table.op}: {table.signature}", "bold"), Text(f"  {table.call}")]
    _print(console, title, [header, *rows], [Text(f"  {note}") for note in table.notes])


def _print(console: Console, *blocks: Sequence[Text]) -> None:
    text = Text("\n\n").join(Text("\n").join(block) for block in blocks)
    console.print(text, soft_wrap=True)  # a line that is folded is no longer a picture


def _aligned(rows: Iterable[Sequence[str]], first_style: str = "") -> list[Text]:
    table = list(rows)
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        lines.append(Text(f"  {'  '.join(cells)}".rstrip()))
        lines[-1].stylize(first_style, 2, 2 + len(row[0]))
    return lines


def _ranks(layout: Layout, itemsize: int) -> list[Text]:
    mesh, positions = layout.mesh, range(layout.mesh.size)
    shown = elide(positions, _MOST_RANKS if mesh.size <= _MOST_RANKS else 5)
    rows = [["rank", *mesh.dim_names, "holds", "shape", "size"]]
    for at in shown:
        if at is None:
            rows.append(["..."] + [""] * (len(rows[0]) - 1))
            continue
        shape = layout.shape_at(at)
        held = f"[{', '.join(map(as_slices, layout.runs_at(at)))}]" if shape else "the value"
        held = "nothing" if 0 in shape else f"a term of {held}" if layout.partials else held
        size = in_bytes(math.prod(shape) * itemsize)
        rows.append([f"r{mesh.ranks[at]}", *map(str, mesh.coordinates[at]), held, str(shape), size])
    header, *lines = _aligned(rows)
    header.stylize("dim")
    for at, line in zip(shown, lines, strict=True):
        if at is not None and 0 not in layout.shape_at(at):
            line.stylize(f"black on {colour(layout, at)}", 2, 3 + len(str(mesh.ranks[at])))
    return [header, *lines]


def _key(layout: Layout) -> list[Text]:
    copied = any(
        p == R and n > 1 for p, n in zip(layout.placements, layout.mesh.shape, strict=True)
    )
    signs = ["= joins copies"] * copied
    signs += ["+ joins terms that are yet to be added"] * ("sum" in dict(layout.partials).values())
    return [Text(f"  {'; '.join(signs)}", "dim")] if signs else []


def _map(layout: Layout, console: Console) -> list[Text]:
    """As many columns of tiles as the terminal has room for, and then shorter labels."""
    for longest_label, most_columns in product((30, 16), (16, 12, 8, 6, 5, 4, 3)):
        lines: list[Text] = []
        for panel in panels(layout, most_columns, longest_label):
            lines += [Text()] * bool(lines)
            lines += _panel(panel, layout, console.options.ascii_only) if panel else [Text("  ...")]
        if max(line.cell_len for line in lines) <= console.width:
            break
    return lines


def _panel(panel: Panel, layout: Layout, ascii_only: bool) -> Iterator[Text]:
    bar, dash, *joints = list("|-+++++++++" if ascii_only else "│─┌┬┐├┼┤└┴┘")
    ndim, corner = len(layout.shape), format_placements(layout.placements)
    heads = [str(span or "...") * (ndim > 0) for span in panel.columns]
    sides = [str(span or "...") * (ndim > 1) for span in panel.rows]
    margin = 3 + max(map(len, [corner, *sides]))
    widths = [
        4 + max(len(head), *(len(tile.holders) if tile else 0 for tile in column))
        for head, column in zip(heads, zip(*panel.tiles, strict=True), strict=True)
    ]

    def rule(left: str, middle: str, right: str) -> Text:
        return Text(" " * margin + left + middle.join(dash * width for width in widths) + right)

    if panel.title:
        yield Text(f"  {panel.title}")
    ruler = " ".join(head.center(width) for head, width in zip(heads, widths, strict=True))
    yield Text.assemble(
        (f"  {corner}", "bold"), (f"{'':{margin - len(corner) - 1}}{ruler}".rstrip(), "dim")
    )
    for number, (side, tiles) in enumerate(zip(sides, panel.tiles, strict=True)):
        yield rule(*joints[3:6]) if number else rule(*joints[:3])
        line = Text.assemble((side.rjust(margin - 1), "dim"), " ", bar)
        for tile, width in zip(tiles, widths, strict=True):
            label, style = (tile.holders, f"black on {tile.colour}") if tile else ("...", "dim")
            line.append(label.center(width), style).append(bar)
        yield line
    yield rule(*joints[6:])
