"""Findings in the terminal. Names come from users' files, so they are never read as markup."""

import math
from collections.abc import Sequence
from itertools import groupby
from textwrap import TextWrapper

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from simmesh.compare.finding import Finding, listing
from simmesh.dumps.report import CheckReport
from simmesh.dumps.run_report import RunReport
from simmesh.show.words import counted, printable

__all__ = ["describe_finding", "findings_table", "plain", "print_check_report", "print_grades"]

_ROWS = 30  # of a long table, unless all are asked for
_BEFORE = 5  # matches shown ahead of the first mismatch


def plain(text: str, style: str = "") -> Text:
    """Text in which control characters are spelled out, so that none reaches the terminal."""
    return Text(printable(text), style)


def describe_finding(finding: Finding, width: int = 100) -> Text:
    """One mismatch in full: its cause, the evidence and the usual fix. Lines break at spaces."""
    measured = f"{_number(finding.error)}, where rounding allows {_number(finding.tolerance)}"
    rows = {
        "cause": finding.cause or "",
        "evidence": finding.message,
        "error": measured if math.isfinite(finding.error) and finding.tolerance else "",
        "where": finding.where,
        "next": finding.fix,
    }
    wrapper = TextWrapper(max(width - 12, 20), break_long_words=False, break_on_hyphens=False)
    return Text("\n").join(
        Text.assemble(
            (f"  {'' if number else label:10}", "dim"), (line, "bold" * (label == "cause"))
        )
        for label, text in rows.items()
        for number, line in enumerate(wrapper.wrap(printable(text)))
    )


def findings_table(findings: Sequence[Finding], everything: bool = False) -> Text:
    """A line for each finding, to be printed with `soft_wrap`, so that no name is broken.

    A long list is cut to the stretch around the first mismatch, and has one line for a run of
    mismatches with one cause.
    """
    runs = [[finding] for finding in findings] if everything else _runs(findings)
    first = next((n for n, run in enumerate(runs) if not run[0].ok), 0)
    start = 0 if everything else max(0, min(first - _BEFORE, len(runs) - _ROWS))
    shown = runs if everything else runs[start : start + _ROWS]
    rows = [["tensor", "layout", "error", "tolerance"], *map(_cells, shown)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for cells, run in zip(rows, [None, *shown], strict=True):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        text = "{0}{4}  {1}{5}  {6}{2}  {7}{3}  ".format(*cells, *gaps)
        lines.append(Text(text) + _verdict(run[0]) if run else Text(f"{text}verdict", "dim"))
    remarks = [run[0] for run in shown if run[0].matches and run[0].message]
    lines += [plain(f"* {finding.name}: {finding.message}", "dim") for finding in remarks]
    if hidden := len(findings) - sum(map(len, shown)):
        lines.append(Text(f"{counted(hidden, 'more tensor')} not shown (--all).", "dim"))
    return Text("\n").join(lines)


def _runs(findings: Sequence[Finding]) -> list[list[Finding]]:
    runs = []
    for (ok, *_), group in groupby(findings, lambda f: (f.ok, f.cause, f.mesh_dim)):
        first, *rest = group
        runs += [[first], rest] if not ok and len(rest) > 2 else [[f] for f in (first, *rest)]
    return runs


def _cells(run: Sequence[Finding]) -> list[str]:
    finding = run[0]
    if len(run) > 1:
        return [f"and the next {len(run):,}", "", "", ""]
    measured = math.isfinite(finding.error)
    numbers = (_number(n) if measured else "-" for n in (finding.error, finding.tolerance))
    return [printable(finding.name), finding.placements or "?", *numbers]


def _verdict(finding: Finding) -> Text:
    if finding.matches and not finding.cause:
        return Text("ok *" if finding.message else "ok", "green")
    return Text(finding.verdict, "yellow" if finding.ok else "red")


def print_check_report(report: CheckReport, console: Console, everything: bool = False) -> None:
    def say(text: str, style: str = "") -> None:
        console.print(plain(text, style), soft_wrap=True)

    hung = isinstance(report, RunReport) and not report.steps
    if not hung:
        console.print(findings_table(report.tensors, everything), soft_wrap=True)
    if isinstance(report, RunReport) and report.traffic:
        rows = report.traffic_table()
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        for n, (group, op, calls, size) in enumerate(rows):
            say(f"{group:{a}}  {op:{b}}  {calls:>{c}}  {size:>{d}}", "" if n else "dim")
    for note in report.notes:
        say(f"Note: {note}", "dim")
    for line in report.left_out(everything):
        say(line, "yellow")
    console.print()
    if report.first:
        say(f"first mismatch: {report.first.name}", "bold red")
        console.print(describe_finding(report.first, console.width), soft_wrap=True)
        say(report.summary)
        if not report.ordered:
            say("These files keep no execution order, so 'first' is a guess from the names.", "dim")
    elif report.ok:
        say(f"match: {report.summary}", "bold yellow" if report.undecided else "bold green")
    else:
        say(f"no verdict: {report.summary}", "bold yellow")
    if not hung:
        say(f"Compared: {report.coverage}.")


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
