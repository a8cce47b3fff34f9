"""A rank program as a picture: a row for each rank, time to the right, and links between rows."""

from itertools import accumulate

from simmesh.dist.chart import WAITS_FOR, Chart, Link, Span
from simmesh.dist.timeline import SIGNS, Timeline
from simmesh.show import svg
from simmesh.show.svg import BLACK, Figure, element, text, tooltip
from simmesh.show.tiles import COLOURS
from simmesh.show.words import shortened

_BAR, _ROW, _LONGEST_LABEL = 22, 42, 12
_ARROW_COLUMN, _GROUP_COLUMN = 7, 18


def timeline_figure(timeline: Timeline) -> Figure:
    chart = timeline.chart()
    canvas = _Canvas(chart)
    names = [text(f"rank {timeline.mesh.ranks[at]}", "dim") for at in chart.positions]
    calls = [
        text(timeline.last_call(at), "bad" if at in timeline.blocked else "dim")
        for at in chart.positions
    ]
    rows = svg.row([_beside_rows(names), canvas.figure(), _beside_rows(calls)], 10)
    kinds = {link.kind for link in chart.links}
    key = [(svg.box(18, 12, COLOURS[0], radius=3), "work"), (svg.box(18, 12, "card"), "idle")]
    key += [(_sample(kind), kind) for kind in SIGNS if kind in kinds]
    return svg.titled(timeline.caption(chart), rows, svg.key(*key))


class _Canvas:
    """Each tick starts with its links, in columns, and goes on with its work."""

    def __init__(self, chart: Chart) -> None:
        self.chart = chart
        self.tick = max([22, *((_label(s).width + 8) / (s.stop - s.start) for s in chart.spans)])
        self.links: list[tuple[float, Link]] = []
        self.work_at: dict[int, float] = {}
        self.width = 0.0
        for tick in range(chart.ticks.start, chart.ticks.stop + 1):
            columns = chart.columns.get(tick, [])
            edges = list(accumulate(map(_column_width, columns), initial=self.width))
            for links, left, right in zip(columns, edges, edges[1:], strict=False):
                self.links += [((left + right) / 2, link) for link in links]
            self.work_at[tick] = edges[-1]
            self.width = edges[-1] + self.tick * (tick < chart.ticks.stop)
        # Labels that start alike share a colour, such as F0, F1 and F2.
        self.sorts = list(dict.fromkeys(span.label.rstrip("0123456789") for span in chart.spans))

    def figure(self) -> Figure:
        rows = range(len(self.chart.positions))
        parts = [svg.box(self.width, _BAR, "card").at(0, row * _ROW) for row in rows]
        parts += map(self._span, self.chart.spans)
        parts += (_link(link, x, self.chart.rows_of(link)) for x, link in self.links)
        return Figure(self.width, rows[-1] * _ROW + _BAR, "".join(parts))

    def _span(self, span: Span) -> str:
        left, right = self.work_at[span.start] + 1, self.work_at[span.stop - 1] + self.tick - 1
        colour = COLOURS[self.sorts.index(span.label.rstrip("0123456789")) % len(COLOURS)]
        bar = svg.box(right - left, _BAR, colour, _label(span), tip=span.label)
        return bar.at(left, self.chart.positions.index(span.position) * _ROW)


def _label(span: Span) -> Figure:
    return text(shortened(span.label, _LONGEST_LABEL), BLACK, 11)


def _column_width(links: list[Link]) -> float:
    return _ARROW_COLUMN if all(link.kind == "send" for link in links) else _GROUP_COLUMN


def _link(link: Link, x: float, rows: list[int]) -> str:
    centres = [row * _ROW + _BAR / 2 for row in rows]
    if link.is_arrow:
        down = 1 if rows[0] <= rows[1] else -1
        start, end = centres[0] + down * 5, centres[1] - down * _BAR / 2
        drawn = _arrow(x, start, end, "bad" if link.kind == WAITS_FOR else "ink")
    else:
        drawn = _line(x, min(centres), max(centres), "accent")
        drawn += "".join(_badge(link.kind).at(x - 8, centre - 8) for centre in centres)
    return f"<g>{tooltip(link.note)}{drawn}</g>\n"


def _line(x: float, start: float, end: float, role: str) -> str:
    return element("line", "none", role, x1=x, y1=start, x2=x, y2=end, stroke_width=1.5)


def _arrow(x: float, start: float, end: float, role: str) -> str:
    back = end - 7 if end > start else end + 7
    head = f"{x:.1f},{end:.1f} {x - 3.5:.1f},{back:.1f} {x + 3.5:.1f},{back:.1f}"
    tail = element("circle", role, cx=x, cy=start, r=2)
    return tail + _line(x, start, back, role) + element("polygon", role, points=head)


def _badge(kind: str) -> Figure:
    return svg.box(16, 16, "accent", text(SIGNS[kind], "paper", 11, bold=True), radius=8)


def _sample(kind: str) -> Figure:
    if kind in ("send", WAITS_FOR):
        return Figure(8, 18, _arrow(4, 1, 17, "bad" if kind == WAITS_FOR else "ink"))
    return _badge(kind)


def _beside_rows(labels: list[Figure]) -> Figure:
    placed = (
        label.at(0, row * _ROW + (_BAR - label.height) / 2) for row, label in enumerate(labels)
    )
    height = (len(labels) - 1) * _ROW + _BAR
    return Figure(max(label.width for label in labels), height, "".join(placed))
