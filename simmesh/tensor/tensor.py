"""Tensor: a DistArray that takes part in autograd. Its operators are in methods.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from simmesh.comm.device import Array, is_on_gpu
from simmesh.comm.processes import process_index
from simmesh.comm.reductions import is_float
from simmesh.comm.transport import look_at_all
from simmesh.layout import NO_MESH, Layout, LayoutError, Placements, ProcessMesh, Shape
from simmesh.layout.drawable import Drawable
from simmesh.tensor import autograd, context
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.methods import ArrayMethods
from simmesh.tensor.redistribute import redistribute

_unnamed = count()


class Tensor(ArrayMethods, Drawable):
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
        on_look: Callable[[DistArray], DistArray] | None = context.current().on_look
        return (on_look(self.value) if on_look else self.value).numpy()

    def locals(self) -> dict[int, np.ndarray]:
        """`{rank: block}` for every rank of the mesh, on every process. Blocks are read-only."""
        return self.value.locals()

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()

    def _local_value(self) -> Tensor:
        """Paddle's name for one's own block. It has no mesh, and no gradient flows back.

        It is that of the running rank in a rank program. Elsewhere it is that of the rank
        `process_index()`, or of the mesh's first if that is not in it.
        """
        position, blocks = self._own_position(), self.value.blocks
        if self.process_mesh and not context.current().rank:
            (blocks,) = look_at_all(("_local_value() of", self.value), [blocks])
        return Tensor(DistArray.without_mesh(blocks.at(position)))

    @property
    def _local_shape(self) -> list[int]:
        return list(self.value.layout.shape_at(self._own_position()))

    def _own_position(self) -> int:
        rank, positions = context.current().rank, self.value.mesh.positions
        if rank and self.process_mesh and rank.number not in positions:
            raise LayoutError(f"rank {rank.number} holds no block of {self}")
        return positions.get(rank.number if rank else process_index(), 0)

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d tensor of integers is an index, not {self}")
        return int(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.requires_grad and context.current().grad_enabled:
            raise TypeError(f"NumPy would lose the gradient of {self}: use sm's ops, or .numpy()")
        return np.asarray(self.numpy(), dtype)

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
        if rank := context.current().rank:
            rank.own([self])
        new = as_tensor(value).value
        if new.shape != self.shape:
            raise ValueError(f"cannot give {self} a value of shape {new.shape}")
        new = redistribute(new, self.value.layout)
        self.value = new.astype(self.dtype).on_device(self.value.on_gpu)


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """A NumPy dtype. The name "bfloat16" works without importing ml_dtypes first."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401
    return np.dtype(dtype)


class NotNumbers(ValueError):
    """Data that no tensor can hold, such as text."""


def as_array(data: Any) -> Array:
    """A NumPy or CuPy array of numbers. It may be the caller's own, so copy it to keep it."""
    array = data if is_on_gpu(data) else np.asarray(data)
    if array.dtype.kind not in "biufc" and not is_float(array.dtype):
        raise NotNumbers(f"a tensor holds numbers or booleans, not data of dtype {array.dtype}")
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
