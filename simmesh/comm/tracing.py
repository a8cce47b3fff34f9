"""The trace: which collectives ran, along which mesh dim, and how many bytes they sent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from simmesh.layout.drawable import Drawable


@dataclass(frozen=True)
class Collective:
    """One call, over all the groups of its mesh dim."""

    kind: str  # a collective's name, such as all_reduce, or send_recv
    mesh_dim: str | None  # None between meshes, or over the whole of a rank program's
    bytes: int  # sent between different ranks; a ring's count for the reductions
    what: str = field(default="", compare=False)  # the tensor and its placements

    def __str__(self) -> str:
        over = f" over {self.mesh_dim}" if self.mesh_dim else ""
        return f"{self.kind}{over}, {self.bytes:,} bytes: {self.what}"


@dataclass(eq=False)
class Trace(Drawable):
    """The collectives of a `with sm.trace()` block, in order. The same on every process."""

    collectives: list[Collective] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def counts(self) -> dict[str, int]:
        """How many calls of each kind."""
        return dict(Counter(collective.kind for collective in self.collectives))

    def __str__(self) -> str:
        return "\n".join(map(str, self.collectives)) or "no communication"


# The traces that are open. Test it before working out what a collective sent.
listening: list[Trace] = []


@contextmanager
def trace() -> Iterator[Trace]:
    """Record every collective in the block. Traces nest. A look, as by `.numpy()`, is not one.

    >>> x = sm.shard_tensor(np.ones(4), "dp=2", "S0")
    >>> with sm.trace() as log:
    ...     whole = sm.reshard(x, "dp=2", "R")
    >>> print(log)
    all_gather over dp, 32 bytes: float64 (4,) S0 -> R
    """
    log = Trace()
    listening.append(log)
    try:
        yield log
    finally:
        listening.remove(log)


def record(kind: str, mesh_dim: str | None, sent: int, what: str) -> None:
    for log in listening:
        log.collectives.append(Collective(kind, mesh_dim, sent, what))
