"""Say in the journal when a rank stands still, and how it ends. A hang is judged from that."""

import atexit
import fcntl
import linecache
import multiprocessing.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from simmesh.capture.journal import JournalWriter
from simmesh.capture.patching import around
from simmesh.capture.source import distance, user_line

PATIENCE = 1.0  # seconds without an op, after which a rank counts as standing still
_ASLEEP = 0.03  # of a core: a process that waits on gloo takes less, and one that computes more
_WAITS = re.compile(r"wait\(|synchronize\(|\.(item|tolist|cpu)\(")
_IN_FRAMEWORK = re.compile(
    r"/(torch/(_ops|autograd/|cuda/|distributed/(?!checkpoint)|nn/parallel/)|deepspeed/comm/"
    r"|paddle/(distributed|autograd|base/dygraph)/|simmesh/capture/pytorch/mode)"
)


class Watchdog:
    """The framework's hooks count each op in `ops`, and set `computing` while one runs."""

    def __init__(self, control: str) -> None:
        self.ops, self.computing = 0, False
        self._control, self._cancelled, self._failed = control, threading.Event(), False
        self._waiting_since: int | None = None  # the count of ops

    def start(self, journal: JournalWriter, finish: Callable[[], None]) -> None:
        pid = os.getpid()

        def ending() -> None:
            if os.getpid() != pid or self._cancelled.is_set():
                return
            self.cancel()
            error = sys.exception() or getattr(sys, "last_value", None)
            clean = error is None or (isinstance(error, SystemExit) and not error.code)
            if clean and not self._failed:
                finish()
                journal.log("state", doing="exited")
            elif self._waiting_since != self.ops:  # or else the backend gave up on the wait
                journal.log("state", doing="failed")

        @around(sys, "exit")
        def exit_noting_failure(run: Any, status: Any = None) -> None:
            self._failed = bool(status)  # atexit is not told
            run(status)

        @around(os, "_exit")
        def exit_at_once(run: Any, status: int) -> None:
            if not status:
                ending()
            run(status)

        atexit.register(ending)
        multiprocessing.util.Finalize(None, ending, exitpriority=100)  # its children skip atexit
        watch = (journal, threading.get_ident())
        threading.Thread(target=self._watch, args=watch, name="simmesh", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self, journal: JournalWriter, thread: int) -> None:
        seen, said, used = None, ("running", False), time.process_time()
        while not self._cancelled.wait(PATIENCE):
            leave_if_orphaned(self._control)
            frame = sys._current_frames().get(thread)
            if frame is None:
                return
            now = (self.ops, frame.f_code, frame.f_lineno)
            if seen is None or now[0] != seen[0] or self.computing:
                doing = "running"
            else:
                doing = "waiting" if now == seen and _waits(frame) else "idle"
            self._waiting_since = now[0] if doing == "waiting" else None
            asleep = doing == "waiting" and time.process_time() - used < _ASLEEP * PATIENCE
            if (doing, asleep) != said and not self._cancelled.is_set():
                journal.log("state", doing=doing, source=user_line(frame), asleep=asleep)
            seen, said, used = now, (doing, asleep), time.process_time()


def _waits(frame: FrameType) -> bool:
    """Whether the rank stands in a call that can wait for others, and not in a sleep or a read."""
    file = frame.f_code.co_filename
    if distance(file) < 2 and _WAITS.search(linecache.getline(file, frame.f_lineno)):
        return True
    return bool(_IN_FRAMEWORK.search(file))


def leave_if_orphaned(control: str) -> None:
    """The command holds a lock for as long as it lives. Another machine has no such file."""
    try:
        with Path(control, "command").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return
    os._exit(1)
