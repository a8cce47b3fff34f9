"""Streams, events and graph capture. Outside a capture, work is done at once.

Inside one, it is only recorded, and whatever a real capture would not survive is an error.
"""

import contextlib
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np

waits = Counter()  # how often the host has had to wait for the device, by cause
_now = SimpleNamespace(nodes=None, allocator=None)

# CuPy can capture more, but these are known not to wait, and are all that the launchers need.
_CAPTURABLE = {"empty", "zeros", "copy", "astype", "reshape"}


class CaptureError(RuntimeError):
    pass


def not_in_a_graph(what):
    if _now.nodes is not None:
        raise CaptureError(f"{what} cannot be captured")


def wait(cause="synchronize"):
    not_in_a_graph("a wait for the device")
    waits[cause] += 1


def enqueue(work):
    if _now.nodes is None:
        work()
    else:
        _now.nodes.append(work)


def computed(name, work, operands):
    """The result of `work`, CuPy's function `name`. A replay writes it afresh in the same place."""
    if name not in _CAPTURABLE:
        not_in_a_graph(name)
    result = work()
    if _now.nodes is not None and not any(np.may_share_memory(result, x) for x in operands):
        if _now.allocator is None:
            raise CaptureError("memory of the default pool would be reused while the graph lives")
        if name != "empty":
            enqueue(lambda: np.copyto(result, work()))
    return result


@contextlib.contextmanager
def using_allocator(allocator):
    before, _now.allocator = _now.allocator, allocator
    try:
        yield
    finally:
        _now.allocator = before


class MemoryPool:
    def malloc(self, size):
        raise NotImplementedError("NumPy allocates for the stand-in")

    def free_all_blocks(self):
        pass


class Event:
    def record(self):
        self.seconds = time.perf_counter()

    def synchronize(self):
        wait()


def get_elapsed_time(start, end):
    return 1e3 * (end.seconds - start.seconds)


class Stream(contextlib.nullcontext):
    def __init__(self, non_blocking=False):
        super().__init__(self)

    def synchronize(self):
        wait()

    def record(self):
        return Event()

    def begin_capture(self):
        _now.nodes = []

    def end_capture(self):
        nodes, _now.nodes = _now.nodes, None
        return SimpleNamespace(launch=lambda: [work() for work in nodes])
