"""A small SVG toolkit. Figures know their size and are set side by side, so none can overlap."""

import unicodedata
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from simmesh.show.words import printable

# Each role's colour on a light page and on a dark one. The light one is written into the
# element, for viewers that know no CSS.
THEME = {
    "paper": ("#ffffff", "#161a20"),
    "card": ("#f1f3f6", "#242a33"),
    "line": ("#c3c9d2", "#4a5360"),
    "dim": ("#626c7a", "#9aa5b3"),
    "ink": ("#1c222b", "#e6eaf0"),
    "accent": ("#2f6fd0", "#7db0f5"),
    "good": ("#b5e2c4", "#27573c"),
    "near": ("#f3d67c", "#9a7a1e"),
    "bad": ("#cf3535", "#f47c74"),
}
BLACK = "#14181e"  # on the tiles' colours, which are the same in both themes
STRIPES = "url(#simmesh-stripes)"
FONT = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_ADVANCE = 0.61  # of a character of these fonts, in ems
_MARGIN = 16

_DARK = "".join(
    f".simmesh .f-{role}{{fill:{dark}}}.simmesh .s-{role}{{stroke:{dark}}}"
    for role, (_, dark) in THEME.items()
)
_HEAD = (
    f"<style>@media (prefers-color-scheme:dark){{{_DARK}}}</style>\n"
    '<pattern id="simmesh-stripes" width="6" height="6" patternUnits="userSpaceOnUse" '
    'patternTransform="rotate(45)">'
    '<rect width="2.5" height="6" fill="#fff" opacity=".7"/></pattern>'
)


class Figure(NamedTuple):
    width: float
    height: float
    body: str = ""

    def at(self, x: float, y: float) -> str:
        if not self.body or not (x or y):
            return self.body
        return f'<g transform="translate({_number(x)} {_number(y)})">{self.body}</g>\n'


def element(
    tag: str, fill: str = "none", stroke: str = "", inside: str = "", **attributes: float | str
) -> str:
    """`fill` and `stroke` are roles of the theme, or plain colours. `inside` is markup."""
    paints = {"fill": fill, "stroke": stroke}
    roles = " ".join(f"{kind[0]}-{paint}" for kind, paint in paints.items() if paint in THEME)
    attributes |= {kind: THEME.get(paint, (paint,))[0] for kind, paint in paints.items()}
    written = "".join(
        f' {name.replace("_", "-")}="{value if isinstance(value, str) else _number(value)}"'
        for name, value in (attributes | {"class": roles}).items()
        if value != ""
    )
    return f"<{tag}{written}>{inside}</{tag}>" if inside else f"<{tag}{written}/>"


def tooltip(words: str) -> str:
    return f"<title>{escape(printable(words))}</title>" if words else ""


def text(
    words: str, role: str = "ink", size: int = 12, bold: bool = False, tip: str = ""
) -> Figure:
    words = printable(words)
    cells = sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in words)
    inside, weight = escape(words) + tooltip(tip), "bold" * bold
    body = element("text", role, "", inside, y=size * 1.05, font_size=size, font_weight=weight)
    return Figure(cells * size * _ADVANCE, size * 1.4, body if words else "")


def box(
    width: float,
    height: float,
    fill: str,
    label: Figure | None = None,
    *,
    radius: float = 4,
    striped: bool = False,
    tip: str = "",
) -> Figure:
    """A filled rectangle, with the label at its centre."""
    body = element("rect", fill, "", tooltip(tip), width=width, height=height, rx=radius)
    if striped:
        body += element("rect", STRIPES, width=width, height=height, rx=radius)
    if label:
        body += label.at((width - label.width) / 2, (height - label.height) / 2)
    return Figure(width, height, body)


def grid(
    rows: Sequence[Sequence[Figure]], gap: float = 8, row_gap: float | None = None, align: str = "^"
) -> Figure:
    """A table of figures. `align` has <, ^ or > for each column; its last serves the rest."""
    row_gap = gap if row_gap is None else row_gap
    widths = [max(cell.width for cell in cells) for cells in zip(*rows, strict=True)]
    shares = ["<^>".index(sign) / 2 for sign in align.ljust(len(widths), align[-1])]
    parts, y = [], 0.0
    for cells in rows:
        x, height = 0.0, max(cell.height for cell in cells)
        for cell, width, share in zip(cells, widths, shares, strict=False):
            parts.append(cell.at(x + (width - cell.width) * share, y + (height - cell.height) / 2))
            x += width + gap
        y += height + row_gap
    return Figure(sum(widths) + gap * (len(widths) - 1), y - row_gap, "".join(parts))


def row(figures: Iterable[Figure], gap: float = 8) -> Figure:
    return grid([list(figures)], gap)


def column(figures: Iterable[Figure], gap: float = 8, align: str = "<") -> Figure:
    return grid([[figure] for figure in figures], gap, align=align)


def table(rows: Iterable[Sequence[str]], roles: Sequence[str], gap: float = 14) -> Figure:
    """Words in columns, each column in its role's colour."""
    cells = [[text(*cell) for cell in zip(words, roles, strict=True)] for words in rows]
    return grid(cells, gap, 2, "<")


def key(*entries: tuple[Figure, str]) -> Figure:
    """A legend: each sample with its meaning."""
    return row([row([sample, text(words, "dim", 11)], 6) for sample, words in entries], 16)


def titled(title: str, *parts: Figure) -> Figure:
    return column([text(title, size=14, bold=True), *parts], 12)


def document(figure: Figure, description: str) -> str:
    """A whole SVG image. It brings its own paper, so it is legible on any page."""
    width, height = round(figure.width + 2 * _MARGIN), round(figure.height + 2 * _MARGIN)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="simmesh" width="{width}" '
        f'height="{height}" viewBox="0 0 {width} {height}" font-family="{FONT}" role="img" '
        f'aria-label="{escape(printable(description))}">\n{_HEAD}\n'
        f"{box(width, height, 'paper', radius=8).body}\n{figure.at(_MARGIN, _MARGIN)}</svg>\n"
    )


def _number(value: float) -> str:
    return f"{value:.2f}".rstrip("0").removesuffix(".")
