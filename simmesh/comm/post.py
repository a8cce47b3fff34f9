"""Messages between processes, over MPI. A wait for them always ends."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn


class Post:
    """Sends without waiting, and sorts what arrives into a queue for each sender."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._sends: list[Any] = []
        self._crowded = mpi.size > (os.cpu_count() or 1)
        self.queues: list[deque[Any]] = [deque() for _ in range(mpi.size)]

    def send(self, process: int, message: Any) -> None:
        self._sends.append(self._mpi.isend((self._mpi.rank, message), process))

    def all_sent(self) -> bool:
        self._sends = [request for request in self._sends if not request.test()[0]]
        return not self._sends

    def wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        """Receive until `ready()`, but not in MPI's busy loop, which starves a shared core."""
        start = time.monotonic()
        while True:
            while self._mpi.iprobe() or self._mpi.iprobe():  # the first may only let a message in
                sender, message = self._mpi.recv()
                self.queues[sender].append(message)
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
        self._mpi.Abort(1)
        raise SystemExit(1)
