"""Findings in the terminal. Names come from users' files, so they are never read as markup."""

import math
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from simmesh.compare.finding import Finding, listing
from simmesh.dumps.report import CheckReport
from simmesh.show.words import printable

__all__ = ["describe_finding", "findings_table", "plain", "print_check_report", "print_grades"]

_ROWS = 30  # of a long table, unless all are asked for
_BEFORE = 5  # matches shown ahead of the first mismatch


def plain(text: str, style: str = "") -> Text:
    """Text in which control characters are spelled out, so that none reaches the terminal."""
    return Text(printable(text), style)


def describe_finding(finding: Finding) -> RenderableType:
    """One mismatch in full: its cause, the evidence and the usual fix."""
    measured = f"{_number(finding.error)}, where rounding allows {_number(finding.tolerance)}"
    rows = {
        "cause": finding.cause or "",
        "evidence": finding.message,
        "error": measured if math.isfinite(finding.error) and finding.tolerance else "",
        "where": listing("rank", finding.ranks) if finding.ranks else "",
        "next": finding.fix,
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim")
    grid.add_column(overflow="fold")
    for label, text in rows.items():
        if text:
            grid.add_row(f"  {label}", plain(text, "bold" if label == "cause" else ""))
    return grid


def findings_table(findings: Sequence[Finding], everything: bool = False) -> RenderableType:
    """A row for each finding. A long list is cut to the stretch around the first mismatch."""
    first = next((i for i, finding in enumerate(findings) if not finding.ok), 0)
    start = 0 if everything else max(0, min(first - _BEFORE, len(findings) - _ROWS))
    shown = findings if everything else findings[start : start + _ROWS]
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column("tensor", overflow="fold")
    table.add_column("layout", no_wrap=True)
    table.add_column("error", justify="right", no_wrap=True)
    table.add_column("tolerance", justify="right", no_wrap=True)
    table.add_column("verdict", no_wrap=True)
    for finding in shown:
        style = "yellow" if finding.cause == "tie_flip" else "green" if finding.ok else "red"
        measured = math.isfinite(finding.error)
        table.add_row(
            plain(finding.name),
            finding.placements or "?",
            _number(finding.error) if measured else "-",
            _number(finding.tolerance) if measured else "-",
            Text(finding.cause or ("ok *" if finding.message else "ok"), style),
        )
    notes = [f"* {f.name}: {f.message}" for f in shown if f.ok and f.message]
    if len(shown) < len(findings):
        notes.append(f"{len(findings) - len(shown)} more tensors are not shown (--all).")
    return Group(table, *(plain(note, "dim") for note in notes))


def print_check_report(report: CheckReport, console: Console, everything: bool = False) -> None:
    console.print(findings_table(report.tensors, everything))
    for line in report.left_out(everything):
        console.print(plain(line, "yellow"), soft_wrap=True)
    console.print()
    run = f"{len(report.tensors)} tensors on {report.mesh}, at {report.precision} precision"
    if report.first is None:
        console.print(plain(f"match: all {run}", "bold green"), soft_wrap=True)
        return
    console.print(plain(f"first mismatch: {report.first.name}", "bold red"), soft_wrap=True)
    console.print(describe_finding(report.first))
    console.print(plain(f"{sum(not f.ok for f in report.tensors)} wrong of {run}"), soft_wrap=True)
    if not report.ordered:
        note = "These files keep no execution order, so 'first' is a guess from the names."
        console.print(plain(note, "dim"), soft_wrap=True)


def print_grades(findings: Sequence[Finding], console: Console) -> None:
    """The conformance cases that failed, and the score."""
    failed = [finding for finding in findings if not finding.ok]
    for finding in failed:
        if finding.cause != "missing":
            console.print(plain(str(finding)), soft_wrap=True)
    if missing := [finding.name for finding in failed if finding.cause == "missing"]:
        note = f"No answer to {listing('case', missing)}. To grade one kind, use --only."
        console.print(plain(note), soft_wrap=True)
    score = f"{len(findings) - len(failed)} of {len(findings)} cases pass"
    console.print(plain(score, "bold red" if failed else "bold green"))


def _number(value: float) -> str:
    return f"{value:.2g}" if value >= 0.01 or value == 0 else f"{value:.1e}"
