"""Optimizers. Each rank updates its own blocks, and replicas are updated once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from simmesh.comm.agreement import require_same_everywhere
from simmesh.comm.blocks import map_blocks
from simmesh.comm.device import Array
from simmesh.comm.reductions import is_narrow
from simmesh.optim.schedules import LinearWarmup
from simmesh.tensor.autograd import no_grad
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor

Pairs = list[tuple[Tensor, Tensor]]
Clip = Callable[[Pairs], Pairs]


class Optimizer:
    """What all optimizers share. A subclass writes `update`."""

    def __init__(
        self,
        learning_rate: float | LinearWarmup,
        parameters: Iterable[Tensor],
        grad_clip: Clip | None = None,
    ) -> None:
        self.learning_rate, self.grad_clip = learning_rate, grad_clip
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for parameter in given:
            if not isinstance(parameter, Tensor) or not parameter.requires_grad or parameter.node:
                raise ValueError(
                    f"cannot optimize {parameter!r}: a parameter is a tensor made with "
                    "requires_grad=True, not the result of an op or of sm.reshard"
                )
        if not given:
            raise ValueError("the optimizer got no parameters")
        if not self.get_lr() >= 0:
            raise ValueError(f"the learning rate is {learning_rate}, but must be 0 or more")
        self.parameters = list(dict.fromkeys(given))  # a tied parameter is updated once
        loose = [p.value.blocks.arrays[0] for p in self.parameters if p.process_mesh is None]
        require_same_everywhere("the optimizer", loose)
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    def get_lr(self) -> float:
        rate = self.learning_rate
        return float(rate.get_lr() if isinstance(rate, LinearWarmup) else rate)

    def step(self) -> None:
        """Update every parameter that has a gradient. The gradients are left unclipped."""
        pairs = [(p, p.grad) for p in self.parameters if p.grad is not None]
        if self.grad_clip is not None and pairs:
            with no_grad():
                pairs = self.grad_clip(pairs)
        for parameter, grad in pairs:
            stored = parameter.value
            dtype = np.dtype(np.float32) if is_narrow(stored.dtype) else stored.dtype
            weight = parameter.to_update().astype(dtype)
            gradient = redistribute(grad.value, weight.layout)
            gradient = gradient.astype(dtype).on_device(stored.on_gpu)
            updated = self.update(parameter, weight, gradient).astype(stored.dtype)
            parameter.value = redistribute(updated, stored.layout)

    def update(self, parameter: Tensor, weight: DistArray, grad: DistArray) -> DistArray:
        """The new weight. Both arguments are laid out as the parameter's state is."""
        raise NotImplementedError

    def clear_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _each(kernel: Callable[..., Array], *values: DistArray) -> DistArray:
    return values[0].holding(values[0].layout, map_blocks(kernel, *[v.blocks for v in values]))


class SGD(Optimizer):
    """`w <- w - learning_rate * grad`.

    learning_rate: a number, or a schedule such as LinearWarmup.
    parameters: the tensors to update, such as `model.parameters()`.
    grad_clip: such as ClipGradByGlobalNorm; it changes the gradients that a step uses.
    """

    def update(self, parameter: Tensor, weight: DistArray, grad: DistArray) -> DistArray:
        rate = self.get_lr()
        return _each(lambda w, g: w - rate * g, weight, grad)


class AdamW(Optimizer):
    """`w <- w * (1 - lr * weight_decay) - lr * m_hat / (sqrt(v_hat) + epsilon)`, as in Paddle.

    learning_rate, parameters, grad_clip: as for SGD.
    beta1, beta2: how slowly the means m of the gradient and v of its square change.

    >>> w = sm.to_tensor([1.0], requires_grad=True)
    >>> optimizer = sm.optim.AdamW(0.1, [w], weight_decay=0)
    >>> (w * 5).sum().backward()
    >>> optimizer.step()
    >>> round(w.item(), 6)
    0.9
    """

    def __init__(
        self,
        learning_rate: float | LinearWarmup,
        parameters: Iterable[Tensor],
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        grad_clip: Clip | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, grad_clip)
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and epsilon >= 0):
            raise ValueError(
                f"beta1={beta1} and beta2={beta2} must lie in [0, 1), and epsilon={epsilon} "
                "must be 0 or more"
            )
        self.beta1, self.beta2 = float(beta1), float(beta2)
        self.epsilon, self.weight_decay = float(epsilon), float(weight_decay)
        self._steps: dict[Tensor, int] = {}

    def update(self, parameter: Tensor, weight: DistArray, grad: DistArray) -> DistArray:
        beta1, beta2, rate = self.beta1, self.beta2, self.get_lr()
        step = self._steps[parameter] = self._steps.get(parameter, 0) + 1
        if parameter in self.state:
            kept = (redistribute(t.value, weight.layout) for t in self.state[parameter].values())
            mean, square = (value.astype(weight.dtype).on_device(weight.on_gpu) for value in kept)
        else:
            mean = square = weight.map(np.zeros_like)
        mean = _each(lambda m, g: beta1 * m + (1 - beta1) * g, mean, grad)
        square = _each(lambda v, g: beta2 * v + (1 - beta2) * g * g, square, grad)
        self.state[parameter] = {"moment1": Tensor(mean), "moment2": Tensor(square)}

        def descend(w: Array, m: Array, v: Array) -> Array:
            scale = np.sqrt(v / (1 - beta2**step)) + self.epsilon
            return w * (1 - rate * self.weight_decay) - rate / (1 - beta1**step) * m / scale

        return _each(descend, weight, mean, square)
