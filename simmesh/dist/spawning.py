"""spawn: run a function once for each rank, as a launcher runs a script."""

from __future__ import annotations

import io
import pickle
import random
import warnings
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from simmesh.comm.blocks import every_rank
from simmesh.comm.processes import world
from simmesh.comm.transport import share
from simmesh.dist.scheduler import Program
from simmesh.dist.timeline import Timeline
from simmesh.layout import ProcessMesh, as_mesh
from simmesh.tensor.autograd import Node


class Results(dict[int, Any]):
    """`{rank: result}`, with the `timeline` of the run."""

    timeline: Timeline


def spawn(fn: Callable[[], Any], mesh: ProcessMesh | str) -> Results:
    """Run `fn()` once for each rank of `mesh`, and return `{rank: result}` on every process.

    Each rank has its own control flow, tape and grad mode, and a copy of `sm.seed`'s stream. Ranks
    talk through `sm.dist`. If they would wait for ever, this raises `sm.DeadlockError` at once.
    The returned dict's `timeline` is a picture of the run.

    >>> def total():
    ...     return sm.dist.all_reduce(np.array([sm.dist.get_rank()]), "tp").item()
    >>> sm.spawn(total, "dp=2,tp=2")
    {0: 1, 1: 1, 2: 5, 3: 5}
    """
    if not callable(fn):
        raise TypeError(f"spawn(fn, mesh) takes a function of no arguments first, not {fn!r}")
    mesh, name = as_mesh(mesh), f"spawn({getattr(fn, '__name__', 'fn')})"
    travels = world().size > 1

    def on_rank(_position: int) -> Any:
        try:
            result = fn()
        except SystemExit as stop:
            if stop.code:
                raise
            result = None  # a clean exit ends this rank, and the others go on
        return _pickled(result, name) if travels else result

    program = Program(name, on_rank, mesh)
    before = _global_generators()
    found = share((name,), every_rank(mesh), program.run())
    if len(program.ranks) > 1 and _global_generators() != before:
        warnings.warn(
            f"{name} used the global state of np.random or random, which the ranks of a process "
            "share, as real ranks do not. Give each its own: np.random.default_rng(seed)",
            stacklevel=2,
        )
    results = Results(zip(mesh.ranks, map(pickle.loads, found) if travels else found, strict=True))
    results.timeline = program.timeline
    return results


def _global_generators() -> tuple[object, ...]:
    """To swap these at every collective would double the time of a large program."""
    return pickle.dumps(np.random.get_state(legacy=False)), random.getstate()  # noqa: NPY002


class _WithoutTape(pickle.Pickler):
    def reducer_override(self, thing: object) -> Any:
        return (NoneType, ()) if isinstance(thing, Node) else NotImplemented


def _pickled(result: Any, name: str) -> bytes:
    stream = io.BytesIO()
    try:
        _WithoutTape(stream).dump(result)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"{name} returned what cannot go to the other processes ({error}): return arrays, "
            "tensors and plain Python values"
        ) from None
    return stream.getvalue()
