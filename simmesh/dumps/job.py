"""Start a job with the recorder in it, watch it, and leave nothing of it behind."""

import codecs
import fcntl
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import simmesh.capture.inject
from simmesh.capture.journal import GAVE_UP, VARIABLE, Settings
from simmesh.compare.finding import listing
from simmesh.dumps.hangs import deadlocked, hang, outpaced, stalled
from simmesh.formats import DumpError, write_output
from simmesh.formats.recording import FORMAT, JOURNALS, MANIFEST, Recording

_POLL = 0.05  # seconds between looks at the job
_FAREWELL = 30.0  # for a recorded job to end by itself
_DEADLOCK = 1.5  # for calls that cannot pair: time for each rank to say if it has moved
_STALL = 5.0  # for ranks that all sleep, in calls that the logs do not explain
_KEPT_LINES, _SHOWN_LINES = 400, 15
_INJECT = os.path.dirname(simmesh.capture.inject.__file__)
# torchrun ends with a long account of its own, which hides the script's error.
_LAUNCHER = re.compile(r"torch/distributed/elastic/.*(Sending process|failed \(exitcode)")
_ERROR = re.compile(r"\b\w*(Error|Exception)(: .*|$)")
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe")


class JobError(DumpError):
    """A job that could not be recorded. `crashed` says that it ended in an error of its own."""

    def __init__(self, message: str, crashed: bool = False, reason: str = "") -> None:
        super().__init__(message)
        self.crashed, self.reason = crashed, reason


@dataclass(frozen=True)
class Command:
    """A shell line or a list of arguments, and the variables of each process to start with it."""

    line: str | Sequence[str]
    processes: Sequence[Mapping[str, str]] = field(default_factory=lambda: [{}])
    loopback: bool = False

    def __str__(self) -> str:
        return self.line if isinstance(self.line, str) else shlex.join(self.line)

    def arguments(self) -> list[str]:
        """A command that sets PYTHONPATH for itself must keep us on it."""
        if isinstance(self.line, str):
            line = re.sub(r"\bPYTHONPATH=", lambda m: f"{m[0]}{shlex.quote(_INJECT)}:", self.line)
            return ["/bin/sh", "-c", line]
        return [re.sub(r"\bPYTHONPATH=", lambda m: f"{m[0]}{_INJECT}:", word) for word in self.line]


def record_job(
    command: Command,
    settings: Settings,
    deadline: float | None = None,
    echo: bool = False,
    progress: Callable[[Recording], None] | None = None,
) -> Recording:
    """Record into `settings.folder`. What comes back is complete, or else its logs show a hang.

    deadline: by `time.monotonic`. echo: pass the job's output on to stderr, and let the job end
    by itself. progress: called at each look.
    """
    recording = _new_recording(command, settings)
    with ExitStack() as stack:
        stack.enter_context(signals_interrupt())
        control = Path(stack.enter_context(TemporaryDirectory(prefix="simmesh-")))
        fcntl.flock(stack.enter_context((control / "command").open("w")), fcntl.LOCK_EX)
        job = _Job(control, echo)
        stack.callback(job.end)
        job.start(command, replace(settings, control=str(control), loopback=command.loopback))
        timed_out = _watch(job, recording, deadline, _FAREWELL if echo else 0.0, progress)
        status = job.status()
        job.end()
        recording.catch_up()
        frameworks = {name for name in ("torch", "paddle", "jax") if (control / name).exists()}
    if gave_up := next((line for line in job.lines if GAVE_UP in line), None):
        raise JobError(gave_up.partition(GAVE_UP)[2])
    slow = timed_out and any(j.state.doing == "running" for j in recording.ranks.values())
    if (recording.done and recording.steps) or (not slow and hang(recording.ranks, bool(status))):
        return recording
    if behind := outpaced(recording.ranks):
        raise JobError(
            f"in `{command}`, {listing('rank', behind)} had stepped an optimizer "
            f"{recording.ranks[behind[0]].step} times when the others had {settings.steps + 1}. "
            "Every rank must step as often, for its steps to be compared."
        )
    if timed_out:
        raise JobError(f"`{command}` ran into the timeout. {_account(recording)}{job.last_lines()}")
    if status:
        how = f"with status {status}" if status > 0 else f"by signal {-status}"
        message = f"`{command}` failed, {how}.{job.last_lines()}"
        raise JobError(message, crashed=bool(frameworks - {"jax"}), reason=job.last_error())
    raise JobError(f"`{command}` {_no_step(frameworks, recording)}{job.last_lines()}")


def _new_recording(command: Command, settings: Settings) -> Recording:
    """An earlier recording gives way. No rank writes before all have started, on any machine."""
    folder = Path(settings.folder)
    if folder.exists() and not folder.is_dir():
        raise JobError(f"{folder}: not a folder. Name one for the recording.")
    for journal in folder.glob(JOURNALS) if (folder / MANIFEST).exists() else ():
        for suffix in (".jsonl", ".bin", ".done"):
            journal.with_suffix(suffix).unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    manifest = {"format": FORMAT, "command": str(command), "precision": settings.precision}
    write_output(folder / MANIFEST, json.dumps(manifest) + "\n")
    return Recording(folder, str(command), settings.precision)


