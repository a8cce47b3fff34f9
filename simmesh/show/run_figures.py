"""Pictures of what a run did: its collectives, its routing, its losses and its errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from simmesh.comm.tracing import Trace
from simmesh.compare.finding import Finding, listing
from simmesh.layout import ProcessMesh
from simmesh.show import svg
from simmesh.show.svg import Figure, box, column, element, grid, row, text
from simmesh.show.tiles import COLOURS
from simmesh.show.words import counted, in_bytes, joined, shortened

if TYPE_CHECKING:
    from simmesh.moe.record import Routing

_MOST_CALLS = 24  # of a trace, before they are added up by kind
_MOST_TOKENS = _MOST_EXPERTS = 32
_MOST_COLUMNS = 32  # of the error map
_BAR = 140
_BLUE = "#2f6fd0"  # stands out from the broad curve in both themes
_NOTHING = Figure(0, 0)


def trace_figure(trace: Trace) -> Figure:
    """A bar for each collective, in order; for a long trace, one for each mesh dim and kind."""
    calls = trace.collectives
    if not calls:
        return text("no communication", "dim")
    title = f"{counted(len(calls), 'collective')}, {in_bytes(trace.bytes)}"
    if len(calls) > _MOST_CALLS:
        return svg.titled(title, traffic_figure(trace))
    return svg.titled(title, _bars([(c.mesh_dim, c.kind, c.bytes, c.what) for c in calls]))


def traffic_figure(trace: Trace) -> Figure:
    sizes: dict[tuple[str, str], list[int]] = {}
    for call in trace.collectives:
        sizes.setdefault((call.mesh_dim or "", call.kind), []).append(call.bytes)
    in_order = sorted(sizes, key=lambda key: (not key[0], key))
    rows = [(*key, sum(sizes[key]), counted(len(sizes[key]), "call")) for key in in_order]
    return _bars(rows) if rows else text("no communication", "dim")


def _bars(rows: Sequence[tuple[str | None, str, int, str]]) -> Figure:
    dims, longest = list(dict.fromkeys(dim for dim, *_ in rows)), max(r[2] for r in rows) or 1
    cells = [
        [
            text(shortened(dim or "between meshes", 24), "accent"),
            text(kind),
            text(in_bytes(sent)),
            box(max(_BAR * sent / longest, 2), 12, _colour(dims.index(dim)), radius=2),
            text(shortened(note, 60), "dim"),
        ]
        for dim, kind, sent, note in rows
    ]
    return grid(cells, 14, 4, "<<><")


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def routing_figure(routing: Routing) -> Figure:
    """Tokens, their experts, each expert's load and drops, and the ranks that hold it."""
    (n_token, topk), loads = routing.experts.shape, routing.tokens_by_expert.tolist()
    asked = routing.tokens_by_expert + routing.drops_by_expert
    shown = sorted(sorted(range(len(loads)), key=lambda e: -asked[e])[:_MOST_EXPERTS])
    tokens = range(min(n_token, _MOST_TOKENS))
    height = max(20 * len(tokens), 30 * len(shown))
    names = _spaced([text(f"token {token}", "dim", 11) for token in tokens], height)
    picture = row(
        [names, _wires(routing, tokens, shown, height), _experts(routing, shown, height)], 4
    )
    dropped, mean = int(routing.dropped.sum()), sum(loads) / len(loads)
    title = f"{counted(n_token, 'token')}, top-{topk} of {counted(len(loads), 'expert')}"
    notes = [
        f"{dropped:,} of {counted(n_token * topk, 'slot')} dropped. "
        f"Load: least {min(loads):,}, mean {mean:,.1f}, most {max(loads):,}."
    ]
    notes += [f"Lines show the first {len(tokens)} tokens."] * (len(tokens) < n_token)
    notes += [f"The {len(shown)} busiest experts are drawn."] * (len(shown) < len(loads))
    key = [svg.key((_wire("M0 6h24", None, 24, 12), "dropped"))] if dropped else []
    return svg.titled(title, picture, column([*(text(note, "dim") for note in notes), *key], 4))


