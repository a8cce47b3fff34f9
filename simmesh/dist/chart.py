"""Lay a finished rank program out in time, for the terminal and for SVG alike.

Time is counted in ticks of work. Communication takes none, but happens only when the last of its
ranks has come, so all that a chart shows as idle is waiting.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from simmesh.dist.steps import Key, Meeting, Operation, Step, Wait, Work

WAITS_FOR = "waits for"


class Span(NamedTuple):
    """A rank at work."""

    position: int
    start: int
    stop: int
    label: str


class Link(NamedTuple):
    """A line between ranks: a collective's group, or else from the first position to the second."""

    kind: str
    positions: tuple[int, ...]
    tick: int
    note: str

    @property
    def is_arrow(self) -> bool:
        return self.kind in ("send", WAITS_FOR)


class Clocks:
    """Replays the steps. Without marked work, a rank works for a tick before it gives data."""

    def __init__(self, steps: Mapping[int, Sequence[Step]], meetings: Sequence[Meeting]) -> None:
        self.spans: list[Span] = []
        self.links: list[Link] = []
        self._is_marked = any(isinstance(step, Work) for own in steps.values() for step in own)
        self._left = {position: iter(own) for position, own in steps.items()}
        self._now = dict.fromkeys(steps, 0)
        self._posted: dict[Key, int] = {}
        self._met: dict[Key, int] = {}
        for _, operations in meetings:
            tick, first = max(map(self._tick_of, operations)), operations[0]
            self._met |= {operation.key: tick for operation in operations}
            positions = tuple(operation.position for operation in operations)
            self.links.append(
                Link(first.kind, positions, tick, f"{first.describe()}, {first.source}")
            )
        for position, left in self._left.items():
            for step in left:
                self._take(position, step)
        self.end = max(self._now.values(), default=0)

    def _tick_of(self, operation: Operation) -> int:
        while operation.key not in self._posted:
            self._take(operation.position, next(self._left[operation.position]))
        return self._posted[operation.key]

    def _take(self, position: int, step: Step) -> None:
        if isinstance(step, Work):
            start = self._now[position]
            self._now[position] += step.ticks
            self.spans.append(Span(position, start, start + step.ticks, step.label))
        elif isinstance(step, Operation):
            if step.shapes and not self._is_marked:
                self._take(position, Work("", 1))
            self._posted[step.key] = self._now[position]
        elif isinstance(step, Wait):
            self._now[position] = max(self._now[position], self._met.get(step.operation.key, 0))


class Chart(NamedTuple):
    """The part of a timeline that is drawn."""

    positions: list[int]  # one for each row
    ticks: range
    spans: list[Span]
    columns: dict[int, list[list[Link]]]  # at the start of each tick: links that do not overlap

    def rows_of(self, link: Link) -> list[int]:
        return [self.positions.index(position) for position in link.positions]

    @property
    def links(self) -> Iterator[Link]:
        return (link for columns in self.columns.values() for links in columns for link in links)


def arrange(spans: list[Span], links: list[Link], positions: list[int], ticks: range) -> Chart:
    """Keep what lies in these rows and ticks, and give each link the first column that is free."""
    rows = {position: row for row, position in enumerate(positions)}
    columns: defaultdict[int, list[list[Link]]] = defaultdict(list)
    free: defaultdict[tuple[int, int], int] = defaultdict(int)
    for link in links:
        shown = tuple(position for position in link.positions if position in rows)
        if not ticks.start <= link.tick <= ticks.stop or len(shown) < 1 + link.is_arrow:
            continue
        crossed = range(rows[min(shown)], rows[max(shown)] + 1)
        column = max(free[link.tick, row] for row in crossed)
        if link.kind == WAITS_FOR:
            column = len(columns[link.tick])
        if column == len(columns[link.tick]):
            columns[link.tick].append([])
        columns[link.tick][column].append(link._replace(positions=shown))
        free |= {(link.tick, row): column + 1 for row in crossed}
    cut = [
        span._replace(start=max(span.start, ticks.start), stop=min(span.stop, ticks.stop))
        for span in spans
        if span.position in rows and span.start < ticks.stop and span.stop > ticks.start
    ]
    return Chart(positions, ticks, cut, dict(columns))
