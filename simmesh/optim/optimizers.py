"""Optimizers. Each rank updates its own blocks, and replicas are updated once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from simmesh.comm.agreement import require_same_everywhere
from simmesh.comm.blocks import map_blocks
from simmesh.comm.device import Array
from simmesh.comm.reductions import is_narrow
from simmesh.optim.groups import Group, Parameters, by_parameter
from simmesh.optim.schedules import LRScheduler, current
from simmesh.tensor import context
from simmesh.tensor.autograd import no_grad
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.tensor import Tensor, as_tensor

Pairs = list[tuple[Tensor, Tensor]]
Clip = Callable[[Pairs], Pairs]


class Optimizer:
    """The base of the optimizers. A subclass writes `update`, with ops on global tensors.

    learning_rate: a number, or a schedule such as CosineAnnealingDecay.
    parameters: the tensors to update, such as `model.parameters()`. Or groups of them, as in
        `[{"params": biases, "weight_decay": 0}, {"params": others}]`. A group's "learning_rate"
        is a factor on the optimizer's, as in Paddle.
    grad_clip: such as ClipGradByGlobalNorm; it changes the gradients that a step uses.
    multi_precision: keep a float32 master copy of each 16-bit weight, so that updates too small
        to change it still add up.
    options: a subclass's own settings. They become attributes, and a group may set them too.

    >>> class Momentum(sm.optim.Optimizer):
    ...     def update(self, parameter, weight, grad):
    ...         state = self.state.setdefault(parameter, {})
    ...         state["speed"] = self.option(parameter, "momentum") * state.get("speed", 0) + grad
    ...         return weight - self.get_lr(parameter) * state["speed"]
    >>> w = sm.shard_tensor([1.0, 2.0], "dp=2", "S0", requires_grad=True)
    >>> optimizer = Momentum(0.5, [w], momentum=0.9)
    >>> w.sum().backward()
    >>> optimizer.step()
    >>> w.numpy()
    array([0.5, 1.5])
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Parameters = (),
        grad_clip: Clip | None = None,
        *,
        multi_precision: bool = False,
        **options: Any,
    ) -> None:
        self.learning_rate, self.grad_clip = learning_rate, grad_clip
        self.multi_precision = multi_precision
        vars(self).update(options)
        self._groups: dict[Tensor, Group] = by_parameter(parameters, options)
        self.parameters = list(self._groups)  # a tied parameter is updated once
        if not self.get_lr() >= 0:
            raise ValueError(f"the learning rate is {learning_rate}, but must be 0 or more")
        if context.current().rank is None:  # a rank's own parameters may differ
            loose = [p.value.blocks.arrays[0] for p in self.parameters if p.process_mesh is None]
            require_same_everywhere("the optimizer", loose)
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    def get_lr(self, parameter: Tensor | None = None) -> float:
        """The learning rate now: the optimizer's, or that of one parameter's group."""
        factor = 1 if parameter is None else self._groups[parameter].get("learning_rate", 1)
        return current(self.learning_rate) * float(factor)

    def option(self, parameter: Tensor, name: str) -> Any:
        """A setting as it is for one parameter: its group's, or else the optimizer's."""
        return self._groups[parameter].get(name, getattr(self, name))

    def step(self) -> None:
        """Update every parameter that has a gradient. The gradients are left unclipped."""
        trained = [p for p in self.parameters if p.requires_grad and p.grad is not None]
        pairs = [(p, as_tensor(p.grad)) for p in trained]  # a program may have put an array there
        with no_grad():
            for parameter, grad in self._clipped(pairs):
                stored, weight = parameter.value, self._weight(parameter)
                new = self.update(parameter, Tensor(weight), Tensor(_laid_out_as(weight, grad)))
                if not isinstance(new, Tensor) or new.shape != stored.shape:
                    raise ValueError(f"update must return the new value of {parameter}, not {new}")
                if self.multi_precision and is_narrow(stored.dtype):
                    new = Tensor(_laid_out_as(weight, new))
                    self.state.setdefault(parameter, {})["master_weight"] = new
                parameter.value = redistribute(new.value.astype(stored.dtype), stored.layout)

    def update(self, parameter: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        """The new weight. `weight` and `grad` are at least float32, and split as the state is."""
        raise NotImplementedError(f"{type(self).__name__} has no update method")

    def clear_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _clipped(self, pairs: Pairs) -> Pairs:
        """One norm spans all the groups that have no clip of their own."""
        by_clip: dict[int, tuple[Clip | None, Pairs]] = {}
        for pair in pairs:
            clip = self.option(pair[0], "grad_clip")
            by_clip.setdefault(id(clip), (clip, []))[1].append(pair)
        return [pair for clip, own in by_clip.values() for pair in (clip(own) if clip else own)]

    def _weight(self, parameter: Tensor) -> DistArray:
        stored = parameter.to_update()
        if not is_narrow(stored.dtype):
            return stored
        weight = stored.astype(np.dtype(np.float32))
        master = self.state.get(parameter, {}).get("master_weight")
        if master is None or not self.multi_precision:
            return weight

        def unless_overwritten(exact: Array, own: Array) -> Array:
            """`set_value` outdates the master, unless it changed the last bit alone."""
            is_near = np.nextafter(exact.astype(own.dtype), own) == own
            return np.where(is_near, exact, own.astype(exact.dtype))

        return _each(unless_overwritten, _laid_out_as(weight, master), stored)


def _laid_out_as(weight: DistArray, other: Tensor) -> DistArray:
    return redistribute(other.value, weight.layout).astype(weight.dtype).on_device(weight.on_gpu)


def _each(kernel: Callable[..., Array], *values: DistArray) -> DistArray:
    return values[0].holding(values[0].layout, map_blocks(kernel, *[v.blocks for v in values]))


class SGD(Optimizer):
    """`w <- w - learning_rate * (grad + weight_decay * w)`.

    `parameters`, `grad_clip` and `multi_precision` are as for Optimizer.
    """

    weight_decay: float

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Parameters = (),
        grad_clip: Clip | None = None,
        *,
        weight_decay: float | None = None,
        multi_precision: bool = False,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            grad_clip,
            multi_precision=multi_precision,
            weight_decay=weight_decay or 0.0,
        )

    def update(self, parameter: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        rate, decay = self.get_lr(parameter), float(self.option(parameter, "weight_decay") or 0)

        def descend(w: Array, g: Array) -> Array:
            step = -rate * (g + decay * w if decay else g)
            step += w  # in place, which saves an array the size of the weight
            return step

        return Tensor(_each(descend, weight.value, grad.value))


class AdamW(Optimizer):
    """`w <- w * (1 - lr * weight_decay) - lr * m_hat / (sqrt(v_hat) + epsilon)`, as in Paddle.

    learning_rate, parameters, grad_clip, multi_precision: as for Optimizer.
    beta1, beta2: how slowly the means m of the gradient and v of its square change.
    apply_decay_param_fun: given a parameter's `name`, such as "linear_0.bias" or
        "rms_norm_2.weight", it says whether that one decays.

    >>> w = sm.to_tensor([1.0], requires_grad=True)
    >>> optimizer = sm.optim.AdamW(0.1, [w], weight_decay=0)
    >>> (w * 5).sum().backward()
    >>> optimizer.step()
    >>> round(w.item(), 6)
    0.9
    """

    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Parameters = (),
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        grad_clip: Clip | None = None,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
    ) -> None:
        options = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "weight_decay": weight_decay}
        super().__init__(
            learning_rate, parameters, grad_clip, multi_precision=multi_precision, **options
        )
        self.apply_decay_param_fun = apply_decay_param_fun
        self._steps: dict[Tensor, int] = {}
        for beta1, beta2, epsilon, _ in map(self._options, self.parameters):
            if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and epsilon >= 0):
                raise ValueError(
                    f"beta1={beta1} and beta2={beta2} must lie in [0, 1), and epsilon={epsilon} "
                    "must be 0 or more"
                )

    def _options(self, parameter: Tensor) -> list[float]:
        names = ("beta1", "beta2", "epsilon", "weight_decay")
        return [float(self.option(parameter, name)) for name in names]

    def update(self, parameter: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        (beta1, beta2, epsilon, decay), rate = self._options(parameter), self.get_lr(parameter)
        if self.apply_decay_param_fun and not self.apply_decay_param_fun(parameter.name):
            decay = 0
        step = self._steps[parameter] = self._steps.get(parameter, 0) + 1
        state = self.state.setdefault(parameter, {})
        if "moment1" in state:
            mean, square = (_laid_out_as(weight.value, state[m]) for m in ("moment1", "moment2"))
        else:
            mean = square = weight.value.map(np.zeros_like)
        mean = _each(lambda m, g: beta1 * m + (1 - beta1) * g, mean, grad.value)
        square = _each(lambda v, g: beta2 * v + (1 - beta2) * g * g, square, grad.value)
        state["moment1"], state["moment2"] = Tensor(mean), Tensor(square)

        def descend(w: Array, m: Array, v: Array) -> Array:
            scale = np.sqrt(v / (1 - beta2**step)) + epsilon
            return w * (1 - rate * decay) - rate / (1 - beta1**step) * m / scale

        return Tensor(_each(descend, weight.value, mean, square))