def _spaced(figures: Sequence[Figure], height: float) -> Figure:
    """Each figure in the middle of its equal share of the height."""
    parts = [
        f.at(0, height * (n + 0.5) / len(figures) - f.height / 2) for n, f in enumerate(figures)
    ]
    return Figure(max((f.width for f in figures), default=0), height, "".join(parts))


def _wire(path: str, expert: int | None, width: float = 0, height: float = 0) -> Figure:
    colour, dashes = ("bad", "4 3") if expert is None else (_colour(expert), "")
    body = element("path", stroke=colour, d=path, stroke_width=1.8, stroke_dasharray=dashes)
    return Figure(width, height, body)


def _wires(routing: Routing, tokens: range, shown: list[int], height: float) -> Figure:
    wires = []
    for token in tokens:
        for kept, chosen in zip(routing.experts[token], routing.chosen[token], strict=True):
            expert, start = int(chosen if kept < 0 else kept), height * (token + 0.5) / len(tokens)
            if expert in shown:
                end = height * (shown.index(expert) + 0.5) / len(shown)
                path = f"M0 {start:.1f}C90 {start:.1f} 90 {end:.1f} 180 {end:.1f}"
                wires.append(_wire(path, None if kept < 0 else expert).body)
            elif expert < 0:  # the gate does not tell where it would have gone
                wires.append(_wire(f"M0 {start:.1f}h24", None).body)
    return Figure(180, height, "\n".join(wires))


def _experts(routing: Routing, shown: list[int], height: float) -> Figure:
    """One card for each set of ranks, around the experts that it holds."""
    loads, drops = routing.tokens_by_expert.tolist(), routing.drops_by_expert.tolist()
    unit = _BAR / max(1, *(loads[expert] + drops[expert] for expert in shown))
    name_width, lines = text(f"expert {shown[-1]}").width + 14, []
    for expert in shown:
        name = box(name_width, 20, _colour(expert), text(f"expert {expert}", svg.BLACK))
        kept, turned_away = loads[expert] * unit, drops[expert] * unit
        bar = box(kept, 10, _colour(expert), radius=1).body
        bar += _wire(f"M{kept:.1f} 5h{turned_away:.1f}", None).body * bool(turned_away)
        lost = text(f"+{drops[expert]:,} dropped" * bool(drops[expert]), "bad", 11)
        lines.append(row([name, Figure(_BAR, 10, bar), text(f"{loads[expert]:,}"), lost]))
    experts, share = _spaced(lines, height), height / len(shown)
    homes = [
        (text(joined([f"r{rank}" for rank in ranks], " ", 4), bold=True), len(list(members)))
        for ranks, members in groupby(shown, lambda expert: routing.expert_ranks[expert])
    ]
    width, cards, top = experts.width + max(name.width for name, _ in homes) + 32, "", 0.0
    for name, size in homes:
        cards += box(width, size * share - 4, "card", radius=6).at(0, top + 2)
        cards += name.at(experts.width + 22, top + (size * share - name.height) / 2)
        top += size * share
    return Figure(width, height, cards + experts.at(6, 0))


