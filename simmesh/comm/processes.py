"""The processes of a job. Rank `r` lives in process `r % size`.

Processes talk in rounds: each sends every other one message, labelled with the call that it is
in. So when one has raised, left or entered another call, all learn of it in the same round.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from simmesh.comm import launcher

_TAG = 29_549
DEFAULT_TIMEOUT = 600.0

# The words that name a call. They are only turned into text when there is a process to tell.
Call = tuple[object, ...]


class ProcessError(RuntimeError):
    """The processes are out of step: one raised or left, or they entered different calls."""


class World:
    """This process's view of the job. Without a communicator it is a job of one."""

    def __init__(self, mpi: Any = None) -> None:
        self._mpi = mpi
        self.size: int = mpi.size if mpi else 1
        self.index: int = mpi.rank if mpi else 0
        self.out_of_step: str | None = None
        self.inside_rank = False
        self._crowded = self.size > (os.cpu_count() or 1)

    def exchange(self, call: Call, outbox: Sequence[Any]) -> list[Any]:
        """Send `outbox[p]` to each process `p`, and return what each sent here."""
        if self.inside_rank:
            raise ValueError(
                f"{call[0]} needs other ranks, but a local_map function sees only its own rank's "
                "blocks: pass the tensor as an argument, or reshard outside"
            )
        if self.size == 1:
            return [outbox[0]]
        if self.out_of_step:
            raise ProcessError(self.out_of_step)
        calls, inbox = self.round("is in " + " ".join(map(str, call)), outbox, timeout())
        if len(set(calls)) > 1:
            self.out_of_step = describe_mismatch(calls)
            raise ProcessError(self.out_of_step)
        return inbox

    def allgather(self, call: Call, value: Any) -> list[Any]:
        return self.exchange(call, [value] * self.size)

    def round(self, call: str, outbox: Sequence[Any], wait: float) -> tuple[list[str], list[Any]]:
        """One message each way with every process: what each is doing, and what it sent."""
        others = [p for p in range(self.size) if p != self.index]
        sends = [self._mpi.isend((call, outbox[p]), p, _TAG) for p in others]
        received = {self.index: (call, outbox[self.index])}
        for process in others:
            if not self._poll(partial(self._mpi.iprobe, process, _TAG), wait):
                self.abort(
                    f"process {self.index} {call}, and process {process} has not answered in "
                    f"{wait:g} s. If it is only slow, raise SIMMESH_TIMEOUT"
                )
            received[process] = self._mpi.recv(source=process, tag=_TAG)
        if not self._poll(lambda: sends[0].testall(sends)[0], wait):
            self.abort(f"process {self.index} {call}, and its messages are not being received")
        calls, inbox = zip(*(received[p] for p in range(self.size)), strict=True)
        return list(calls), list(inbox)

    def _poll(self, ready: Callable[[], bool], wait: float) -> bool:
        """Wait without MPI's busy loop, which starves the others when they share a core."""
        start = time.monotonic()
        while not (ready() or ready()):  # the first call may only let a message in
            waited = time.monotonic() - start
            if waited > wait:
                return False
            if waited > (0.003 if self._crowded else 0.1):
                time.sleep(min(waited / 16, 0.01))
            elif self._crowded:
                os.sched_yield()
        return True

    def abort(self, message: str) -> NoReturn:
        print(f"simmesh: {message}", file=sys.__stderr__, flush=True)
        time.sleep(0.2)  # the launcher drops output that it has not yet passed on
        self._mpi.Abort(1)
        raise SystemExit(1)


def timeout() -> float:
    """How many seconds a process waits for another before it ends the job."""
    text = os.environ.get("SIMMESH_TIMEOUT")
    try:
        return float(text) if text else DEFAULT_TIMEOUT
    except ValueError:
        raise ValueError(f"SIMMESH_TIMEOUT must be a number of seconds, not {text!r}") from None


def describe_mismatch(calls: Sequence[str]) -> str:
    lines = ["the processes are out of step; every process must make the same calls:"]
    for call in dict.fromkeys(calls):
        who = ", ".join(str(p) for p, other in enumerate(calls) if other == call)
        lines.append(f"  process {who} {call}")
    return "\n".join(lines)


_current: World | None = None


def world() -> World:
    """The job that this process belongs to. The first call starts MPI, under a launcher only."""
    global _current
    if _current is None:
        size = launcher.launched_size() or 1
        _current = World(
            launcher.start_mpi(size, min(max(timeout(), 30), 1e6)) if size > 1 else None
        )
        launcher.use_one_blas_thread()
    return _current


def has_started() -> bool:
    return _current is not None


def process_count() -> int:
    """How many processes run this job: 1 without an MPI launcher."""
    return world().size


def process_index() -> int:
    """Which of the job's processes this is. Use it to print once."""
    return world().index


@contextmanager
def alone() -> Iterator[None]:
    """Run a block as a job of one process, which holds every rank."""
    global _current
    outer, _current = world(), World()
    try:
        yield
    finally:
        _current = outer
