"""The context: all that an op depends on besides its operands.

The layers above the core keep no globals. They change the context for the length of a block, with
`using`. It is held in a ContextVar, so each thread or suspended rank has its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

# interceptor(op, operands, settings) is called in place of an op, and returns its result. To let
# the op run, it calls `op(*operands, **settings)`, which goes to the interceptor outside it.
Interceptor = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@dataclass
class Stream:
    """A seed, and how many generators have been made from it."""

    seed: int = 0
    draws: int = 0


class Scope(NamedTuple):
    """A call that is under way, such as a layer's, with notes for whatever runs inside it."""

    owner: object
    notes: dict[object, Any]


class RankUnderWay(Protocol):
    """The rank of a rank program whose function is running."""

    number: int

    def own(self, leaves: Iterable[Any]) -> None:
        """Raise if another rank has given one of these tensors a gradient."""


class Context(NamedTuple):
    grad_enabled: bool
    stream: Stream
    interceptors: tuple[Interceptor, ...]  # outermost first, as are the scopes
    scopes: tuple[Scope, ...]
    layers_made: Counter[str]  # of each kind, which is how they and their parameters are named
    rank: RankUnderWay | None = None
    # It is given each value that `.numpy()` reads, and returns the one to show. Code outside the
    # ops may choose by it, and `verify` follows such choices too.
    on_look: Callable[[Any], Any] | None = None


# The stream starts seeded, since every process must draw the same weights.
_START = Context(True, Stream(), interceptors=(), scopes=(), layers_made=Counter())
_current = ContextVar("simmesh", default=_START)
current = _current.get


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Run a block with these fields of the context changed."""
    outer = _current.set(current()._replace(**changes))
    try:
        yield
    finally:
        _current.reset(outer)


def scope(owner: object) -> AbstractContextManager[None]:
    """Run a block inside a new scope."""
    return using(scopes=(*current().scopes, Scope(owner, {})))


def is_inside(owner: object) -> bool:
    return any(scope.owner is owner for scope in current().scopes)


def intercept(interceptor: Interceptor) -> None:
    """Hand every op to `interceptor`, until the innermost `using` or `scope` block ends."""
    here = current()
    if interceptor not in here.interceptors:
        _current.set(here._replace(interceptors=(*here.interceptors, interceptor)))
