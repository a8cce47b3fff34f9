"""PyLayer: a step whose backward pass is written by hand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from simmesh.comm.device import is_on_gpu
from simmesh.tensor import autograd
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.nested import map_leaves, named_leaves
from simmesh.tensor.tensor import Tensor, as_tensor, derive


class PyLayerContext:
    """What `forward` leaves for `backward`. Any attribute may be set on it."""

    def __init__(self) -> None:
        self._saved: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Any) -> None:
        self._saved = tensors

    def saved_tensor(self) -> tuple[Any, ...]:
        return self._saved

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self.non_differentiable = outputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, the gradient of an unused output is None, and not zeros."""
        self.materialize_grads = value


class PyLayer:
    """A step with a hand-written gradient, as in Paddle. Subclass it, and call `apply`.

    The static `forward(ctx, ...)` gets `apply`'s arguments. The static `backward(ctx, ...)` gets a
    gradient for each tensor that `forward` returned. It returns a gradient, or None, for each
    tensor that `forward` was given, and nothing for its other arguments. Neither is recorded on the
    tape, so both may call `sm.dist`'s collectives. `ctx.save_for_backward(...)` keeps tensors, and
    `ctx.saved_tensor()` gives them back.

    >>> class Reverse(sm.PyLayer):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         return x
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         return -grad
    >>> x = sm.to_tensor([1.0, 2.0], requires_grad=True)
    >>> Reverse.apply(x).sum().backward()
    >>> x.grad.numpy()
    array([-1., -1.])
    """

    @staticmethod
    def forward(ctx: PyLayerContext, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a PyLayer needs a static method forward(ctx, ...)")

    @staticmethod
    def backward(ctx: PyLayerContext, *grads: Any) -> Any:
        raise NotImplementedError("a PyLayer needs a static method backward(ctx, ...)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"a PyLayer is not called, but applied: {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and put `backward` on the tape."""
        ctx, inputs = PyLayerContext(), _tensors((args, kwargs))
        with autograd.no_grad():
            returned = map_leaves(_as_output, cls.forward(ctx, *args, **kwargs))
        outputs = _tensors(returned)
        values = [output.in_use() for output in outputs]
        derived = derive(values, inputs, partial(_backward, cls, ctx, inputs, values))
        results = (
            result.detach() if output in set(ctx.non_differentiable) else result
            for output, result in zip(outputs, derived, strict=True)
        )
        return map_leaves(lambda x: next(results) if isinstance(x, Tensor) else x, returned)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for _, leaf in named_leaves(tree) if isinstance(leaf, Tensor)]


def _as_output(leaf: Any) -> Any:
    """An array would drop off the tape unnoticed."""
    return as_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) or is_on_gpu(leaf) else leaf


def _backward(
    layer: type[PyLayer],
    ctx: PyLayerContext,
    inputs: Sequence[Tensor],
    outputs: Sequence[DistArray],
    *grads: DistArray | None,
) -> list[DistArray | None]:
    def given(grad: DistArray | None, output: DistArray) -> Tensor | None:
        if grad is None and ctx.materialize_grads:
            grad = output.holding(output.layout.reduced()).map(np.zeros_like)
        return None if grad is None else Tensor(grad)

    with autograd.no_grad():
        returned = layer.backward(ctx, *map(given, grads, outputs))
    found = [None if leaf is None else as_tensor(leaf) for _, leaf in named_leaves(returned)]
    name = f"{layer.__name__}.backward"
    if len(found) != len(inputs):
        raise ValueError(
            f"{name} returned {len(found)} gradient(s), but forward was given {len(inputs)} "
            "tensor(s). Return one gradient or None for each tensor, and none for other arguments"
        )
    results: list[DistArray | None] = []
    for n, (grad, x) in enumerate(zip(found, inputs, strict=True)):
        if grad is not None and grad.shape != x.shape:
            raise ValueError(
                f"{name} returned a gradient of shape {grad.shape} for tensor {n} of forward, "
                f"which has shape {x.shape}. Give it that shape: where forward gathers, backward "
                "must cut, and where forward broadcasts, sum"
            )
        results.append(None if grad is None else grad.astype(x.dtype).in_use())
    return results
