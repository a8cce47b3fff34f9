"""Putting a model back as it was, so that a pass can be run again.

A forward pass may count its calls, update a running mean or draw from a generator of its own.
However often the reference's step is repeated, it must do so once.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from simmesh.layout import Layout, ProcessMesh
from simmesh.tensor import Tensor

_UNCHANGING = (str, int, float, type(None), type, ModuleType, Layout, ProcessMesh)


class Snapshot:
    """The state of all that the roots reach through attributes, containers and closures."""

    def __init__(self, *roots: object) -> None:
        self._undo: list[Callable[[], object]] = []
        seen: dict[int, object] = {}  # holding an object keeps its id
        waiting = list(roots)
        while waiting:
            thing = waiting.pop()
            if not isinstance(thing, _UNCHANGING) and id(thing) not in seen:
                seen[id(thing)] = thing
                waiting += self._keep(thing)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, thing: Any) -> Iterable[object]:
        """Note how to restore one object, and return those that it holds."""
        keep = self._undo.append
        match thing:
            case Tensor():
                keep(partial(_refill, vars(thing), dict(vars(thing))))
            case dict():
                keep(partial(_refill, thing, dict(thing)))
                return thing.values()
            case list() | deque():
                keep(partial(_relist, thing, list(thing)))
                return thing
            case tuple():
                return thing
            case np.ndarray():
                if thing.flags.writeable:
                    keep(partial(np.copyto, thing, thing.copy()))
            case np.random.Generator():
                keep(partial(setattr, thing.bit_generator, "state", thing.bit_generator.state))
            case np.random.RandomState():
                keep(partial(thing.set_state, thing.get_state()))
            case random.Random():
                keep(partial(thing.setstate, thing.getstate()))
            case FunctionType():
                return [*(thing.__closure__ or ()), thing.__defaults__]
            case CellType() if thing != CellType():
                keep(partial(setattr, thing, "cell_contents", thing.cell_contents))
                return [thing.cell_contents]
            case MethodType():
                return [thing.__self__]
            case partial():
                return [thing.func, thing.args, thing.keywords]
            case _:
                return [getattr(thing, "__dict__", None)]
        return ()


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key in mapping.keys() - items.keys():
        del mapping[key]
    for key, value in items.items():
        mapping[key] = value


def _relist(sequence: list[Any] | deque[Any], items: list[Any]) -> None:
    sequence.clear()
    sequence.extend(items)
