"""The scheduler, which runs a rank program in rounds.

In a round, each rank that can go on runs until it waits, in order of position. Then the processes
tell each other what their ranks did, and the operations that match meet. Nothing in that depends on
which process holds a rank, so neither do the results, the trace or the errors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NoReturn

from simmesh.comm.blocks import every_rank
from simmesh.comm.processes import world
from simmesh.dist import deadlock
from simmesh.dist.delivery import Courier
from simmesh.dist.matching import Board, misfit
from simmesh.dist.rank import Rank
from simmesh.dist.steps import Failed, Meeting, Step
from simmesh.dist.timeline import Timeline
from simmesh.layout import ProcessMesh
from simmesh.tensor.garbage import rare_collections
from simmesh.tensor.tensor import Tensor

_OBJECTS_A_RANK = 100


class Program:
    """`work(position)`, once for each rank of `mesh`. `name` is what errors call it."""

    def __init__(self, name: str, work: Callable[[int], Any], mesh: ProcessMesh) -> None:
        if world().inside_rank:
            raise ValueError(
                f"{name} was called inside a rank program, which sees only its own rank's blocks. "
                "Give the outer one a mesh with more dims, and name those in sm.dist's calls"
            )
        self.name, self.mesh = name, mesh
        users: dict[Tensor, int] = {}
        self.ranks = {at: Rank(work, mesh, at, users) for at in every_rank(mesh).positions}
        self.board, self.timeline = Board(), Timeline(mesh)

    def run(self) -> list[Any]:
        """The results of this process's ranks, in order of position."""
        courier, ready = Courier(self.mesh, self.ranks), list(self.ranks)
        # A round makes objects for every rank. To look for garbage after a fixed number of them
        # would go through all the waiting ranks again and again.
        try:
            with rare_collections(_OBJECTS_A_RANK * len(self.ranks)):
                while meetings := self._match(self._advance(ready)):
                    met = courier.deliver(meetings)
                    ready = sorted(each.rank.position for each in met if each.rank.awaited is each)
            if self.board.waits or any(self.board.unmet_messages()):
                raise deadlock.stuck(self.name, self.board, self.timeline)
        finally:
            for rank in self.ranks.values():
                rank.stop()
        return [rank.result for rank in self.ranks.values()]

    def _advance(self, ready: Iterable[int]) -> list[tuple[int, list[Step]]]:
        """Run these ranks, and return the new steps of the ranks of every process."""
        here, taken = world(), []
        here.inside_rank = True
        try:
            for position in ready:
                taken.append((position, self.ranks[position].resume()))
                if self.ranks[position].error is not None:
                    break
        finally:
            here.inside_rank = False
        everyone = here.allgather((self.name,), taken)
        return sorted((entry for theirs in everyone for entry in theirs), key=itemgetter(0))

    def _match(self, taken: Iterable[tuple[int, list[Step]]]) -> list[Meeting]:
        meetings = []
        for position, steps in taken:
            self.timeline.steps[position] += steps
            for step in steps:
                if isinstance(step, Failed):
                    self._raise(position, step)
                if meeting := self.board.take(position, step):
                    meetings.append(meeting)
        for meeting in meetings:
            if difference := misfit(meeting):
                raise deadlock.mismatched(self.name, self.board, self.timeline, *difference)
        self.timeline.meetings += meetings
        return meetings

    def _raise(self, position: int, failed: Failed) -> NoReturn:
        where = f"Raised on rank {self.mesh.ranks[position]} of {self.mesh}"
        if position in self.ranks and (own := self.ranks[position].error) is not None:
            own.add_note(f"{where}.")
            raise own
        failed.error.add_note(f"{where}:\n{failed.traceback}")
        raise failed.error
