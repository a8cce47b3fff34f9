"""One rank of a rank program: a function that can be suspended, and its requests."""

from __future__ import annotations

import contextvars
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from greenlet import GreenletExit, getcurrent, greenlet

from simmesh.comm import tracing
from simmesh.comm.device import Array
from simmesh.comm.failures import portable
from simmesh.dist.steps import Failed, Finished, Meeting, Operation, Step, Wait
from simmesh.layout import LayoutError, ProcessMesh
from simmesh.tensor import context, random
from simmesh.tensor.tensor import Tensor

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PATIENCE = 100


class Rank:
    """It has its own context, and so its own grad mode and random stream."""

    def __init__(
        self, work: Callable[[int], Any], mesh: ProcessMesh, position: int, users: dict[Tensor, int]
    ) -> None:
        self.work, self.mesh, self.position = work, mesh, position
        self.number = mesh.ranks[position]
        self.users = users  # shared by this process's ranks: who has changed each tensor
        self.steps: list[Step] = []  # since the scheduler last asked
        self.requests: dict[int, Request] = {}  # those that have not met, by their number
        self.awaited: Request | None = None
        self.traces: list[tracing.Trace] = []  # those that the function itself has open
        self.result: Any = None
        self.error: BaseException | None = None
        self._posted = 0
        self._unwinding = 0  # how often it has been told to stop
        self._scheduler = getcurrent()
        self._greenlet = greenlet(self._main)
        self._greenlet.gr_context = contextvars.copy_context()

    def _main(self) -> None:
        try:
            made = context.current().layers_made.copy()
            with context.using(rank=self, stream=random.forked(), layers_made=made):
                self.result = self.work(self.position)
            self.steps.append(Finished())
        except (GreenletExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.error = error
            self.steps.append(Failed(*portable(error)))

    def resume(self) -> list[Step]:
        """Run until the function waits, returns or raises, and say what it did."""
        self._enter(self._greenlet.switch)
        steps, self.steps = self.steps, []
        return steps

    def stop(self) -> None:
        """Unwind the function, so that its `finally` and `with` blocks end."""
        if self._greenlet:
            self._unwinding = 1
            with suppress(GreenletExit):
                self._enter(self._greenlet.throw)

    def _enter(self, switch: Callable[[], object]) -> None:
        outer = len(tracing.listening)
        tracing.listening += self.traces
        try:
            switch()
        finally:
            self.traces = tracing.listening[outer:]
            del tracing.listening[outer:]

    def post(self, kind: str, arrays: Sequence[Array] = (), **fields: Any) -> Request:
        """Announce an operation. Nobody may write to `arrays` from now on."""
        if arrays:
            fields |= {"dtype": arrays[0].dtype, "shapes": tuple([a.shape for a in arrays])}
        fields["source"] = fields.get("source") or source_line()
        operation = Operation(kind, self.position, self._posted, **fields)
        self.requests[self._posted] = request = Request(self, operation, arrays)
        self._posted += 1
        self.steps.append(operation)
        return request

    def wait(self, request: Request, source: str | None = None) -> None:
        if self._unwinding:
            self._unwinding += 1
            if self._unwinding > _PATIENCE:  # it catches everything and tries again: leave it
                self._scheduler.switch()
            raise GreenletExit
        self.steps.append(Wait(request.operation, source or request.operation.source))
        if request.meeting is None:
            self.awaited = request
            self._scheduler.switch()

    def own(self, leaves: Iterable[Tensor]) -> None:
        """Refuse a parameter that ranks share, since it would sum their gradients unasked."""
        for leaf in leaves:
            if (other := self.users.setdefault(leaf, self.number)) != self.number:
                raise ValueError(
                    f"ranks {other} and {self.number} both change one {leaf} or its gradient, and "
                    "it was made outside the rank program. Each rank needs its own parameters: "
                    "make them inside the function, or take a copy.deepcopy of the model there"
                )

    def group(self, call: str, dim: str | int | None) -> tuple[range, str | None]:
        """The positions along `dim` through this rank's, and the dim's name."""
        mesh = self.mesh
        if dim is None:
            return range(mesh.size), mesh.dim_names[0] if mesh.ndim == 1 else None
        try:
            index = mesh.dim(dim)
        except LayoutError as error:
            raise LayoutError(f"{call}: {error}. Pass one as dim, or None for all ranks") from None
        size, stride = mesh.shape[index], mesh.strides[index]
        start = self.position - self.position // stride % size * stride
        return range(start, start + size * stride, stride), mesh.dim_names[index]


class Request:
    """An operation of one rank's, with its data: first what it gives, and then what it gets."""

    def __init__(self, rank: Rank, operation: Operation, given: Sequence[Array]) -> None:
        self.rank, self.operation, self.given = rank, operation, given
        self.meeting: Meeting | None = None
        self.received: list[Array] = []

    def outcome(self, source: str | None = None) -> tuple[Meeting, list[Array]]:
        """Suspend the rank until the operation has met the others."""
        self.rank.wait(self, source)
        assert self.meeting is not None
        return self.meeting, self.received


def this_rank(call: str) -> Rank:
    rank = context.current().rank
    if not isinstance(rank, Rank):
        raise ValueError(
            f"sm.dist.{call} works only inside a rank program: call it in a function that "
            "sm.spawn(fn, mesh) or sm.local_map runs. For a sharded tensor, use sm.reshard"
        )
    return rank


def source_line() -> str:
    """The innermost line under way that is not simmesh's own."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
        frame = frame.f_back
    return _line(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=4096)
def _line(path: str, number: int) -> str:
    return f"{os.path.basename(path)}:{number}"
