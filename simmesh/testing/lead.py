"""`@given` tests on several processes.

Hypothesis cannot run on each: what it generates depends on the clock, on imported modules and on
which examples fail. So process 0 leads, and the others run each example that it sends them.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from simmesh.comm.failures import together
from simmesh.comm.processes import ProcessError, world
from simmesh.tensor import random


def stop_the_clock() -> None:
    """Waiting for other processes must not count against a test."""
    current = settings()
    slow = {*current.suppress_health_check, HealthCheck.too_slow}
    settings.register_profile(
        "simmesh-mpi", current, deadline=None, suppress_health_check=list(slow)
    )
    settings.load_profile("simmesh-mpi")


class _Served(BaseException):
    """Takes a follower out of its own Hypothesis run, once the leader's is over."""


@contextlib.contextmanager
def sharing_examples(handle: Any, fixtures: set[str]) -> Iterator[None]:
    """Around a `@given` test, whose `handle.inner_test` is the function that the user wrote."""
    test, leads = handle.inner_test, world().index == 0
    body = functools.partial(_lead, fixtures) if leads else _follow

    @functools.wraps(test)
    def shared(*args: Any, **kwargs: Any) -> None:
        body(test, args, kwargs)

    handle.inner_test = shared
    try:
        yield
    except _Served:
        pass
    finally:
        handle.inner_test = test
        if leads:
            with contextlib.suppress(ProcessError):
                _from_leader(None)


def _lead(fixtures: set[str], test: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
    drawn = {name: value for name, value in kwargs.items() if name not in fixtures}
    data = {name: _SharedData(v) for name, v in drawn.items() if isinstance(v, st.DataObject)}
    _from_leader((drawn | dict.fromkeys(data, _SharedData(None)), random.forked()))
    with together("the example"):
        test(*args, **kwargs | data)


def _follow(test: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
    # This runs inside the follower's own first example, where assume() and note() work.
    while (example := _from_leader(None)) is not None:
        drawn, stream = example
        random.go_on_from(stream)
        try:
            with together("the example"):
                test(*args, **kwargs | drawn)
        except KeyboardInterrupt:
            raise
        except BaseException:  # the leader has raised it too, and decides what comes next
            continue
    raise _Served


class _SharedData:
    """`st.data()`: the leader draws, and the others are told."""

    def __init__(self, data: st.DataObject | None) -> None:
        self._data = data

    def draw(self, strategy: st.SearchStrategy[Any], label: Any = None) -> Any:
        return _from_leader(self._data and self._data.draw(strategy, label))


def _from_leader(value: Any) -> Any:
    try:
        message = pickle.dumps(value)
    except Exception as error:
        raise TypeError(f"an example must pickle, to reach the other processes: {error}") from None
    received = world().allgather(("Hypothesis's next draw",), message)[0]
    return pickle.loads(received) if world().index else value
