"""Which operations meet. Every process keeps the same board, so all reach the same answer."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from simmesh.dist.steps import Meeting, Operation, Step, Wait, Work

# The group, and the sender's and receiver's positions.
Channel = tuple[range, int, int]


class Board:
    """The operations that have been posted, and have not yet met their partners."""

    def __init__(self) -> None:
        self.arrived: defaultdict[range, dict[int, Operation]] = defaultdict(dict)
        # A channel's queue holds sends or recvs, never both, and they meet in order.
        self.queued: defaultdict[Channel, deque[Operation]] = defaultdict(deque)
        # What each rank that has not finished waited for last.
        self.waits: dict[int, Wait] = {}
        self.meetings = 0

    def take(self, position: int, step: Step) -> Meeting | None:
        """Note a rank's step, and return the meeting that it completes."""
        if isinstance(step, Operation):
            met = self._pair(step) if step.is_message else self._gather(step)
            if met:
                self.meetings += 1
                return Meeting(self.meetings, met)
        elif isinstance(step, Wait):
            self.waits[position] = step
        elif not isinstance(step, Work):
            self.waits.pop(position, None)
        return None

    def _gather(self, operation: Operation) -> tuple[Operation, ...]:
        group = operation.group
        arrived = self.arrived[group]
        arrived[operation.position] = operation
        if len(arrived) < len(group):
            return ()
        del self.arrived[group]
        return tuple(arrived[position] for position in group)

    def _pair(self, operation: Operation) -> tuple[Operation, ...]:
        order = 1 if operation.kind == "send" else -1
        sender, receiver = (operation.position, peer_position(operation))[::order]
        queue = self.queued[operation.group, sender, receiver]
        if queue and queue[0].kind != operation.kind:
            return (operation, queue.popleft())[::order]
        queue.append(operation)
        return ()

    def unmet_messages(self) -> Iterator[Operation]:
        for queue in self.queued.values():
            yield from queue


def peer_position(operation: Operation) -> int:
    assert operation.peer is not None
    return operation.group[operation.peer]


def misfit(meeting: Meeting) -> tuple[str, Operation, Operation] | None:
    """What a group disagrees on, with two operations that show it."""
    first = meeting.operations[0]
    if first.is_message:
        return None
    agreed: dict[str, tuple[Any, Operation]] = {}
    for operation in meeting.operations:
        for name, value in _must_agree(operation):
            theirs, other = agreed.setdefault(name, (value, operation))
            if value != theirs:
                return name, other, operation
    return None


def _must_agree(operation: Operation) -> Iterator[tuple[str, Any]]:
    yield "kind", (operation.kind, operation.backward_of is None)
    yield "the call that they are the gradient of", operation.backward_of
    yield "op", operation.op
    yield "axis", operation.axis
    yield "src", operation.peer
    yield "by", (operation.by or 0) % len(operation.group)
    if operation.shapes:
        yield "dtype", operation.dtype
        shape, axis = operation.shapes[0], operation.axis or 0
        if operation.kind == "all_gather":  # pieces by the split rule differ along the axis
            yield "shape", shape[:axis] + shape[axis + 1 :]
        elif operation.kind != "all_to_all":
            yield "shape", shape
