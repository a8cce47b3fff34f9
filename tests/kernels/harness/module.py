"""`cupy`, a module to install in place of the real one. It has no `fft` or `fuse`."""

import ctypes
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.kernels.harness import streams
from tests.kernels.harness.device_array import Device, call, call_ufunc, ndarray, to_device
from tests.kernels.harness.raw import RawModule, machine
from tests.kernels.harness.rules import API


class _Ufunc:
    def __init__(self, ufunc):
        self._ufunc, self.__name__ = ufunc, ufunc.__name__

    def __call__(self, *inputs, **kwargs):
        return call_ufunc(self._ufunc, "__call__", inputs, kwargs)

    def __getattr__(self, method):
        getattr(self._ufunc, method)  # raises if NumPy has no such method either
        return lambda *inputs, **kwargs: call_ufunc(self._ufunc, method, inputs, kwargs)


def _counterpart(name, original):
    if isinstance(original, np.ufunc):
        return _Ufunc(original)
    if isinstance(original, type) or not callable(original):
        return original
    return lambda *args, **kwargs: call(name, original, args, kwargs)


def _asnumpy(a, stream=None, order="C"):
    return a.get(order=order) if isinstance(a, ndarray) else np.asarray(a, order=order)


def _get_array_module(*args):
    return cupy if any(isinstance(arg, ndarray) for arg in args) else np


def _default_rng(seed):
    rng = np.random.default_rng(seed)

    def drawing(name):
        return lambda *args, **kwargs: to_device(getattr(rng, name)(*args, **kwargs))

    return SimpleNamespace(**{n: drawing(n) for n in ("integers", "random", "standard_normal")})


def _alloc_pinned_memory(size):
    memory = type("PinnedMemoryPointer", (ctypes.c_char * size,), {})()
    memory.ptr = ctypes.addressof(memory)
    machine.pinned.add(memory.ptr)
    return memory


cupy = ModuleType("cupy")
cupy.__spec__ = ModuleSpec("cupy", loader=None)
cupy.linalg = SimpleNamespace()
for _name in API:
    _prefix, _, _short = _name.rpartition(".")
    _ours, _theirs = (cupy.linalg, np.linalg) if _prefix == "linalg" else (cupy, np)
    if _prefix != "ndarray" and hasattr(_theirs, _short):
        setattr(_ours, _short, _counterpart(_name, getattr(_theirs, _short)))

vars(cupy).update(
    __version__="14.2.0",
    ndarray=ndarray,
    RawModule=RawModule,
    asnumpy=_asnumpy,
    get_array_module=_get_array_module,
    get_default_memory_pool=streams.MemoryPool,
    is_available=lambda: True,
    random=SimpleNamespace(default_rng=_default_rng),
    cuda=SimpleNamespace(
        Device=Device,
        alloc_pinned_memory=_alloc_pinned_memory,
        Event=streams.Event,
        MemoryPool=streams.MemoryPool,
        Stream=streams.Stream,
        get_current_stream=streams.Stream,
        get_elapsed_time=streams.get_elapsed_time,
        using_allocator=streams.using_allocator,
        is_available=lambda: True,
        runtime=SimpleNamespace(
            CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
            getDevice=lambda: Device.current,
            getDeviceProperties=lambda device: {"name": b"the CPU harness"},
            getDeviceCount=lambda: 2,
        ),
    ),
)
