"""The timeline of a rank program: ranks against time, as text here and as SVG in `show`."""

from __future__ import annotations

import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from simmesh.dist.arguments import whole_number
from simmesh.dist.chart import WAITS_FOR, Chart, Clocks, Link, arrange
from simmesh.dist.rank import this_rank
from simmesh.dist.steps import Meeting, Operation, Step, Work
from simmesh.layout import ProcessMesh
from simmesh.layout.drawable import Drawable

_MOST_RANKS, _MOST_TICKS, _LONGEST_LABEL = 16, 120, 8
SIGNS = {
    "send": "o",
    "all_reduce": "R",
    "all_gather": "G",
    "reduce_scatter": "S",
    "all_to_all": "A",
    "broadcast": "*",
    "shift": ">",
    "barrier": "#",
    WAITS_FOR: "X",
}


def mark(label: str, ticks: int = 1) -> None:
    """Note on the timeline that this rank now works on `label`, for a whole number of `ticks`.

    It changes no result. In a program with no marks, a rank works for a tick before it gives data.
    """
    rank = this_rank("mark")
    if whole_number("mark", "ticks", ticks) < 1:
        raise ValueError(f"mark's ticks must be at least 1, not {ticks}")
    rank.steps.append(Work(str(label), int(ticks)))


class Timeline(Drawable):
    """When each rank of a program on `mesh` works and waits. Print it, or take its `svg()`.

    `sm.spawn`'s results have one, and so has a `sm.DeadlockError`.

    >>> def relay():
    ...     if sm.dist.get_rank() == 1:
    ...         sm.dist.recv(0)
    ...     sm.dist.mark("F")
    ...     if sm.dist.get_rank() == 0:
    ...         sm.dist.send(1.0, 1)
    >>> print(sm.spawn(relay, "pp=2").timeline)
    rank 0  F=o..
              v
    rank 1  ..oF=
    pp=2: 2 ticks, 50% idle
    = work  . idle  o send
    """

    def __init__(self, mesh: ProcessMesh) -> None:
        self.mesh = mesh
        self.steps: defaultdict[int, list[Step]] = defaultdict(list)  # by position
        self.meetings: list[Meeting] = []
        # After a deadlock: the call that each position is in, and the waits that are its cause.
        self.blocked: dict[int, Operation] = {}
        self.waits_for: list[tuple[int, int]] = []

    @cached_property
    def _clocks(self) -> Clocks:
        return Clocks(self.steps, self.meetings)

    @property
    def ticks(self) -> int:
        """How long the program takes, if communication is free."""
        return self._clocks.end

    @property
    def idle(self) -> float:
        """The share of all ranks' time in which they do not work: a pipeline's bubble."""
        busy = sum(span.stop - span.start for span in self._clocks.spans)
        return 1 - busy / (self.ticks * self.mesh.size) if self.ticks else 0.0

    def svg(self) -> str:
        """The picture, as the text of an SVG file."""
        return self._repr_html_()

    def chart(self) -> Chart:
        """A large program is cut to its first ranks and ticks, or to those of its deadlock."""
        involved = [position for pair in self.waits_for for position in pair]
        positions = sorted(islice(dict.fromkeys([*involved, *range(self.mesh.size)]), _MOST_RANKS))
        start = max(self.ticks - _MOST_TICKS, 0) if self.blocked else 0
        waits = [Link(WAITS_FOR, pair, self.ticks, "") for pair in self.waits_for]
        ticks = range(start, min(start + _MOST_TICKS, self.ticks))
        return arrange(self._clocks.spans, self._clocks.links + waits, positions, ticks)

    def caption(self, chart: Chart) -> str:
        words = f"{self.mesh}: {self.ticks:,} tick{'s' * (self.ticks != 1)}, "
        words += "then a deadlock" if self.blocked else f"{self.idle:.0%} idle"
        if len(chart.positions) < self.mesh.size or len(chart.ticks) < self.ticks:
            words += f"; {len(chart.positions)} ranks shown, from tick {chart.ticks.start:,}"
            words += f" to {chart.ticks.stop:,}"
        return words

    def last_call(self, position: int) -> str:
        """Where a rank is when a deadlock closes."""
        if operation := self.blocked.get(position):
            return f"{operation.describe()}, {operation.source}"
        return "finished" if self.blocked else ""

    def __repr__(self) -> str:
        chart = self.chart()
        names = [f"rank {self.mesh.ranks[position]}" for position in chart.positions]
        margin, width = max(map(len, names)) + 2, shutil.get_terminal_size().columns
        bands = [[""] * (2 * len(names) - 1)]  # a line for each rank, and one between each two
        for column in _columns(chart):
            if margin + len(bands[-1][0]) + len(column[0]) > width:
                bands.append([""] * len(column))
            bands[-1] = [line + cell for line, cell in zip(bands[-1], column, strict=True)]
        for band in bands:
            for row, (name, position) in enumerate(zip(names, chart.positions, strict=True)):
                ending = self.last_call(position) if band is bands[-1] else ""
                band[2 * row] = f"{name:{margin}}{band[2 * row]}  {ending}"
            band[1::2] = [" " * margin + line for line in band[1::2]]
        drawn = "\n\n".join("\n".join(line.rstrip() for line in band) for band in bands)
        kinds = {link.kind for link in chart.links}
        key = ["= work", ". idle", *(f"{SIGNS[kind]} {kind}" for kind in SIGNS if kind in kinds)]
        return "\n".join([drawn, self.caption(chart), *textwrap.wrap("  ".join(key), width)])


def _columns(chart: Chart) -> Iterator[list[str]]:
    """The text of the chart from left to right: a cell for each rank, and one between each two."""
    width = min(max([2, *(len(span.label) for span in chart.spans)]), _LONGEST_LABEL)
    working = {(s.position, tick): s for s in chart.spans for tick in range(s.start, s.stop)}

    def cell(position: int, tick: int) -> str:
        if (span := working.get((position, tick))) is None:
            return "." * width
        return (span.label[:width] if span.start == tick else "").ljust(width, "=")

    def spaced(cells: list[str]) -> list[str]:
        return [part for each in cells for part in (each, " " * len(each))][:-1]

    def between(position: int, tick: int) -> str:
        """What a rank shows where others have a link."""
        before, after = working.get((position, tick - 1)), working.get((position, tick))
        return "." if not before and not after else "=" if before is after else " "

    for tick in range(chart.ticks.start, chart.ticks.stop + 1):
        for links in chart.columns.get(tick, []):
            column = spaced([between(position, tick) for position in chart.positions])
            for link in links:
                _draw(link, chart.rows_of(link), column)
            yield column
        if tick < chart.ticks.stop:
            yield spaced([cell(position, tick) for position in chart.positions])


def _draw(link: Link, rows: list[int], column: list[str]) -> None:
    stroke = "|" if not link.is_arrow else "v" if rows[0] < rows[1] else "^"
    for line in range(2 * min(rows), 2 * max(rows)):
        column[line] = stroke if line % 2 else "|"
    for row in rows:
        column[2 * row] = SIGNS[link.kind]
