"""How a failure on one process reaches the others, so that none is left waiting."""

from __future__ import annotations

import atexit
import math
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from simmesh.comm import launcher
from simmesh.comm.processes import (
    Call,
    ProcessError,
    has_started,
    timeout,
    world,
)

# How long a script that has raised waits for the others to hear of it.
_GRACE_SECONDS = 10.0


class _Settled(NamedTuple):
    depth: int
    outcome: Any


# How deep in the program a stretch of work ends. Each `together` block is one deeper.
SCRIPT, TEST_SESSION, TEST_PHASE = range(3)
_depth = TEST_PHASE


def settle(depth: int, doing: str, outcome: Any, wait: float | None = None) -> list[Any]:
    """End a stretch of work, and return every process's outcome.

    A process that is in a collective, or deeper in the program, raises a ProcessError that says
    what this one is `doing`, and unwinds to here. Afterwards the processes are in step again.
    """
    here = world()
    if here.size == 1:
        return [outcome]
    while True:
        difference, inbox = here.roll_call(doing, _Settled(depth, outcome), wait or timeout())
        depths = [message.depth if isinstance(message, _Settled) else math.inf for message in inbox]
        if set(depths) == {depth}:
            here.out_of_step = None
            return [message.outcome for message in inbox]
        here.out_of_step = difference
        if min(depths) < depth:
            raise ProcessError(here.out_of_step)


def summary(error: BaseException) -> str:
    return "raised " + traceback.format_exception_only(error)[0].strip()


@contextmanager
def together(what: str) -> Iterator[None]:
    """If the block raises on any process, it raises on all: the first cause, with its type."""
    global _depth
    here = world()
    if here.size == 1:
        yield
        return
    error: BaseException | None = None
    _depth += 1
    try:
        yield
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as raised:
        error = raised
    finally:
        _depth -= 1
    doing = f"has finished {what}" if error is None else summary(error)
    failures = settle(_depth + 1, doing, None if error is None else portable(error))
    failed = [(p, failure) for p, failure in enumerate(failures) if failure]
    if failed:
        # A ProcessError is mostly the echo of another process's exception.
        process, (first, trace) = min(failed, key=lambda f: isinstance(f[1][0], ProcessError))
        if error is not None and (process == here.index or repr(error) == repr(first)):
            first = error
        first.add_note(f"Raised on process {process}" + ("." if first is error else f":\n{trace}"))
        raise first from None


@contextmanager
def validity_check(call: Call) -> Iterator[None]:
    """Around work on this process's blocks alone: an error on one process is raised on all."""
    here = world()
    if here.size == 1 or here.inside_rank:
        yield
        return
    error: Exception | None = None
    try:
        yield
    except Exception as raised:
        error = raised
    failures = here.allgather(call, None if error is None else portable(error))
    if error is not None:
        raise error
    for process, failure in enumerate(failures):
        if failure:
            failure[0].add_note(f"Raised on process {process}:\n{failure[1]}")
            raise failure[0]


def portable(error: BaseException) -> tuple[BaseException, str]:
    """An exception that survives pickling, and its traceback as text."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(summary(error).removeprefix("raised "))
    return copy, "".join(traceback.format_exception(error))


def _leave() -> None:
    """Tell the others that this script is over; MPI's own exit would wait for them for ever."""
    error = getattr(sys, "last_value", None)
    mpi = sys.modules.get("mpi4py.MPI")
    if (mpi and mpi.Is_finalized()) or isinstance(error, launcher.LauncherError):
        return
    if not has_started():
        if error is None:
            return
        # The others may be waiting for MPI to start. If they never start it, the alarm ends us.
        signal.alarm(int(_GRACE_SECONDS))
        try:
            world()
        except launcher.LauncherError:
            return  # the script has its own error to tell
        finally:
            signal.alarm(0)
    if error is None:
        settle(SCRIPT, "has exited", None, wait=math.inf)
    else:
        settle(SCRIPT, summary(error), None, wait=min(_GRACE_SECONDS, timeout()))


if launcher.is_launched():
    atexit.register(_leave)
