"""What has no form for tensors: NumPy's own code runs on gathered arrays, and that is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.layout import Layout
from simmesh.tensor import context
from simmesh.tensor.nested import map_leaves, named_leaves
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor

Function = Callable[..., Any]


def by_gathering(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function` of whole arrays. What it writes into one of them is written into its tensor."""
    tensors = tensors_in((args, kwargs))
    require_no_gradient_lost(function, tensors, kwargs.get("out", ()))  # before it is written
    arrays = {tensor: _gathered(tensor) for tensor in tensors}
    before = {tensor: array.tobytes() for tensor, array in arrays.items()}
    result = on_arrays(function, arrays.__getitem__, args, kwargs)
    require_no_gradient_lost(function, tensors, result)
    for tensor, array in arrays.items():
        if array.tobytes() != before[tensor]:
            if not isinstance(tensor, WritableTensor):
                raise tensor.read_only()
            tensor.set_value(array)
    return result


def _gathered(x: Tensor) -> np.ndarray:
    return Tensor(redistribute(x.value, Layout.replicated(x.value.mesh, x.shape))).numpy()


def on_arrays(
    function: Function, as_array: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    args, kwargs = map_leaves(lambda x: as_array(x) if isinstance(x, Tensor) else x, (args, kwargs))
    return function(*args, **kwargs)


def tensors_in(tree: Any) -> list[Tensor]:
    return list(dict.fromkeys(leaf for _, leaf in named_leaves(tree) if isinstance(leaf, Tensor)))


def require_no_gradient_lost(function: Function, tensors: list[Tensor], result: Any) -> None:
    needing = [tensor for tensor in tensors if tensor.requires_grad]
    if needing and context.current().grad_enabled and not _is_discrete(result):
        raise TypeError(
            f"NumPy would lose the gradient of {needing[0]}: {function.__name__} has none here, or "
            "none with these arguments. Compose it from other functions, or use .detach()"
        )


def _is_discrete(result: Any) -> bool:
    """Integers, booleans and text have no gradient to lose."""
    return all(
        leaf.dtype.kind in "biuSU" if hasattr(leaf, "dtype") else isinstance(leaf, int | str)
        for _, leaf in named_leaves(result)
    )


def _in_place(function: Function) -> Callable[[Tensor, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        result = function(self, other)
        fits = result.shape == self.shape and np.can_cast(result.dtype, self.dtype, "same_kind")
        if self.requires_grad or result.requires_grad or not fits:
            return result
        self.value = result.astype(self.dtype).value
        return self

    return method


class WritableTensor(Tensor):
    """A new array from NumPy, such as `np.zeros_like(x)`, which programs go on to fill in.

    The tape cannot follow a write, so a tensor that is on it is never one of these. Nor is what
    NumPy would give as a view, since a write to that would not reach the original.
    """

    def __setitem__(self, key: Any, value: Any) -> None:
        by_gathering(operator.setitem, (self, key, value), {})

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self.set_value(np.sort(self, *args, **kwargs))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        return super().astype(dtype, copy=copy)

    def __pos__(self) -> Tensor:
        return self.copy()

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__, __ixor__ = _in_place(operator.pow), _in_place(operator.xor)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
