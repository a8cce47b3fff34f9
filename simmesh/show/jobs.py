"""What `simmesh run` shows of its jobs, beside the findings."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from simmesh.compare.finding import listing
from simmesh.dumps.run import Progress
from simmesh.dumps.topology import Traffic


@contextmanager
def job_progress() -> Iterator[Progress | None]:
    """One line on a terminal's stderr, which says what is going on and for how long."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda doing, done, total: bar.update(
            task, description=doing, completed=done, total=total
        )


def traffic_rows(traffic: Sequence[Traffic]) -> list[tuple[str, str, str, str]]:
    """Group, op, calls and bytes. The groups along one mesh dim share a row if they send alike."""
    groups: dict[tuple[object, ...], list[Traffic]] = {}
    for row in traffic:
        groups.setdefault((row.dim or row.ranks, row.op, row.calls, row.bytes), []).append(row)
    rows = []
    for row, *alike in groups.values():
        who = f"each of {len(alike) + 1} groups" if alike else listing("rank", row.ranks)
        group = f"{row.dim}: {who}" if row.dim else who
        rows.append((group, row.op, f"{row.calls:,}", f"{row.bytes:,}"))
    return rows
