"""`@given` tests on several processes.

Hypothesis cannot run on each: what it generates depends on the clock, on imported modules and on
which examples fail. So process 0 leads, and the others run each example that it sends them.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.control import current_build_context

from simmesh.comm.failures import together
from simmesh.comm.processes import ProcessError, world
from simmesh.testing.randomness import get_states, set_states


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
    drawn, _ = _from_leader((drawn, get_states()))
    with together("the example"):
        test(*args, **kwargs | drawn)


def _follow(test: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
    # This runs inside the follower's own first example, where assume() and note() work.
    while (example := _from_leader(None)) is not None:
        drawn, states = example
        set_states(states)
        current_build_context().data.target_observations.clear()  # or target() refuses a second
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
        return _from_leader(self._data and self._data.draw(strategy, label=label))


class _Pickler(pickle.Pickler):
    """Puts stand-ins for what goes on drawing from Hypothesis while the test runs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.live: list[Any] = []

    def persistent_id(self, value: Any) -> tuple[int, int | None] | None:
        is_random = isinstance(value, random.Random) and "hypothesis" in type(value).__module__
        if not is_random and not isinstance(value, st.DataObject):
            return None
        self.live.append(value)
        return len(self.live) - 1, value.getrandbits(64) if is_random else None


class _Unpickler(pickle.Unpickler):
    """Only the leader has the `live` objects."""

    def __init__(self, message: bytes, live: list[Any]) -> None:
        super().__init__(io.BytesIO(message))
        self.live = live

    def persistent_load(self, key: tuple[int, int | None]) -> Any:
        index, seed = key
        if seed is not None:
            return random.Random(seed)
        return _SharedData(self.live[index] if self.live else None)


def _from_leader(value: Any) -> Any:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception as error:
        raise TypeError(f"an example must pickle, to reach the other processes: {error}") from None
    received = world().allgather(("Hypothesis's next draw",), file.getvalue())[0]
    return _Unpickler(received, pickler.live).load() if world().index or pickler.live else value
