"""Capturing routing ops in a CUDA graph."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Generic, TypeVar

from kernels_cupy.launch import capturing, unchecked

Result = TypeVar("Result")


class Graph(Generic[Result]):
    """The GPU work of `function(*args)`, recorded once, to be replayed in a single launch.

    function: it must never wait for the GPU, so it groups with `group_padded`. It is called twice:
        in earnest, which compiles the kernels and checks the values, and `unchecked`, to record it.
    args: its arguments. A replay reads the same arrays, so write new input into them in place.
    """

    def __init__(self, function: Callable[..., Result], *args: object) -> None:
        cuda = importlib.import_module("cupy").cuda
        function(*args)
        # A graph holds bare addresses. So its input must stay alive, and its temporaries must come
        # from a pool of their own, or CuPy would hand their memory to somebody else.
        self._input, self._pool = (function, args), cuda.MemoryPool()
        stream = cuda.Stream(non_blocking=True)
        with stream, cuda.using_allocator(self._pool.malloc), unchecked():
            stream.begin_capture()
            token = capturing.set(True)
            try:
                self._result = function(*args)
            finally:
                capturing.reset(token)
                self._graph = stream.end_capture()

    def replay(self) -> Result:
        """Launch the work on the current stream, and return the same arrays as every time."""
        self._graph.launch()
        return self._result
