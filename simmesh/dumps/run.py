"""Run an unmodified script on one process and in parallel, and compare the two."""

import importlib.util
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from simmesh.capture.journal import Settings
from simmesh.dumps.first_weights import drawn_by_shard, own_weights, same_data
from simmesh.dumps.job import Command, JobError, record_job, signals_interrupt
from simmesh.dumps.recordings import compare, report_hang, stayed_narrow
from simmesh.dumps.run_report import RunReport
from simmesh.formats import Stored, write_safetensors
from simmesh.formats.recording import Recording
from simmesh.layout import ProcessMesh, as_mesh

__all__ = ["run"]

Line = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Progress = Callable[[str, int, int], None]
_BEYOND_FLOAT32 = 1e-3  # an error that no rounding of a few tensors to float32 explains


def run(
    reference: Line,
    parallel: Line | None = None,
    *,
    processes: int | None = None,
    steps: int = 2,
    precision: Literal["float64", "native"] = "float64",
    mesh: ProcessMesh | str | None = None,
    only: str | Iterable[str] = "*",
    keep: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> RunReport:
    """Record the first steps of a PyTorch or Paddle script, twice, and find the first difference.

    The report is true if they match, so a test is `assert sm.run("train.py", processes=4)`. A job
    that cannot be recorded raises a ValueError with its last lines.

    reference, parallel: the two commands, each a shell line or a list of arguments.
    processes: in place of `parallel`. Then `reference` is a PyTorch script, or a list of it and
        its arguments, and is run on one process and on this many, with torchrun's variables.
    steps: how many optimizer steps to compare.
    precision: "float64" promotes both runs. "native" leaves them, and measures their rounding.
    mesh: names for the ranks' dims, in place of those that the job shows.
    only: globs for the tensors to record. Inputs and parameters always are.
    keep: a folder for the recordings, which are otherwise deleted.
    timeout: the seconds after which the jobs are ended.
    progress: is told what is going on, how much of it is done, and out of how much.
    """
    settings = checked_settings("", steps, precision, only, timeout)
    one, many = _commands(reference, parallel, processes)
    with ExitStack() as stack:
        stack.enter_context(signals_interrupt())
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="simmesh-")))
        experiment = _Experiment(
            one,
            many,
            settings,
            Path(keep or scratch),
            scratch,
            None if mesh is None else as_mesh(mesh),
            None if timeout is None else time.monotonic() + timeout,
            progress or (lambda doing, done, total: None),
        )
        return experiment.native() if precision == "native" else experiment.promoted()


def checked_settings(
    folder: str, steps: int, precision: str, only: str | Iterable[str], timeout: float | None
) -> Settings:
    if steps < 1:
        raise ValueError(f"cannot record {steps} steps: give 1 or more")
    if precision not in ("float64", "native"):
        raise ValueError(f"the precision is float64 or native, not {precision!r}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"the timeout is a number of seconds above 0, not {timeout}")
    globs = (only,) if isinstance(only, str) else tuple(only)
    return Settings(folder, steps=steps, precision=precision, only=globs or ("*",))


def _commands(reference: Line, parallel: Line | None, processes: int | None) -> list[Command]:
    if (parallel is None) == (processes is None):
        raise ValueError("give either a script and a number of processes, or two commands")
    if parallel is not None:
        lines = [line if isinstance(line, str) else _words(line) for line in (reference, parallel)]
        if not all(lines):
            raise ValueError("a command is empty")
        return [Command(line) for line in lines]
    script = _words(reference)
    if not script or not (script[0] == "-m" or os.path.isfile(script[0])):
        raise ValueError(f"{script[0] if script else 'the script'}: no such file")
    if not processes or processes < 1:
        raise ValueError(f"cannot run on {processes} processes: give 1 or more")
    has_torch = importlib.util.find_spec("torch") is not None
    python = sys.executable if has_torch else shutil.which("python") or sys.executable
    return [_on_this_machine([python, *script], count) for count in (1, processes)]


def _words(line: Line) -> list[str]:
    return [os.fspath(line)] if isinstance(line, str | os.PathLike) else list(map(str, line))


def _on_this_machine(arguments: list[str], count: int) -> Command:
    """What torchrun does, but on loopback, and without a process that only imports torch."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "simmesh",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    return Command(arguments, ranks, loopback=True)


@dataclass(frozen=True)
class _Experiment:
    reference: Command
    parallel: Command
    settings: Settings
    folder: Path
    scratch: Path
    mesh: ProcessMesh | None
    deadline: float | None
    progress: Progress

    def promoted(self) -> RunReport:
        """In float64 if that works, since no rounding can then hide a bug."""
        try:
            parallel = self._record("parallel", self.parallel, "float64")
            if (hung := report_hang(parallel, self.mesh)) is not None:
                return hung
            report, reference = self._judge(parallel, "float64")
        except JobError as error:
            if not error.crashed:
                raise
            return self._fall_back(f"a job fails in float64 ({error.reason})")
        narrow = stayed_narrow(reference) | stayed_narrow(parallel)
        if report.first is None or not narrow:
            return report
        native = self._fall_back(" and ".join(f"{v} stays {dtype}" for dtype, v in narrow.items()))
        proven = set(narrow) == {"float32"} and report.first.error > _BEYOND_FLOAT32
        return report if proven and native.first is None else native

    def _fall_back(self, reason: str) -> RunReport:
        return self.native().with_notes([f"Fell back to --precision native, since {reason}."])

    def native(self) -> RunReport:
        parallel = self._record("parallel", self.parallel, "native")
        hung = report_hang(parallel, self.mesh)
        return self._judge(parallel, "native")[0] if hung is None else hung

    def _judge(self, parallel: Recording, precision: str) -> tuple[RunReport, Recording]:
        reference = self._record("reference", self.reference, precision)
        notes = []
        if weights := drawn_by_shard(reference, parallel):
            reference = self._record("reference", self.reference, precision, weights)
            notes.append(
                "The ranks draw their first weights shard by shard, so the reference was started "
                "from theirs. The initialisation itself was not compared."
            )
        twin = None
        if precision == "native":
            try:
                twin = self._record("twin", self.reference, "twin", own_weights(reference))
                trouble = None if same_data(twin, reference) else "it reads other data in float64"
            except JobError as error:
                if not error.crashed:
                    raise
                trouble = error.reason
            if trouble:
                twin = None
                notes.append(f"No twin of the reference measured the rounding: {trouble}.")

        def checked(done: int, total: int) -> None:
            self.progress("comparing", done, total)

        report = compare(reference, parallel, self.mesh, twin, progress=checked)
        return report.with_notes(notes), reference

    def _record(
        self, side: str, command: Command, precision: str, weights: dict[str, Stored] | None = None
    ) -> Recording:
        settings = replace(self.settings, folder=str(self.folder / side), precision=precision)
        if weights:
            settings = replace(settings, weights=str(self.scratch / "weights.safetensors"))
            write_safetensors(self.scratch / "weights.safetensors", weights)

        def recorded(recording: Recording) -> None:
            self.progress(f"recording the {side} run", recording.step, settings.steps)

        recording = record_job(command, settings, self.deadline, progress=recorded)
        if command.loopback and recording.world != len(command.processes):
            raise JobError(
                f"`{command}` was started on {len(command.processes)} processes with torchrun's "
                f"variables, and made a job of {recording.world}. A script that has another "
                "launcher, or starts its own ranks, needs --reference and --parallel."
            )
        return recording
