"""Compiling and launching kernels, and hearing back from them.

A RawKernel checks nothing: it ignores strides, takes any arguments, and runs a grid of 0 as 1.
So arrays come in through `dense`, a Python int is always an `i64`, and empty grids stop here.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

DeviceArray: TypeAlias = Any  # a cupy.ndarray

WARP, BLOCK = 32, 256  # as in common.cuh
MAX_EXPERTS = 2**30  # the kernels that choose among them number them with an int
IDS = {"int32": "int", "int64": "i64"}
FLOATS = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}

_checking = ContextVar("checking", default=True)
capturing = ContextVar("capturing", default=False)  # whether a `Graph` is being recorded


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Skip the checks of values, and the wait for the GPU that they need.

    Shapes, dtypes and devices are still checked. Bad values then give an unspecified result, but
    never an access out of bounds.
    """
    token = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(token)


def dense(name: str, array: DeviceArray) -> DeviceArray:
    """`array` in C order, once it is known to be on the current GPU."""
    cupy = sys.modules.get("cupy")  # whoever holds a CuPy array has imported it
    if cupy is None or not isinstance(array, cupy.ndarray):
        raise ValueError(
            f"{name} has type {type(array).__module__}.{type(array).__name__}, but kernels_cupy "
            "takes CuPy arrays; move it with cupy.asarray, or use simmesh.moe on the host"
        )
    if array.size and array.data.device_id != cupy.cuda.runtime.getDevice():
        raise ValueError(
            f"{name} is on GPU {array.data.device_id}, but the current one is GPU "
            f"{cupy.cuda.runtime.getDevice()}; copy it over, or call inside `with {name}.device:`"
        )
    return array if array.flags.c_contiguous else array.copy()


def empty(shape: int | tuple[int, ...], dtype: Any) -> DeviceArray:
    return sys.modules["cupy"].empty(shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: Any) -> DeviceArray:
    return sys.modules["cupy"].zeros(shape, dtype)


@functools.cache
def c_type(dtype: np.dtype[Any]) -> str:
    return (IDS | FLOATS)[dtype.name]


@functools.cache
def float_format(dtype: np.dtype[Any]) -> int:
    """The dtype as a `Format` of common.cuh."""
    return list(FLOATS).index(dtype.name)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_tokens(name: str, scores: DeviceArray) -> int:
    if (n_expert := scores.shape[-1]) > MAX_EXPERTS:
        raise ValueError(f"{name} has {n_expert} experts; split it into at most {MAX_EXPERTS}")
    return int(scores.size // n_expert)


def team_size(n_expert: int) -> int:
    """How many lanes share a token: a power of two that leaves each up to 16 scores, or a warp."""
    return min(WARP, 1 << ((n_expert - 1) // 16).bit_length())


def instances(template: str, *arguments: Iterable[str]) -> list[str]:
    """A kernel template's name with every combination of its arguments."""
    return [f"{template}<{', '.join(chosen)}>" for chosen in itertools.product(*arguments)]


class Kernels:
    """The kernels of one .cu file. They compile on first use."""

    def __init__(self, file: str, *names: str) -> None:
        self.file, self.names = file, names
        self._module: Any = None
        self._functions: dict[str, Any] = {}

    def source(self) -> str:
        # Headers are pasted in because CuPy's cache would not notice a change to an include.
        folder, lines = Path(__file__).parent, []
        for number, line in enumerate((folder / self.file).read_text().splitlines(), 1):
            if line.startswith("#include"):
                header = line.split('"')[1]
                text = (folder / header).read_text()
                line = f'#line 1 "{header}"\n{text}#line {number + 1} "{self.file}"'
            lines.append(line)
        return "\n".join(lines) + "\n"

    def launch(self, name: str, n_thread: int, *args: Any) -> None:
        """Run at least `n_thread` threads of a kernel, on the current stream."""
        if n_thread:
            function = self._functions.get(name) or self._load(name)
            function((ceil_div(n_thread, BLOCK),), (BLOCK,), args)

    def _load(self, name: str) -> Any:
        if self._module is None:
            self._module = sys.modules["cupy"].RawModule(
                code=self.source(), options=("--std=c++17",), name_expressions=self.names
            )
        self._functions[name] = self._module.get_function(name)
        return self._functions[name]


class _Status(threading.local):
    """The `Status` of common.cuh. Each thread has one, and reads it before it launches again."""

    _memory: Any = None

    def address(self, *, even_unchecked: bool = False) -> int | None:
        """Clear the status and say where it is: null, if nobody is going to read it."""
        if not (even_unchecked or _checking.get()):
            return None
        if self._memory is None:
            self._memory = sys.modules["cupy"].cuda.alloc_pinned_memory(16)
            self._fields = np.frombuffer(self._memory, np.int64, 2).data
        self._fields[0] = self._fields[1] = 0
        return int(self._memory.ptr)

    def mark(self) -> Any:
        """An event for the work launched so far, so that the check need not wait for later work."""
        return sys.modules["cupy"].cuda.get_current_stream().record() if _checking.get() else None

    def invalid(self, mark: Any = None) -> bool:
        """Whether the kernel met bad values. Waits for it, unless the check is off."""
        return _checking.get() and self.wait(mark)[0]

    def wait(self, mark: Any = None) -> tuple[bool, int]:
        """Wait for the kernel: whether it failed the check, and the size of its output."""
        (mark or sys.modules["cupy"].cuda.get_current_stream()).synchronize()
        return _checking.get() and bool(self._fields[0]), self._fields[1]


status = _Status()
