"""A stand-in for `cupy.ndarray`: NumPy inside, and outside only what CuPy allows.

Where CuPy lets a mistake pass, this raises: an index array out of bounds, say, which CuPy wraps
round, or setting `flags.writeable`, which it ignores. Denormals are kept, though CuPy flushes them.
"""

import ctypes
import operator
from collections import namedtuple

import numpy as np

from tests.kernels.harness import rules, streams
from tests.kernels.harness.rules import API

Flags = namedtuple("Flags", "c_contiguous f_contiguous owndata")


class MemoryPointer(namedtuple("MemoryPointer", "ptr device_id")):
    def copy_from_device_async(self, src, size):
        streams.enqueue(lambda: ctypes.memmove(self.ptr, src.ptr, size))


class Device:
    """There are two, so that tests can mix them up."""

    current = 0
    mem_info = 2**30, 2**30  # bytes free, and in all

    def __init__(self, device=None):
        self.id = Device.current if device is None else int(device)

    def __enter__(self):
        self._before, Device.current = Device.current, self.id
        return self

    def __exit__(self, *exception):
        Device.current = self._before

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def use(self):
        Device.current = self.id

    def synchronize(self):
        streams.wait()


class ndarray:
    __slots__ = ("__weakref__", "_host", "device")
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host):
        rules.check_dtype(host)
        self._host, self.device = host, Device()

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if ufunc.__name__ not in API or any(isinstance(x, tuple) for x in inputs):
            return NotImplemented
        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return call(name, function, args, kwargs) if name in API else NotImplemented

    def __getattr__(self, name):
        if f"ndarray.{name}" not in API or name == "flat":
            raise AttributeError(f"'ndarray' object has no attribute '{name}'")
        found = getattr(self._host, name)
        if not callable(found):
            return to_device(found)
        method = getattr(np.ndarray, name)
        return lambda *args, **kwargs: call(f"ndarray.{name}", method, (self, *args), kwargs)

    @property
    def flags(self):
        return Flags(*(getattr(self._host.flags, name) for name in Flags._fields))

    @property
    def data(self):
        return MemoryPointer(self._host.ctypes.data, self.device.id)

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__

    def get(self, stream=None, order="C", out=None, blocking=True):
        streams.wait("get")
        if out is None:
            return self._host.copy(order)
        out[...] = self._host
        return out

    def set(self, arr, stream=None):
        streams.not_in_a_graph("a copy from the host")
        if type(arr) is not np.ndarray or (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError("set takes a NumPy array of the same shape and dtype")
        self._host[...] = arr

    def __getitem__(self, index):
        streams.not_in_a_graph("indexing")
        index = _host_index(index)
        found = self._host[index]
        if isinstance(found, np.generic):  # CuPy has no scalars: this is a view of one element
            found = self._host[(*index, ...) if isinstance(index, tuple) else (index, ...)]
        return ndarray(found)

    def __setitem__(self, index, value):
        streams.not_in_a_graph("indexing")
        if isinstance(value, list | tuple):
            raise TypeError("a sequence cannot be assigned to a device array")
        self._host[_host_index(index)] = to_host(value)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __reduce__(self):
        return ndarray, (self.get(),)

    def __repr__(self):
        return repr(self._host)

    def __str__(self):
        return str(self._host)

    def __format__(self, spec):
        return format(self._host, spec)


def _add_operators():
    def read(convert):
        return lambda self: convert(self.get())

    def apply(op, reflected=False):
        def method(self, *other):
            if other and getattr(other[0], "__array_ufunc__", True) is None:
                return NotImplemented
            if other and not _is_operand(other[0]) and not isinstance(other[0], np.ndarray):
                return NotImplemented
            operands = (*other, self) if reflected else (self, *other)
            result = _compute(op.__name__, op, to_host(operands), {})
            return self if result is self._host else to_device(result)

        return method

    for convert in (bool, int, float, complex):
        setattr(ndarray, f"__{convert.__name__}__", read(convert))
    for name in ["lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert"]:
        setattr(ndarray, f"__{name}__", apply(getattr(operator, name)))
    arithmetic = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    for name in [*arithmetic, "and", "or", "xor", "lshift", "rshift"]:
        op = getattr(operator, f"__{name}__")
        setattr(ndarray, f"__{name}__", apply(op))
        setattr(ndarray, f"__r{name}__", apply(op, reflected=True))
        setattr(ndarray, f"__i{name}__", apply(getattr(operator, f"__i{name}__")))
    ndarray.__divmod__ = apply(divmod)


_add_operators()


def to_host(value, allow_host=False):
    """`value` with each device array replaced by the NumPy array inside it."""
    if isinstance(value, ndarray):
        return value._host
    if type(value) in (list, tuple):
        return type(value)(to_host(item, allow_host) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value


def to_device(value):
    """`value` with each NumPy array or scalar replaced by a device array."""
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    if isinstance(value, list | tuple):
        items = map(to_device, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def call(name, function, args, kwargs):
    """Call a NumPy function or method on the terms of CuPy's one called `name`."""
    short = name.removeprefix("ndarray.")
    if short in rules.ON_METADATA:
        return function(*to_host(args, allow_host=True), **kwargs)
    allow_host = short in rules.FROM_HOST_DATA | rules.WITH_HOST_INDICES
    host_args = to_host(args, allow_host)
    host_kwargs = {key: to_host(value, allow_host) for key, value in kwargs.items()}
    rules.check_call(name, host_args, host_kwargs, [_holds_device_array(arg) for arg in args])
    if short in ("item", "tolist", "tobytes"):
        return function(args[0].get(), *args[1:], **kwargs)
    result = _compute(short, function, host_args, host_kwargs)
    if args and isinstance(args[0], ndarray) and result is host_args[0]:
        return args[0]
    if short in rules.FROM_HOST_DATA and not isinstance(args[0], ndarray):
        result = result.copy("K")  # the device never shares the host's memory
    if short in ("empty", "empty_like"):
        result.ravel("K").view(np.uint8)[:] = 0xFE  # hugely negative, as an int or as a float
    return to_device(np.asarray(result) if type(result) in (bool, int) else result)


def call_ufunc(ufunc, method, inputs, kwargs):
    if method in ("at", "reduceat"):
        operands = (to_host(inputs[0]), *to_host(inputs[1:], allow_host=True))
    elif all(map(_is_operand, inputs)):
        operands = to_host(inputs)
    else:
        raise TypeError(f"Unsupported type among {[type(value) for value in inputs]}")
    rules.check_ufunc(ufunc, method, operands, kwargs)
    host_kwargs = {key: to_host(value) for key, value in kwargs.items()}
    result = _compute(ufunc.__name__, getattr(ufunc, method), operands, host_kwargs)
    out = kwargs.get("out")
    return to_device(result) if out is None else out[0] if type(out) is tuple else out


def _compute(name, function, args, kwargs):
    return streams.computed(name, lambda: rules.compute(name, function, args, kwargs), args[:1])


def _host_index(index):
    """Unlike other arguments, an index may be a NumPy array, and a slice may end on the device."""
    if isinstance(index, tuple):
        return tuple(map(_host_index, index))
    if isinstance(index, slice):
        return slice(*to_host((index.start, index.stop, index.step), allow_host=True))
    return to_host(index, allow_host=True)


def _is_operand(value):
    return isinstance(value, ndarray | np.generic | bool | int | float | complex)


def _holds_device_array(value):
    if type(value) in (list, tuple):
        return bool(value) and all(map(_holds_device_array, value))
    return isinstance(value, ndarray)
