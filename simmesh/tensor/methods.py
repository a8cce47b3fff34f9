"""The operators and methods that a Tensor shares with a NumPy array."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

# The ops are written in terms of Tensor, so its methods can look them up only when they are called.
from simmesh.tensor import ops

if TYPE_CHECKING:
    from simmesh.tensor.dispatch import Op
    from simmesh.tensor.tensor import Tensor

Axis = int | Sequence[int] | None


@cache
def _numpy_api() -> ModuleType:
    """It is imported on first use, which keeps the start short."""
    return import_module("simmesh.tensor.numpy_api")


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        op: Op = getattr(ops.elementwise, name)
        operands = (other, self) if reflected else (self, other)
        if isinstance(other, ArrayMethods):
            return op(*operands)
        # Setting `__array_ufunc__` to None is how a class asks to have its own operator called.
        if other is None or isinstance(other, str) or getattr(other, "__array_ufunc__", 0) is None:
            return NotImplemented  # type: ignore[no-any-return]
        return ops.elementwise.binary(op, *operands)

    return method


def _numpys(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """`x.var(...)` for `np.var(x, ...)`."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    method.__doc__ = f"`np.{function.__name__}` of this tensor."
    return method


def _reduction(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """As `_numpys`, but `keepdims` may also come straight after `axis`."""
    name = function.__name__

    def method(self: Tensor, axis: Axis = None, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], int | np.bool_):
            kwargs["keepdims"], args = bool(args[0]), args[1:]
        if args or len(kwargs) > ("keepdims" in kwargs):  # any other option
            return self.__array_function__(function, (), (self, axis, *args), kwargs)
        return getattr(ops.reducing, name)(self, axis, kwargs.get("keepdims", False))

    method.__doc__ = f"`np.{function.__name__}` of this tensor."
    return method


class ArrayMethods:
    """None of them changes the tensor."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _numpy_api().call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _numpy_api().call(function, args, kwargs)

    __hash__ = object.__hash__

    __add__, __radd__ = _operator("ADD"), _operator("ADD", True)
    __sub__, __rsub__ = _operator("SUBTRACT"), _operator("SUBTRACT", True)
    __mul__, __rmul__ = _operator("MULTIPLY"), _operator("MULTIPLY", True)
    __truediv__, __rtruediv__ = _operator("DIVIDE"), _operator("DIVIDE", True)
    __floordiv__, __rfloordiv__ = _operator("FLOOR_DIVIDE"), _operator("FLOOR_DIVIDE", True)
    __mod__, __rmod__ = _operator("REMAINDER"), _operator("REMAINDER", True)
    __rpow__ = _operator("POWER", True)
    __and__, __rand__ = _operator("AND"), _operator("AND", True)
    __or__, __ror__ = _operator("OR"), _operator("OR", True)
    __xor__, __rxor__ = _operator("XOR"), _operator("XOR", True)
    __lshift__, __rlshift__ = _operator("LEFT_SHIFT"), _operator("LEFT_SHIFT", True)
    __rshift__, __rrshift__ = _operator("RIGHT_SHIFT"), _operator("RIGHT_SHIFT", True)
    __lt__, __le__ = _operator("LESS"), _operator("LESS_EQUAL")
    __gt__, __ge__ = _operator("LESS", True), _operator("LESS_EQUAL", True)
    __eq__, __ne__ = _operator("EQUAL"), _operator("NOT_EQUAL")  # type: ignore[assignment]

    def __divmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __pow__(self: Any, exponent: Any) -> Tensor:
        return ops.elementwise.power(self, exponent)

    def __pos__(self: Any) -> Tensor:
        return self  # type: ignore[no-any-return]

    def __neg__(self: Any) -> Tensor:
        return ops.elementwise.NEGATIVE(self)

    def __abs__(self: Any) -> Tensor:
        return ops.elementwise.ABS(self)

    def __invert__(self: Any) -> Tensor:
        return ops.elementwise.INVERT(self)

    def __matmul__(self, other: Any) -> Tensor:
        return ops.products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return ops.products.matmul(other, self)

    def __getitem__(self: Any, key: Any) -> Tensor:
        return ops.indexing.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise self.read_only()

    def sort(self, *args: Any, **kwargs: Any) -> None:
        raise self.read_only()

    def read_only(self) -> TypeError:
        return TypeError(
            f"{self} cannot be changed in place: compute a new tensor, as np.where and np.sort "
            "do, or write into its .detach().copy()"
        )

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __len__(self: Any) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    sum, mean, argmax = _reduction(np.sum), _reduction(np.mean), _reduction(np.argmax)
    max, min = _reduction(np.max), _reduction(np.min)
    prod, var, std, argmin = _numpys(np.prod), _numpys(np.var), _numpys(np.std), _numpys(np.argmin)
    any, all = _numpys(np.any), _numpys(np.all)
    cumsum, cumprod = _numpys(np.cumsum), _numpys(np.cumprod)
    argsort, nonzero = _numpys(np.argsort), _numpys(np.nonzero)
    take, repeat = _numpys(np.take), _numpys(np.repeat)
    searchsorted, argpartition = _numpys(np.searchsorted), _numpys(np.argpartition)
    dot, diagonal, trace = _numpys(np.dot), _numpys(np.diagonal), _numpys(np.trace)
    clip, round, copy = _numpys(np.clip), _numpys(np.round), _numpys(np.copy)
    ravel = flatten = _numpys(np.ravel)

    def astype(self: Any, dtype: DTypeLike, *, copy: bool = False) -> Tensor:
        cast = ops.elementwise.cast(self, dtype)
        return cast.copy() if copy and cast is self else cast

    def conj(self: Any) -> Tensor:
        conjugate: Tensor = np.conjugate(self) if self.dtype.kind == "c" else self
        return conjugate

    def reshape(self: Any, *shape: Any, order: str = "C") -> Tensor:
        return ops.shaping.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self: Any, *axes: Any) -> Tensor:
        return ops.shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self: Any, first: int, second: int) -> Tensor:
        return ops.shaping.swapaxes(self, first, second)

    def squeeze(self, axis: Axis = None) -> Tensor:
        return ops.shaping.squeeze(self, axis)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def itemsize(self: Any) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        return int(self.size * self.itemsize)

    mT = property(_numpys(np.matrix_transpose))
    real, imag = property(_numpys(np.real)), property(_numpys(np.imag))
