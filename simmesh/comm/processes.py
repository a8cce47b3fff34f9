"""The processes of a job. Rank `r` lives in process `r % size`.

Every process makes the same calls, and counts them. In a call it exchanges one letter with each of
its partners, and the letter says which call that is. A letter that does not fit starts a roll call,
in which all say what they have been doing. So none is left waiting, and the error names the calls.
"""

from __future__ import annotations

import os
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from simmesh.comm import launcher
from simmesh.comm.post import Post

DEFAULT_TIMEOUT = 600.0
_REMEMBERED_CALLS = 1000

# The words that name a call. They are only turned into text when there is a process to tell.
Call = tuple[object, ...]


class ProcessError(RuntimeError):
    """The processes are out of step: one raised or left, or they entered different calls."""


class _Letter(NamedTuple):
    number: int  # of the sender's call, since the last roll call
    checksum: int  # of the words of all those calls
    content: Any
    history: dict[int, str] | None = None  # in a roll call: its latest calls, by number


class World:
    """This process's view of the job. Without a communicator it is a job of one."""

    def __init__(self, mpi: Any = None) -> None:
        self.size: int = mpi.size if mpi else 1
        self.index: int = mpi.rank if mpi else 0
        self.out_of_step: str | None = None
        self.inside_rank = False
        self._others = [process for process in range(self.size) if process != self.index]
        if mpi:
            self._post = Post(mpi)
            self._start_counting()

    def exchange(
        self, call: Call, outbox: Sequence[Any], partners: Collection[int] | None = None
    ) -> list[Any]:
        """Send `outbox[p]` to each process `p`, and return what each sent here.

        With `partners`, only those are sent to, and the others' entries come back as they are.
        Each of them must name this process too.
        """
        self.require_outside_rank(call)
        inbox = list(outbox)
        if self.size == 1:
            return inbox
        if self.out_of_step:
            raise ProcessError(self.out_of_step)
        partners = self._others if partners is None else partners
        post, queues = self._post, self._post.queues
        self._enter("is in " + " ".join(map(str, call)))
        for process in partners:
            post.send(process, _Letter(self._number, self._checksum, outbox[process]))
        self._wait_for(partners, timeout(), lambda: self._has_misfit(partners))
        if self._has_misfit(partners):
            self.out_of_step, _ = self.roll_call(None, None, timeout())
            raise ProcessError(self.out_of_step)
        for process in partners:
            inbox[process] = queues[process].popleft().content
        return inbox

    def require_outside_rank(self, call: Call) -> None:
        if self.inside_rank:
            raise ValueError(
                f"{call[0]} needs other ranks, but a function in spawn or local_map sees only "
                "its own rank's blocks: use sm.dist's collectives, or do this outside"
            )

    def allgather(self, call: Call, value: Any) -> list[Any]:
        return self.exchange(call, [value] * self.size)

    def roll_call(self, doing: str | None, content: Any, wait: float) -> tuple[str, list[Any]]:
        """Hear from every process, whatever call it is in, and start counting afresh.

        Returns where their calls first differ, as an error's text, and what each one sent.
        """
        if doing:
            self._enter(doing)
        mine = _Letter(self._number, self._checksum, content, dict(self._history))
        queues = self._post.queues
        for process in self._others:
            self._post.send(process, mine)

        def discard_letters() -> bool:
            for queue in queues:
                while queue and queue[0].history is None:
                    queue.popleft()
            return False

        self._wait_for(self._others, wait, discard_letters)
        answers = [mine if p == self.index else queues[p].popleft() for p in range(self.size)]
        self._start_counting()
        return _describe([answer.history or {} for answer in answers]), [a.content for a in answers]

    def _start_counting(self) -> None:
        self._number = self._checksum = 0
        self._history: deque[tuple[int, str]] = deque(maxlen=_REMEMBERED_CALLS)

    def _enter(self, doing: str) -> None:
        self._number += 1
        self._checksum = zlib.crc32(doing.encode(errors="replace"), self._checksum)
        self._history.append((self._number, doing))

    def _has_misfit(self, partners: Collection[int]) -> bool:
        """A partner's letter must be for this very call, and anyone else's for a later one."""
        for process, queue in enumerate(self._post.queues):
            if queue and process in partners:
                letter = queue[0]
                if letter.history or letter[:2] != (self._number, self._checksum):
                    return True
            elif queue and queue[0].number <= self._number:
                return True
        return False

    def _wait_for(
        self, processes: Collection[int], seconds: float, give_up: Callable[[], bool]
    ) -> None:
        """Until each has a letter here and ours are gone, or `give_up()`. Or else end the job."""
        post = self._post

        def silent() -> list[int]:
            return [process for process in processes if not post.queues[process]]

        if not post.wait(lambda: give_up() or (not silent() and post.all_sent()), seconds):
            post.abort(
                f"process {self.index} {self._history[-1][1]}, and process "
                f"{min(silent() or processes)} has not answered in {seconds:g} s. "
                "If it is only slow, raise SIMMESH_TIMEOUT"
            )


def timeout() -> float:
    """How many seconds a process waits for another before it ends the job."""
    text = os.environ.get("SIMMESH_TIMEOUT")
    try:
        return float(text) if text else DEFAULT_TIMEOUT
    except ValueError:
        raise ValueError(f"SIMMESH_TIMEOUT must be a number of seconds, not {text!r}") from None


def _describe(histories: Sequence[dict[int, str]]) -> str:
    """What each process did in the first call in which they differ."""
    shared = sorted(set.intersection(*map(set, histories)))
    rounds = ([history[number] for history in histories] for number in shared)
    latest = [history[max(history)] for history in histories]
    calls = next((calls for calls in rounds if len(set(calls)) > 1), latest)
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
        wait = min(max(timeout(), 30), 1e6)
        _current = World(launcher.start_mpi(wait) if launcher.is_launched() else None)
        launcher.use_one_blas_thread()
    return _current


def _forget_world() -> None:
    global _current
    _current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_world)  # a child is a job of its own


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
