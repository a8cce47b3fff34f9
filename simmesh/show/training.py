"""`simmesh verify`'s reports in the terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from simmesh.compare.finding import listing
from simmesh.show.findings import describe_finding, plain
from simmesh.training.report import Report

_ROWS = 12  # of any one table


def print_reports(reports: Sequence[Report], processes: int, console: Console) -> None:
    for report in reports:
        console.print(plain(f"{report.name} on {report.mesh}", "bold"), soft_wrap=True)
        for section in _sections(report):
            console.print(Padding(section, (0, 0, 1, 2), expand=False))
        if report.first:
            where = f"first mismatch: {report.first.name} ({report.first.place})"
            console.print(plain(where, "bold red"), soft_wrap=True)
            console.print(describe_finding(report.first.finding, console.width), soft_wrap=True)
            console.print()
    failed = sum(not report.ok for report in reports)
    count = f"{len(reports)} scenario{'s' * (len(reports) != 1)}"
    run = f"{processes} process{'es' * (processes != 1)}"
    if failed:
        console.print(plain(f"mismatch: {failed} of {count} ({run})", "bold red"))
    else:
        verdict = f"match: parallel equals replicated in {count} ({run})"
        if undecided := sum(len(report.undecided) for report in reports):
            verdict += f"; {undecided:,} undecided"
        console.print(plain(verdict, "bold green"), soft_wrap=True)


def _sections(report: Report) -> Iterator[RenderableType]:
    if report.losses:
        yield _steps(report)
    if report.traffic:
        rows = [
            (t.mesh_dim or "between meshes", t.kind, str(t.calls), f"{t.bytes:,}")
            for t in report.traffic
        ]
        yield _table(["mesh dim", "collective", ">calls a step", ">bytes"], rows)
    if report.memory:
        yield _memory(report)
    for layer, load in report.routing.items():
        loads = [(str(e), f"{n:,}", f"{load.drops[e]:,}") for e, n in enumerate(load.tokens)]
        yield _table([f"expert of {layer or 'the model'}", ">tokens", ">dropped"], loads)
    if report.tie_flips:
        yield plain(f"Routes that flipped within rounding, and were followed: {report.tie_flips}")
    yield plain(f"Compared: {report.coverage}.")
    for note in report.notes:
        yield plain(note, "yellow")


def _steps(report: Report) -> Table:
    rows: list[Sequence[str | Text]] = []
    for step, worst in enumerate(report.worst):
        error = f"{worst.error:.1e}" if math.isfinite(worst.error) else "-"
        verdict = Text("ok", "green") if worst.ok else Text("differs", "red")
        losses = (f"{values[step]:.8g}" for values in (report.losses, report.reference_losses))
        rows.append([str(step), *losses, error, f"{worst.tolerance:.1e}", verdict])
    return _table(
        [">step", ">loss", ">one-rank loss", ">worst error", ">tolerance", "verdict"], rows
    )


def _memory(report: Report) -> Table:
    """Ranks that hold the same amounts share a row."""
    alike: dict[tuple[int, ...], list[int]] = {}
    for rank in report.mesh.ranks:
        alike.setdefault(tuple(held[rank] for held in report.memory.values()), []).append(rank)
    rows = [
        (listing("rank", ranks, 4), *(f"{n:,}" for n in sizes)) for sizes, ranks in alike.items()
    ]
    return _table(["bytes held by", *(f">{kind}" for kind in report.memory)], rows)


def _table(headers: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> Table:
    """A header that starts with > is over numbers. The middle of a long table is left out."""
    table = Table(box=None, header_style="dim", pad_edge=False)
    for header in headers:
        table.add_column(plain(header.lstrip(">")), justify="right" if header[0] == ">" else "left")
    if len(rows) > _ROWS:
        rows = [*rows[: _ROWS - 3], ["..."] * len(headers), *rows[-2:]]
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return table
