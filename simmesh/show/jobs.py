"""The progress display of `simmesh run`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from simmesh.dumps.run import Progress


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
