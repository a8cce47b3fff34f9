"""Say in the journal when a rank stands still, and how it ends. A hang is judged from that."""

import atexit
import fcntl
import linecache
import multiprocessing.util
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from simmesh.capture.journal import JournalWriter
from simmesh.capture.source import distance, user_line

PATIENCE = 1.0  # seconds without an op, after which a rank counts as standing still
_WAITS = re.compile(r"wait|synchronize|\.(item|tolist|cpu)\(")
_IN_FRAMEWORK = re.compile(r"[\\/](torch|paddle|deepspeed)[\\/](distributed|autograd|cuda|comm)")


class Watchdog:
    """The framework's hooks count each op in `ops`, and set `computing` while one runs."""

    def __init__(self, control: str) -> None:
        self.ops, self.computing = 0, False
        self._control, self._cancelled, self._failed = control, threading.Event(), False

    def start(self, journal: JournalWriter, finish: Callable[[], None]) -> None:
        pid, leave = os.getpid(), sys.exit

        def ending() -> None:
            if os.getpid() == pid and not self._cancelled.is_set():
                self.cancel()
                error = sys.exception() or getattr(sys, "last_value", None)
                clean = error is None or (isinstance(error, SystemExit) and not error.code)
                if clean and not self._failed:
                    finish()
                journal.log("state", doing="exited" if clean and not self._failed else "failed")

        def exit_noting_failure(status: Any = None) -> None:  # atexit is not told the status
            self._failed = bool(status)
            leave(status)

        sys.exit = exit_noting_failure  # type: ignore[assignment]
        atexit.register(ending)
        multiprocessing.util.Finalize(None, ending, exitpriority=100)  # its children skip atexit
        watch = (journal, threading.get_ident())
        threading.Thread(target=self._watch, args=watch, name="simmesh", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self, journal: JournalWriter, thread: int) -> None:
        seen, said = None, "running"
        while not self._cancelled.wait(PATIENCE):
            leave_if_orphaned(self._control)
            frame = sys._current_frames().get(thread)
            if frame is None:
                return
            now = (self.ops, frame.f_code, frame.f_lineno)
            still = seen is not None and now[0] == seen[0] and not self.computing
            doing = (
                "running" if not still else "waiting" if now == seen and _waits(frame) else "idle"
            )
            if doing != said:
                journal.log("state", doing=doing, source=user_line(frame))
            seen, said = now, doing


def _waits(frame: FrameType) -> bool:
    """Whether the rank stands in a call that can wait for others, and not in a sleep or a read."""
    file = frame.f_code.co_filename
    if distance(file) == 2 and (_IN_FRAMEWORK.search(file) or frame.f_code.co_name == "__call__"):
        return True
    return frame.f_code.co_name == "communicate" or bool(
        _WAITS.search(linecache.getline(file, frame.f_lineno)) and "threading" not in file
    )


def leave_if_orphaned(control: str) -> None:
    """The command holds a lock for as long as it lives. Another machine has no such file."""
    try:
        with Path(control, "command").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return
    os._exit(1)