def loss_figure(losses: Sequence[float], reference: Sequence[float]) -> Figure:
    """Both curves on one pair of axes. Where they agree, the thin one runs inside the broad one."""
    width, height, steps = 480, 150, max(len(losses), len(reference))
    finite = [loss for loss in (*losses, *reference) if math.isfinite(loss)] or [0.0]
    # Halves keep the widest range finite, and a margin keeps rounding from filling the picture.
    middle, reach = min(finite) / 2 + max(finite) / 2, max(finite) / 2 - min(finite) / 2
    reach = max(reach, abs(middle) / 100) or 1
    levels = [middle + reach, middle, middle - reach]
    ticks = _spaced([text(f"{level:.4g}", "dim", 11) for level in levels], height)

    def x_of(step: int) -> float:
        return 20 + (width - 40) * (step / (steps - 1) if steps > 1 else 0.5)

    def curve(values: Sequence[float], colour: str, thickness: float) -> str:
        path, drawing = "", False
        for step, value in enumerate(values):
            if math.isfinite(value):
                y = height / 2 - height / 3 * ((value - middle) / reach)
                path += f"{'L' if drawing else 'M'}{x_of(step):.1f} {y:.1f}h0"
            drawing = math.isfinite(value)
        ends = {"stroke_linecap": "round", "stroke_linejoin": "round"}
        size = thickness * (2.5 if steps == 1 else 1)
        return element("path", "none", colour, "", d=path, stroke_width=size, **ends)

    lines = "".join(f"M0 {height * n / 6:.1f}h{width}" for n in (1, 3, 5))
    body = element("path", stroke="line", d=lines, stroke_width=0.6)
    body += curve(reference, COLOURS[1], 7) + curve(losses, _BLUE, 2)
    marks = [(step, text(str(step), "dim", 11)) for step in range(0, steps, -(-steps // 8) or 1)]
    axis = Figure(width, 16, "".join(mark.at(x_of(n) - mark.width / 2, 0) for n, mark in marks))
    plot = grid([[ticks, Figure(width, height, body)], [text("step", "dim", 11), axis]], 8, 0, ">")
    key = svg.key((box(20, 2, _BLUE), "parallel"), (box(20, 7, COLOURS[1]), "one rank"))
    broken = sum(not math.isfinite(loss) for loss in (*losses, *reference))
    note = text(f"not finite: {counted(broken, 'loss', 'losses')}" * bool(broken), "bad", 11)
    return column([plot, row([key, note], 16)])


def error_map(findings: Sequence[Finding], mesh: ProcessMesh) -> Figure:
    """Tensors down, in the order in which they were made, and ranks across."""
    ranks = sorted({*mesh.ranks, *(rank for f in findings for rank in f.rank_errors)})
    size = -(-len(ranks) // _MOST_COLUMNS)
    bins = [ranks[start : start + size] for start in range(0, len(ranks), size)]
    names = [text(str(members[0]), "dim", 10) for members in bins]
    every = 1 if max(name.width for name in names) < 18 else 4
    ruler = "".join(
        name.at(20 * n + max(9 - name.width / 2, 0), 0)
        for n, name in list(enumerate(names))[::every]
    )
    corner = text("rank" if size == 1 else f"worst of {size} ranks from", "dim", 10)
    rows = [[corner, Figure(20 * len(bins) - 2, 14, ruler), _NOTHING]]
    for finding in findings:
        name = text(shortened(finding.name, 64), "ink" if finding.ok else "bad", tip=finding.name)
        wrong = set() if finding.ok else set(finding.ranks or finding.rank_errors)
        cells = row([_cell(finding, members, wrong) for members in bins], 2)
        rows.append(
            [
                name,
                cells,
                text(
                    "" if finding.verdict == "ok" else finding.verdict,
                    "dim" if finding.ok else "bad",
                ),
            ]
        )
    key = svg.key(
        (_square("good"), "matches"),
        (_square("near"), "near the tolerance"),
        (_square("bad"), "wrong"),
        (_square("card"), "not held"),
    )
    return column([grid(rows, 10, 2, "><"), key], 12)


def _square(state: str, tip: str = "") -> Figure:
    square = box(18, 18, state, radius=3, tip=tip)
    if state != "bad":
        return square
    cross = element("path", stroke="paper", d="M6 6l6 6m0-6l-6 6", pointer_events="none")
    return square._replace(body=square.body + cross)


def _cell(finding: Finding, ranks: list[int], wrong: set[int]) -> Figure:
    errors = [finding.rank_errors[rank] for rank in ranks if rank in finding.rank_errors]
    worst = max(errors, key=lambda error: math.inf if math.isnan(error) else error, default=None)
    where = listing("rank", ranks, 2)
    tip = where if worst is None else f"{where}: error {worst:.2g}"
    if wrong.intersection(ranks):
        return _square("bad", tip)
    if worst is None:
        return _square("card", tip)
    return _square(
        "near" if finding.undecided or finding.noted or worst > finding.tolerance / 2 else "good",
        tip,
    )
