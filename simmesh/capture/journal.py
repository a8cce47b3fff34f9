"""Write one process's part of a recording. `formats/recording.py` describes it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from simmesh.formats.stored import Array, Claim

VARIABLE = "SIMMESH_RECORD"
GAVE_UP = "simmesh cannot record: "


@dataclass(frozen=True)
class Settings:
    """What the command tells the job's processes, through an environment variable.

    control: a folder of the command's own, where each process signs in.
    precision: "twin" is float64, with random numbers drawn as a float32 run draws them.
    weights: a file of values that replace the model's first ones.
    loopback: whether the ranks' meeting point is to listen on this machine only.
    """

    folder: str
    control: str = ""
    steps: int = 2
    precision: str = "float64"
    only: tuple[str, ...] = ("*",)
    weights: str | None = None
    loopback: bool = False


class JournalWriter:
    """Nothing is buffered, so the files are up to date whenever the process hangs or dies."""

    def __init__(self, folder: str, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.path = Path(folder, f"rank{rank}.{os.getpid()}.jsonl")
        self._size = 0
        try:
            self._data = self.path.with_suffix(".bin").open("wb", buffering=0)
            self._events = self.path.open("wb", buffering=0)
        except OSError as error:
            self._give_up(error)
        self.log("start", rank=rank, world=world)

    def log(self, kind: str, **fields: Any) -> None:
        self._write(self._events, (json.dumps({"kind": kind} | fields) + "\n").encode())

    def add(self, array: Array, claim: Claim | None, **fields: Any) -> None:
        offset, self._size = self._size, self._size + array.nbytes
        self._write(self._data, array.reshape(-1).view(np.uint8))
        described = {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
        self.log("tensor", **fields, **described, claim=claim and asdict(claim))

    def mark_done(self, steps: int) -> None:
        self.log("done", steps=steps)
        try:
            self.path.with_suffix(".done").touch()
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        self._data.close()
        self._events.close()

    def all_are_done(self) -> bool:
        """Every rank that writes to this folder, which on a cluster may be one machine's."""

        def ranks(suffix: str) -> set[str]:
            return {path.name.split(".")[0] for path in self.path.parent.glob(f"rank*{suffix}")}

        return ranks(".jsonl") <= ranks(".done")

    def _write(self, file: Any, data: Any) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> NoReturn:
        give_up(
            f"cannot write to {self.path.parent} after {self._size / 1e6:.3g} MB of rank "
            f"{self.rank}: {error.strerror}. Choose a disk with more space, or record less with "
            "--steps 1 or --only"
        )


def give_up(reason: str) -> NoReturn:
    """End this process. An exception might be caught by the script, or blamed on it."""
    os.write(2, f"\n{GAVE_UP}{reason}\n".encode())
    os._exit(2)
