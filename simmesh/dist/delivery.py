"""Move the data of the operations that have met, and trace it.

Only what the real call would send goes between processes, so the trace's bytes are true.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

from simmesh.comm import along, tracing
from simmesh.comm.blocks import Blocks, every_rank
from simmesh.comm.device import Array
from simmesh.comm.transport import Want, c_order, fetch
from simmesh.dist.rank import Rank, Request
from simmesh.dist.steps import Meeting, Operation
from simmesh.layout import ProcessMesh, Shard

# These compute with their data. All other calls just pass arrays on.
_COMBINING = ("all_reduce", "all_gather", "reduce_scatter")
# A sender, the index of one of the arrays that it gave, and the receiver.
Route = tuple[Operation, int, Operation]


class Courier:
    """Serves this process's `ranks`, which are given by position."""

    def __init__(self, mesh: ProcessMesh, ranks: Mapping[int, Rank]) -> None:
        self.mesh, self.ranks, self.spread = mesh, ranks, every_rank(mesh)
        self.requests = Blocks.build(self.spread, lambda position: ranks[position].requests)

    def deliver(self, meetings: Sequence[Meeting]) -> list[Request]:
        """Complete the requests of these meetings, and return this process's."""
        routes: list[Route] = []
        for meeting in meetings:
            if meeting.operations[0].kind in _COMBINING:
                self._combine(meeting.operations)
            else:
                routes += _routes(meeting.operations)
        if routes:
            self._pass_on(routes)
        self._trace(meetings)
        completed = []
        for meeting in meetings:
            for operation in meeting.operations:
                if rank := self.ranks.get(operation.position):
                    request = rank.requests.pop(operation.number)
                    request.meeting, request.given = meeting, ()
                    completed.append(request)
        return completed

    def _request(self, operation: Operation) -> Request:
        return self.ranks[operation.position].requests[operation.number]

    def _combine(self, operations: Sequence[Operation]) -> None:
        """As a reshard would, on a mesh that is just this group."""
        first = operations[0]
        members = every_rank(_line(tuple([self.mesh.ranks[position] for position in first.group])))
        given = Blocks.build(members, lambda member: self._request(operations[member]).given[0])
        call, pieces = (first.kind, "of a rank program"), Shard(first.axis or 0)
        if first.op is None:
            results = along.all_gather(call, given, 0, pieces)
        elif first.axis is None:
            results = along.all_reduce(call, given, 0, first.op)
        else:
            results = along.reduce_scatter(call, given, 0, first.op, pieces)
        for member in members.positions:
            self._request(operations[member]).received.append(results.at(member))

    def _pass_on(self, routes: Sequence[Route]) -> None:
        job, process_of = self.spread.world, self.spread.process_of
        # An array goes to a process once, however many of its ranks get it.
        wanted: list[dict[tuple[int, int, int], Want]] = [{} for _ in range(job.size)]
        for sender, index, receiver in routes:
            want = sender.position, partial(_given, sender.number, index)
            wanted[process_of[receiver.position]][*sender.key, index] = want
        wants = [list(theirs.values()) for theirs in wanted]
        arrays = fetch(("the messages of a rank program",), self.requests, wants)
        arrived = dict(zip(wanted[job.index], map(c_order, arrays), strict=True))
        for sender, index, receiver in routes:
            if receiver.position in self.ranks:
                self._request(receiver).received.append(arrived[*sender.key, index])

    def _trace(self, meetings: Sequence[Meeting]) -> None:
        """A line of the program is one entry for all the groups that ran it at once."""
        entries: dict[tuple[object, ...], list[Meeting]] = {}
        for meeting in meetings:
            first, last = meeting.operations[0], meeting.operations[-1]
            if first.position != last.position:
                line = first.kind, first.dim, first.source, first.peer, last.peer
                turn = first.number if first.is_message else 0  # isends in a loop stay apart
                entries.setdefault((*line, turn), []).append(meeting)
        for alike in entries.values():
            here = [self.ranks.get(each.position) for met in alike for each in met.operations]
            logs = [*tracing.listening, *(log for rank in here if rank for log in rank.traces)]
            if logs:
                entry = _entry(alike)
                for log in logs:
                    log.collectives.append(entry)


@lru_cache(maxsize=4096)
def _line(ranks: tuple[int, ...]) -> ProcessMesh:
    return ProcessMesh(ranks)


def _given(number: int, index: int, requests: Mapping[int, Request]) -> Array:
    return requests[number].given[index]


def _routes(operations: Sequence[Operation]) -> Iterator[Route]:
    """A receiver's routes come in the order in which it gets its arrays. A barrier has none."""
    first = operations[0]
    if first.kind == "send":
        yield first, 0, operations[1]
    for member, receiver in enumerate(operations):
        if first.kind == "broadcast":
            yield operations[first.peer or 0], 0, receiver
        elif first.kind == "shift":
            yield operations[(member - (first.by or 0)) % len(operations)], 0, receiver
        elif first.kind == "all_to_all":
            yield from ((sender, member, receiver) for sender in operations)


def _entry(meetings: Sequence[Meeting]) -> tracing.Collective:
    operations = meetings[0].operations
    first = operations[0]
    what = operations[first.peer or 0].data if first.kind == "broadcast" else first.data
    if first.kind == "send":
        what += f" from {operations[1].peer} to {first.peer}"
    elif first.kind == "shift":
        what += f" shifted by {first.by}"
    kind = "send_recv" if first.kind in ("send", "shift") else first.kind
    sent = sum(_bytes_sent(meeting.operations) for meeting in meetings)
    return tracing.Collective(kind, first.dim, sent, what)


def _bytes_sent(operations: Sequence[Operation]) -> int:
    """Between different ranks; a ring's count for the reductions."""
    first, others = operations[0], len(operations) - 1
    match first.kind:
        case "all_gather":
            return others * sum(map(_size, operations))
        case "reduce_scatter":
            return others * _size(first)
        case "all_reduce":
            return 2 * others * _size(first)
    routes = _routes(operations)
    return sum(_size(a, index) for a, index, b in routes if a.position != b.position)


def _size(operation: Operation, index: int = 0) -> int:
    assert operation.dtype is not None
    return math.prod(operation.shapes[index]) * operation.dtype.itemsize