def _watch(
    job: "_Job",
    recording: Recording,
    deadline: float | None,
    farewell: float,
    progress: Callable[[Recording], None] | None,
) -> bool:
    """Wait until there is no more to record. True if time ran out first."""
    done_at, seen, since, patience = None, None, 0.0, math.inf
    while job.status() is None:
        time.sleep(_POLL)
        recording.catch_up()
        if progress:
            progress(recording)
        states = [(j.state, len(j.collectives)) for j in recording.ranks.values()]
        if recording.done and recording.steps:
            done_at = done_at or time.monotonic()
            everyone = len(recording.ranks) == recording.world  # or others may still need these
            if time.monotonic() >= done_at + (farewell if everyone else _FAREWELL):
                break
        elif states != seen:
            done_at, seen, since = None, states, time.monotonic()
            ranks = recording.ranks
            patience = _DEADLOCK if deadlocked(ranks) else _STALL if stalled(ranks) else math.inf
        elif time.monotonic() > since + patience:
            break
        if deadline is not None and time.monotonic() > deadline:
            return True
    return False


def _account(recording: Recording) -> str:
    places = {journal.state.source for journal in recording.ranks.values()} - {None}
    where = f", and stood at {', '.join(sorted(map(str, places)))}" if places else ""
    return f"It had finished {recording.step} of its steps{where}."


def _no_step(frameworks: set[str], recording: Recording) -> str:
    if frameworks == {"jax"}:
        return "uses JAX, which has no layers to hook into. Record it with sm.Recorder."
    if not frameworks:
        return (
            "never loaded a framework: no Python process of it imported torch or paddle. "
            "simmesh gets in through PYTHONPATH, which python -I and -E, and containers, ignore."
        )
    idle = [rank for rank in range(recording.world) if not recording.steps_of(rank)]
    who = f" on rank {idle[0]}" if 0 < len(idle) < recording.world else ""
    return f"never took a step{who}: no optimizer stepped after a backward pass."


class _Job:
    """The processes that we started, and all that they start."""

    def __init__(self, control: Path, echo: bool) -> None:
        self.lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._control, self._echo = control, echo
        self._processes: list[subprocess.Popen[bytes]] = []
        self._readers: list[threading.Thread] = []

    def start(self, command: Command, settings: Settings) -> None:
        (self._control / "tmp").mkdir()
        shared = {
            VARIABLE: json.dumps(
                asdict(replace(settings, folder=os.path.abspath(settings.folder)))
            ),
            "PYTHONPATH": os.pathsep.join(filter(None, [_INJECT, os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(self._control / "tmp"),  # a job that we end cannot tidy up
        }
        for variables in command.processes:
            try:
                process = subprocess.Popen(
                    command.arguments(),
                    env={**os.environ, **shared, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                raise JobError(f"cannot start `{command}`: {error.strerror}") from None
            self._processes.append(process)
            self._readers.append(
                threading.Thread(target=self._read, args=[process.stdout], daemon=True)
            )
            self._readers[-1].start()

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for line in codecs.iterdecode(stream, "utf-8", "replace"):
                self.lines.append(line.rstrip("\r\n").rpartition("\r")[2])
                if self._echo:
                    with suppress(OSError, UnicodeError):
                        print(line, end="", file=sys.stderr, flush=True)

    def status(self) -> int | None:
        """None while it runs. One process that fails is the failure of all."""
        codes = [process.poll() for process in self._processes]
        return next((code for code in codes if code), None if None in codes else 0)

    def end(self) -> None:
        """A launcher gives its workers process groups of their own, which sign in as they start."""
        for process in self._processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._processes = []
        give_up = time.monotonic() + 10
        while (groups := list(self._live_groups())) and time.monotonic() < give_up:
            for group in groups:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, signal.SIGKILL)
            time.sleep(_POLL / 5)
        for reader in self._readers:
            reader.join(1)

    def _live_groups(self) -> Iterator[int]:
        for path in self._control.glob("group*"):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield int(path.name.removeprefix("group"))

    def _own_lines(self) -> list[str]:
        lines = [line for line in self.lines if line.strip()]
        end = next((i for i, line in enumerate(lines) if _LAUNCHER.search(line)), 0)
        # The peers of a rank that fails then lose their connections, which explains nothing.
        errors = [i for i, line in enumerate(lines[: end or None]) if _ERROR.search(line)]
        own = [i for i in errors if not _PEER_LOST.search(lines[i])]
        return lines[: own[-1] + 1] if own and own != errors else lines[: end or None]

    def last_lines(self) -> str:
        lines = self._own_lines()[-_SHOWN_LINES:]
        return " Its last lines:" + "".join(f"\n  | {line}" for line in lines) if lines else ""

    def last_error(self) -> str:
        errors = (
            found[0] for line in reversed(self._own_lines()) if (found := _ERROR.search(line))
        )
        return next(errors, "it ended without a message")[:300]


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """Being told to end unwinds the stack as Ctrl-C does, so that all is tidied up."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, signal.default_int_handler)
        yield
