"""What a rank tells the scheduler. Every process hears all of it, so it holds no array data."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from simmesh.layout import Shape

# What the caller gave, and so gets back.
Form = Literal["tensor", "array", "scalar"]
# A rank's position, and how many operations it had posted before.
Key = tuple[int, int]


class Operation(NamedTuple):
    """One rank's part in a collective, or its end of a message."""

    kind: str  # the function's name, with send and recv for isend and irecv too
    position: int
    number: int
    group: range  # positions in the mesh
    dim: str | None
    source: str  # file.py:line
    dtype: np.dtype | None = None
    shapes: tuple[Shape, ...] = ()
    form: Form | None = None
    needs_grad: bool = False
    axis: int | None = None
    op: str | None = None
    by: int | None = None
    peer: int | None = None  # src or dst, as an index into the group
    backward_of: int | None = None  # the number of the meeting whose gradient this carries

    @property
    def key(self) -> Key:
        return self.position, self.number

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def data(self) -> str:
        """The dtype and shape of what is given."""
        if self.kind == "all_to_all":
            return f"{self.dtype} pieces"
        return f"{self.dtype} {self.shapes[0]}" if self.shapes else ""

    def describe(self, peers: str | None = None) -> str:
        """The call in words. `peers` stands in for the peer, where equal calls are folded."""
        settings = [self.data] if self.data else []
        settings += [f"op={self.op!r}"] * (self.op not in (None, "sum"))
        settings += [f"axis={self.axis}"] * bool(self.axis)
        settings += [f"by={self.by}"] * (self.by is not None)
        words = f"{self.kind}({', '.join(settings)})" if settings else self.kind
        if self.backward_of is not None:
            words = f"the backward pass of {words}"
        if self.peer is not None:
            words += f" {'to' if self.kind == 'send' else 'from'} {peers or self.peer}"
        return f"{words} over {self.dim}" if self.dim else words


class Wait(NamedTuple):
    """The rank goes on when this operation of its own has met the others."""

    operation: Operation
    source: str


class Work(NamedTuple):
    """A stretch of computing, for the timeline."""

    label: str
    ticks: int


class Finished(NamedTuple):
    """The rank's function has returned."""


class Failed(NamedTuple):
    """The rank's function has raised."""

    error: BaseException
    traceback: str


Step = Operation | Wait | Work | Finished | Failed


class Meeting(NamedTuple):
    """Operations that match: a group's in its order, or a send and its recv."""

    number: int
    operations: tuple[Operation, ...]
