"""Reports as HTML: one file, with no script and nothing to fetch. Every name is escaped."""

from __future__ import annotations

import html
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from simmesh.compare.finding import Finding
from simmesh.dumps.run_report import RunReport
from simmesh.formats import write_output
from simmesh.layout import ProcessMesh
from simmesh.show import style, svg
from simmesh.show.run_figures import error_map, loss_figure, traffic_figure
from simmesh.show.words import counted, in_bytes, printable

if TYPE_CHECKING:
    from simmesh.dumps.report import CheckReport
    from simmesh.training.report import Report

__all__ = ["write_check_page", "write_verify_page"]

_MAP_ROWS = 48
_BEFORE = 8  # matches in the map ahead of the first mismatch
_TABLE_ROWS = 2000


def write_verify_page(
    path: str | os.PathLike[str], reports: Sequence[Report], processes: int
) -> None:
    run = counted(processes, "process", "processes")
    _write_page(path, "simmesh verify", verify_html(reports, f", run on {run}"))


def write_check_page(path: str | os.PathLike[str], report: CheckReport) -> None:
    _write_page(path, "simmesh check", check_html(report))


def _write_page(path: str | os.PathLike[str], title: str, body: str) -> None:
    write_output(
        path,
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="color-scheme" content="light dark">\n'
        f"<title>{title}</title><style>{style.PAGE}</style></head>\n<body>{body}</body></html>\n",
    )


def verify_html(reports: Sequence[Report], run: str = "") -> str:
    failed, scenarios = sum(not report.ok for report in reports), counted(len(reports), "scenario")
    verdict = (
        f"The parallel run differs from the one-rank run in {failed} of {scenarios}{run}."
        if failed
        else f"The parallel run equals the one-rank run in {scenarios}{run}."
    )
    wrong_first = sorted(reports, key=lambda report: report.ok)
    return _report(not failed, verdict, (part for r in wrong_first for part in _scenario(r)))


def check_html(report: CheckReport) -> str:
    parts = [_mismatch(report.first)] if report.first else []
    if report.first and not report.ordered:
        parts.append(
            _p("These files keep no execution order, so 'first' is a guess from the names.")
        )
    parts += map(_p, [f"Compared: {report.coverage}.", *report.notes, *report.left_out()])
    parts += _errors("Error by rank and tensor", report.tensors, report.mesh)
    if isinstance(report, RunReport) and report.traffic:
        heading, *rows = report.traffic_table()
        parts.append(_folded("Collectives by group", heading, [*map(_row, rows)]))
    return _report(report.ok, f"{report.summary}.", parts, decided=report.status != 2)


def _report(ok: bool, verdict: str, parts: Iterable[str], decided: bool = True) -> str:
    failure = "Mismatch" if decided else "No verdict"
    heading = "<h1>Match</h1>" if ok else f'<h1 class="bad">{failure}</h1>'
    body = "\n".join([heading, _p(verdict), *parts])
    return f'<div class="simmesh-report"><style>{style.REPORT}</style>\n{body}</div>'


def _scenario(report: Report) -> Iterator[str]:
    yield f"<h2>{_escape(f'{report.name} on {report.mesh}')}</h2>"
    if report.first:
        yield _mismatch(report.first.finding, report.first.place)
    else:
        yield _p(f"It matches over {counted(len(report.losses), 'step')}.")
    if report.tie_flips:
        yield _p(f"Routes that flipped within rounding, and were followed: {report.tie_flips:,}")
    yield from map(_p, [f"Compared: {report.coverage}.", *report.notes])
    if report.losses:
        yield _figure("Loss", loss_figure(report.losses, report.reference_losses))
        pairs = enumerate(zip(report.losses, report.reference_losses, strict=False))
        rows = [_row([str(step), f"{ours:.8g}", f"{theirs:.8g}"]) for step, (ours, theirs) in pairs]
        yield _folded("Every step", ["step", "loss", "one-rank loss"], rows)
    yield _figure("Communication in one step, by mesh dim", traffic_figure(report.trace))
    yield from _errors("Error by rank and tensor, in the last step", report.findings, report.mesh)
    if report.memory:
        rows = [
            _row([f"rank {rank}", *(in_bytes(held[rank]) for held in report.memory.values())])
            for rank in report.mesh.ranks
        ]
        yield _folded("Memory of each rank", ["", *report.memory], rows)
    for layer, load in report.routing.items():
        rows = [_row([str(e), f"{n:,}", f"{load.drops[e]:,}"]) for e, n in enumerate(load.tokens)]
        yield _folded(f"Load of {layer or 'the experts'}", ["expert", "tokens", "dropped"], rows)


def _mismatch(finding: Finding, place: str = "") -> str:
    measured = math.isfinite(finding.error) and finding.tolerance
    facts = {
        "evidence": finding.message,
        "error": f"{finding.error:.2g}, where rounding allows {finding.tolerance:.2g}"
        * bool(measured),
        "where": place or finding.where,
        "next": finding.fix,
    }
    return (
        f"<dl><dt>first mismatch</dt><dd><b><code>{_escape(finding.name)}</code></b></dd>"
        f"<dt>cause</dt><dd><b>{_escape(finding.cause or '')}</b></dd>"
        + "".join(
            f"<dt>{name}</dt><dd>{_escape(text)}</dd>" for name, text in facts.items() if text
        )
        + "</dl>"
    )


def _errors(title: str, findings: Sequence[Finding], mesh: ProcessMesh) -> Iterator[str]:
    if not findings:
        return
    first = next((n for n, finding in enumerate(findings) if not finding.ok), 0)
    shown = _around(first, len(findings), _MAP_ROWS)
    yield _figure(title, error_map(findings[shown], mesh))
    if len(findings) > _MAP_ROWS:
        yield _p(
            f"The map shows tensors {shown.start + 1:,} to {shown.stop:,} of {len(findings):,}."
        )
    rows = [
        _row([f.name, f.placements or "?", *_measures(f), f.verdict, f.message], f.ok)
        for f in findings
    ]
    headers = ["tensor", "layout", "error", "tolerance", "verdict", "evidence"]
    yield _folded("Every tensor", headers, rows, first)


def _measures(finding: Finding) -> list[str]:
    measured = math.isfinite(finding.error)
    return [f"{value:.2g}" if measured else "-" for value in (finding.error, finding.tolerance)]


def _around(index: int, length: int, most: int) -> slice:
    start = max(0, min(index - _BEFORE, length - most))
    return slice(start, min(start + most, length))


def _folded(title: str, headers: Sequence[str], rows: Sequence[str], keep: int = 0) -> str:
    shown = rows[_around(keep, len(rows), _TABLE_ROWS)]
    head = "".join(f"<th>{_escape(header)}</th>" for header in headers)
    cut = f"{len(rows) - len(shown):,} more rows are left out: --json has them all."
    return (
        f'<details><summary>{_escape(title)}</summary><div class="wide">'
        f"<table><tr>{head}</tr>\n{''.join(shown)}</table></div>"
        f"{_p(cut) if len(shown) < len(rows) else ''}</details>"
    )


def _row(cells: Iterable[str], ok: bool = True) -> str:
    opening = "<tr>" if ok else '<tr class="bad">'
    return opening + "".join(f"<td>{_escape(cell)}</td>" for cell in cells) + "</tr>\n"


def _figure(title: str, figure: svg.Figure) -> str:
    return f'<h3>{title}</h3><div class="wide">{svg.document(figure, title)}</div>'


def _p(text: str) -> str:
    return f"<p>{_escape(text)}</p>"


def _escape(text: str) -> str:
    return html.escape(printable(text))
