"""`cupy.RawModule` on the CPU. It passes arguments as CuPy does, but checks them first."""

import contextlib
import ctypes
import re

import numpy as np

from tests.kernels.harness import build, streams
from tests.kernels.harness.device_array import ndarray

FORWARD, REVERSE = 0, 1  # any other order seeds a shuffle

_DTYPES = {
    "int": "int32",
    "unsigned int": "uint32",
    "long long int": "int64",
    "long long unsigned int": "uint64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}


class Machine:
    """The settings and the log of the pretend GPU."""

    order = 2
    flags = build.PLAIN

    def __init__(self):
        self.launched = []
        self.pinned = set()

    @contextlib.contextmanager
    def ordered(self, order):
        before, self.order = self.order, order
        try:
            yield
        finally:
            self.order = before


machine = Machine()


class KernelError(Exception):
    """A launch that a GPU would have run with an undefined result."""


class _Entry(ctypes.Structure):
    _fields_ = (("call", ctypes.c_void_p), ("signature", ctypes.c_char_p))


class RawModule:
    def __init__(self, *, code, options=(), name_expressions):
        # PyDLL holds the interpreter lock, as the scheduler serves one launch at a time.
        library = ctypes.PyDLL(build.library(code, name_expressions, machine.flags))
        library.launch.restype = ctypes.c_char_p
        entries = (_Entry * len(name_expressions)).in_dll(library, "entries")
        self._kernels = {
            name: RawKernel(name, library, entry)
            for name, entry in zip(name_expressions, entries, strict=True)
        }

    def get_function(self, name):
        return self._kernels[name]


class RawKernel:
    def __init__(self, name, library, entry):
        self.name, self._library, self._call = name, library, ctypes.c_void_p(entry.call)
        parameters = re.search(r"T = void\((.*)\)", entry.signature.decode())[1]
        self._parameters = [p.removeprefix("const ") for p in parameters.split(", ") if p]

    def __call__(self, grid, block, args):
        (n_block,), (n_thread,) = grid, block
        if not (0 < n_block < 2**31 and 0 < n_thread <= 1024 and n_thread % 32 == 0):
            raise KernelError(f"{self.name}: {n_block} blocks of {n_thread} threads")
        if len(args) != len(self._parameters):
            raise KernelError(
                f"{self.name} takes {len(self._parameters)} arguments, not {len(args)}"
            )
        streams.enqueue(lambda: self._run(n_block, n_thread, args))

    def _run(self, n_block, n_thread, args):
        words = (ctypes.c_uint64 * len(args))(*map(self._word, self._parameters, args))
        machine.launched.append(self.name)
        order = ctypes.c_uint64(machine.order)
        if error := self._library.launch(self._call, n_block, n_thread, words, order):
            raise KernelError(f"{self.name}: {error.decode()}")

    def _word(self, parameter, arg):
        """The 8 bytes that carry `arg`, provided that the kernel would read them as meant."""
        dtype = _DTYPES.get(parameter.removesuffix("*"))
        if not parameter.endswith("*"):
            scalar = {int: np.int64, float: np.float64}.get(type(arg), lambda same: same)(arg)
            if isinstance(scalar, np.generic) and scalar.dtype.name == dtype:
                return int.from_bytes(scalar.tobytes(), "little")
        elif isinstance(arg, ndarray):
            if not arg.flags.c_contiguous:
                raise KernelError(f"{self.name} would ignore the strides of its {parameter}")
            if parameter == "void*" or arg.dtype.name == dtype:
                return arg.data.ptr
        elif arg is None or (type(arg) is int and arg in machine.pinned):
            return arg or 0
        given = f"{type(arg).__name__} {getattr(arg, 'dtype', '')}".strip()
        raise KernelError(f"{self.name} takes {parameter}, but was given {given}")
