"""Tensor: a DistArray that takes part in autograd, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.comm.device import Array, is_on_gpu
from simmesh.comm.reductions import is_float
from simmesh.layout import NO_MESH, Layout, Placements, ProcessMesh, Shape
from simmesh.layout.drawable import Drawable
from simmesh.tensor import autograd, context, numpy_functions
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute

Axis = int | Sequence[int] | None

_unnamed = count()


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        operands = (other, self) if reflected else (self, other)
        return getattr(elementwise, name)(*as_operands(*operands))  # type: ignore[no-any-return]

    return method


class Tensor(Drawable):
    """A global array, spread over a mesh. Make one with `shard_tensor` or `to_tensor`."""

    requires_grad = False
    grad: Tensor | None = None
    # The op that made this tensor. A leaf has none.
    node: autograd.Node | None = None
    output_index = 0
    # Whether backward leaves `.grad` on this tensor even though it is not a leaf.
    retains_grad = False
    # Whether gradient clipping counts and scales this parameter.
    need_clip = True
    # Whether it was made a parameter, and whether it has since been frozen by `stop_gradient`.
    was_parameter = stopped = False

    def __init__(self, value: DistArray) -> None:
        self.value = value

    @property
    def shape(self) -> Shape:
        return self.value.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.value.layout.shape)

    @property
    def size(self) -> int:
        return self.value.layout.size

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def device(self) -> str:
        return "cuda" if self.value.on_gpu else "cpu"

    @property
    def process_mesh(self) -> ProcessMesh | None:
        """None for a tensor that counts as Replicate on whichever mesh it meets."""
        return None if self.value.mesh is NO_MESH else self.value.mesh

    @property
    def placements(self) -> Placements:
        return Placements(self.value.layout.placements)

    @cached_property
    def name(self) -> str:
        """Its own, and lasting. A layer names its parameters, as in "linear_0.bias"."""
        return f"tensor_{next(_unnamed)}"

    def __repr__(self) -> str:
        notes = ", cuda" * self.value.on_gpu + ", requires_grad" * self.requires_grad
        return f"Tensor({self.value}{notes})"

    # Looking at a tensor is collective: every process must do it.

    def numpy(self) -> np.ndarray:
        """The global array, on every process."""
        return self.value.numpy()

    def locals(self) -> dict[int, np.ndarray]:
        """`{rank: block}` for every rank of the mesh, on every process. Blocks are read-only."""
        return self.value.locals()

    def item(self) -> Any:
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.requires_grad and context.current().grad_enabled:
            raise TypeError(f"NumPy would lose the gradient of {self}: use sm's ops, or .numpy()")
        return np.asarray(numpy_functions.as_numpy(self.value), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return numpy_functions.call(function, args, kwargs)

    # Autograd.

    @property
    def stop_gradient(self) -> bool:
        """Paddle's `not requires_grad`. A parameter that is stopped is still a parameter."""
        return not self.requires_grad

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        if not stop and not is_float(self.dtype):
            raise ValueError(f"only real floats have gradients, not {self.dtype}: cast the data")
        self.was_parameter = self.is_parameter
        self.stopped, self.requires_grad = bool(stop), not stop

    @property
    def is_parameter(self) -> bool:
        """Whether this is a leaf that is trained, or was until it was frozen."""
        return self.node is None and (self.requires_grad or self.was_parameter)

    def come_from(self, node: autograd.Node, output_index: int = 0) -> None:
        self.requires_grad, self.node, self.output_index = True, node, output_index

    @property
    def layout(self) -> Layout:
        """The layout of `in_use()`."""
        return self.value.layout

    def in_use(self) -> DistArray:
        """The value as ops see it."""
        return self.value

    def detach(self) -> Tensor:
        return Tensor(self.in_use())

    def backward(self, gradient: Any = None) -> None:
        """Add this tensor's gradient to `.grad` of every leaf. A scalar needs no `gradient`."""
        for leaf, grad in self.leaf_gradients(gradient).items():
            leaf.accumulate_grad(grad)

    def leaf_gradients(self, gradient: Any = None) -> dict[Tensor, DistArray]:
        """The backward pass alone: each leaf's gradient, with its reductions still pending."""
        if not self.requires_grad:
            raise ValueError(f"{self} depends on no tensor with requires_grad=True")
        if gradient is None and self.size != 1:
            raise ValueError(f"backward() of {self} needs a gradient of that shape, or a .sum()")
        given = np.ones(self.shape, self.dtype) if gradient is None else gradient
        seed = as_tensor(given).value.astype(self.dtype)
        if seed.shape != self.shape:
            raise ValueError(f"the gradient has shape {seed.shape}, but the tensor is {self}")
        if seed.mesh != self.value.mesh:
            seed = redistribute(seed, self.value.layout.reduced())
        with autograd.no_grad():
            return autograd.backpropagate([(self, seed)])

    def reduce_grad(self, grad: DistArray) -> DistArray:
        """A gradient of this tensor, laid out as `.grad` is: with no reduction pending."""
        return redistribute(grad, self.value.layout.reduced().met_on(grad.mesh))

    def to_update(self) -> DistArray:
        """The value as an optimizer sees it: each rank updates its own block of this."""
        return redistribute(self.value, self.value.layout.reduced())

    def accumulate_grad(self, grad: DistArray) -> None:
        grad = self.reduce_grad(grad)
        if self.grad is not None:
            grad = autograd.add_gradients(grad, self.grad.value)
        self.grad = Tensor(grad)

    def set_value(self, value: Any) -> None:
        """Give this tensor another global array. It keeps its layout, dtype and identity."""
        new = as_tensor(value).value
        if new.shape != self.shape:
            raise ValueError(f"cannot give {self} a value of shape {new.shape}")
        new = redistribute(new, self.value.layout)
        self.value = new.astype(self.dtype).on_device(self.value.on_gpu)

    # Ops, spelled as in NumPy.

    __array_ufunc__ = None  # makes `array + tensor` come here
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
    __lt__, __le__ = _operator("LESS"), _operator("LESS_EQUAL")
    __gt__, __ge__ = _operator("LESS", True), _operator("LESS_EQUAL", True)
    __eq__, __ne__ = _operator("EQUAL"), _operator("NOT_EQUAL")  # type: ignore[assignment]

    def __pow__(self, exponent: Any) -> Tensor:
        return elementwise.power(self, exponent)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return elementwise.NEGATIVE(self)

    def __abs__(self) -> Tensor:
        return elementwise.ABS(self)

    def __invert__(self) -> Tensor:
        return elementwise.INVERT(self)

    def __matmul__(self, other: Any) -> Tensor:
        return products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return products.matmul(other, self)

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.index(self, key)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def astype(self, dtype: DTypeLike) -> Tensor:
        wanted = as_dtype(dtype)
        return self if wanted == self.dtype else elementwise.CAST(self, dtype=wanted)

    def sum(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return reducing.sum(self, axis, keepdims)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return reducing.mean(self, axis, keepdims)

    def max(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return reducing.extreme(reducing.MAX, self, axis, keepdims)

    def min(self, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return reducing.extreme(reducing.MIN, self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return reducing.argmax(self, axis, keepdims)

    def reshape(self, *shape: Any) -> Tensor:
        return shaping.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, first: int, second: int) -> Tensor:
        return shaping.swapaxes(self, first, second)

    def squeeze(self, axis: Axis = None) -> Tensor:
        return shaping.squeeze(self, axis)

    @property
    def T(self) -> Tensor:
        return self.transpose()


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """A NumPy dtype. The name "bfloat16" works without importing ml_dtypes first."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401
    return np.dtype(dtype)


def as_array(data: Any) -> Array:
    """A NumPy or CuPy array of numbers. It may be the caller's own, so copy it to keep it."""
    array = data if is_on_gpu(data) else np.asarray(data)
    if array.dtype.kind not in "biufc" and not is_float(array.dtype):
        raise ValueError(f"a tensor holds numbers or booleans, not data of dtype {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def as_tensor(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data
    return Tensor(DistArray.without_mesh(as_array(data).copy()))


def as_operands(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    """Two tensors. As in NumPy, a Python number takes the other's dtype if it is of that kind."""
    if type(first) in (int, float, complex) and type(second) not in (int, float, complex):
        return as_operands(second, first)[::-1]
    first = as_tensor(first)
    if type(second) in (int, float, complex):
        keeps = is_float(first.dtype) and not isinstance(second, complex)
        try:
            second = np.array(second, first.dtype if keeps else np.result_type(first.dtype, second))
        except OverflowError:
            second = np.array(second)
    return first, as_tensor(second)


def derive(
    values: Sequence[DistArray], parents: Sequence[Tensor], backward: autograd.Backward
) -> list[Tensor]:
    """The results of a step that is not an op, recorded with its own `backward`."""
    results = [Tensor(value) for value in values]
    if context.current().grad_enabled and any(parent.requires_grad for parent in parents):
        # A stand-in takes no gradient, whatever becomes of its tensor's `stop_gradient`.
        tracked = [parent if parent.requires_grad else Tensor(parent.value) for parent in parents]
        node = autograd.Node(tracked, backward, len(results))
        for n, result in enumerate(results):
            if is_float(result.dtype):
                result.come_from(node, n)
    return results


# The ops are written in terms of Tensor, and its methods in terms of them.
from simmesh.tensor.ops import elementwise, indexing, products, reducing, shaping  # noqa: E402
