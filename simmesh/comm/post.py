"""Messages between processes, over MPI. A wait for them always ends."""

from __future__ import annotations

import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

_CHUNK = 1 << 30  # bytes; an MPI count holds less than 2 GB


class Post:
    """Sends without waiting, and sorts what arrives into a queue for each sender."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._sends: list[Any] = []
        self._crowded = mpi.size > (os.cpu_count() or 1)
        self.queues: list[deque[Any]] = [deque() for _ in range(mpi.size)]

    def send(self, process: int, message: Any) -> None:
        """An envelope with the pickled message, and then the data of its arrays, uncopied."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        envelope = self._mpi.rank, pickled, [len(array) for array in arrays]
        self._sends.append(self._mpi.isend(envelope, process))
        self._sends += [self._mpi.Isend(chunk, process) for chunk in _chunks(arrays)]

    def _receive(self) -> None:
        sender, pickled, sizes = self._mpi.recv()
        # NumPy asks for huge pages, which fill several times as fast as mpi4py's own buffers.
        arrays = [np.empty(size, np.uint8) for size in sizes]
        for chunk in _chunks(arrays):
            self._mpi.Recv(chunk, sender)
        self.queues[sender].append(pickle.loads(pickled, buffers=arrays))

    def all_sent(self) -> bool:
        self._sends = [request for request in self._sends if not request.test()[0]]
        return not self._sends

    def wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        """Receive until `ready()`, but not in MPI's busy loop, which starves a shared core."""
        start = time.monotonic()
        while True:
            while self._mpi.iprobe() or self._mpi.iprobe():  # the first may only let a message in
                self._receive()
            if ready():
                return True
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            if waited > (0.003 if self._crowded else 0.1):
                time.sleep(min(waited / 16, 0.01))
            elif self._crowded:
                os.sched_yield()

    def abort(self, message: str) -> NoReturn:
        print(f"simmesh: {message}", file=sys.__stderr__, flush=True)
        time.sleep(0.2)  # the launcher drops output that it has not yet passed on
        self._mpi.Abort(2)  # 1 would mean a mismatch
        raise SystemExit(2)


def _chunks(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [a[start : start + _CHUNK] for a in arrays for start in range(0, len(a), _CHUNK)]
