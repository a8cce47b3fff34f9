"""One of the two runs: it trains a scenario, and keeps what each step computed."""

from __future__ import annotations

import random as python_random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from simmesh.comm.device import to_host
from simmesh.comm.processes import world
from simmesh.comm.reductions import is_float
from simmesh.formats.precision import precision_of
from simmesh.layout import ProcessMesh
from simmesh.moe import MoELayer, NaiveGate, Routing
from simmesh.moe.kernels import BASIS
from simmesh.nn import Layer
from simmesh.optim import LinearWarmup
from simmesh.optim.optimizers import Optimizer
from simmesh.parallel.data import Loss, pending_gradients
from simmesh.tensor import Tensor, context
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.nested import dotted, map_leaves, named_leaves
from simmesh.tensor.tensor import as_dtype
from simmesh.training.kinks import Kinks
from simmesh.training.report import bytes_by_rank
from simmesh.training.scenario import Scenario

OUTPUT = "output"  # the name of the whole model's
_TAKEN = ("", "loss", OUTPUT)

Referee = Callable[[str, NaiveGate, Tensor], Tensor]


@dataclass
class LayerCall:
    layer: str
    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)


@dataclass
class StepResult:
    """What one forward and backward pass computed."""

    batch: Any
    # (layer, name, tensor), as they were finished
    outputs: list[tuple[str, str, Tensor]] = field(default_factory=list)
    calls: list[LayerCall] = field(default_factory=list)  # as they were started
    routing: dict[str, list[Routing]] = field(default_factory=dict)
    backward_order: list[Tensor] = field(default_factory=list)
    kinks: Kinks = field(default_factory=Kinks)
    tapes: list[Tensor] = field(default_factory=list)  # each micro-batch's loss
    loss: Tensor = field(init=False)

    def has_relus(self) -> bool:
        return any(world().allgather(("the count of ReLUs",), bool(self.kinks.inputs)))

    def share_of_relus_in_doubt(self) -> float:
        """The largest share, in any one ReLU call, of inputs that are within rounding of zero."""
        shares = [0.0]
        for value in self.kinks.inputs:
            for block in value.blocks.arrays if is_float(value.dtype) else []:
                sizes = np.abs(to_host(block), dtype=np.float64)
                rounding = 8 * precision_of(value.dtype).eps * sizes.sum() / max(sizes.size, 1)
                # A rare zero is a sum that cancelled. Many are padding, which is zero in both runs.
                zeros = np.count_nonzero(sizes == 0)
                in_doubt = np.count_nonzero(sizes < rounding) - zeros * (zeros > sizes.size / 1e4)
                shares.append(in_doubt / max(sizes.size, 1))
        return float(max(world().allgather(("the count of ReLUs near zero",), max(shares))))


class Run:
    """A scenario with random streams of its own, so that two can take turns."""

    def __init__(
        self, build: Callable[[], Scenario], seed: int, dtype: str | None, device: str
    ) -> None:
        self._stream, self._dtype, self._on_gpu = context.Stream(seed), dtype, device == "cuda"
        self._states: Any = (
            np.random.RandomState(seed).get_state(),
            python_random.Random(seed).getstate(),
        )
        with self._own_randomness():
            self.scenario = scenario = build()
        if not isinstance(scenario, Scenario) or not isinstance(scenario.optimizer, Optimizer):
            raise ValueError(
                "build(mesh) must return sm.Scenario(model, optimizer, batches, loss), with an "
                f"optimizer from sm.optim, not {scenario!r}"
            )
        model = scenario.model if isinstance(scenario.model, Layer) else Layer()
        self.parameters = dict(model.named_parameters())
        named = set(self.parameters.values())
        for index, parameter in enumerate(scenario.optimizer.parameters):
            if parameter not in named:
                self.parameters[f"parameters.{index}"] = parameter
        for parameter in self.parameters.values():
            parameter.value, parameter.grad = self._converted(parameter).value, None
        self.layers = model.named_sublayers(include_self=True)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """NumPy's and Python's global generators are seeded too: scenarios tend to use them."""

        def swap() -> None:
            outer = np.random.get_state(), python_random.getstate()  # noqa: NPY002
            np.random.set_state(self._states[0])  # noqa: NPY002
            python_random.setstate(self._states[1])
            self._states = outer

        swap()
        try:
            with context.using(stream=self._stream):
                yield
        finally:
            swap()

    def _converted(self, leaf: Any) -> Any:
        cast = self._dtype is not None and hasattr(leaf, "dtype") and is_float(leaf.dtype)
        dtype = as_dtype(self._dtype) if self._dtype and cast else None
        if not isinstance(leaf, Tensor):
            return leaf.astype(dtype) if cast else leaf
        value = leaf.value if dtype is None else leaf.value.astype(dtype)
        value = value.on_device(self._on_gpu or value.on_gpu)
        if value is leaf.value:
            return leaf
        converted = Tensor(value)
        converted.requires_grad = leaf.requires_grad
        return converted

    def batches(self, repeat: bool) -> Iterator[Any]:
        with self._own_randomness():
            source = cycle(self.scenario.batches) if repeat else iter(self.scenario.batches)
        while True:
            with self._own_randomness():
                batch = next(source, self)
            if batch is self:
                return
            yield map_leaves(self._converted, batch) if self._dtype or self._on_gpu else batch

    def forward_backward(self, batch: Any, referee: Referee | None = None) -> StepResult:
        step, scenario = StepResult(batch), self.scenario

        def loss(model: Any, micro_batch: Any) -> Tensor:
            step.tapes.append(scenario.loss(model, micro_batch))
            return step.tapes[-1]

        with self._watching(step, referee):
            step.loss, gradients = self._gradients(batch, loss)
        step.backward_order = list(gradients)
        for leaf in step.backward_order:
            leaf.accumulate_grad(gradients.pop(leaf))
        if all(parameter.grad is None for parameter in scenario.optimizer.parameters):
            raise ValueError(
                "the loss depends on none of the optimizer's parameters. If the model's were "
                "replaced by sm.shard_tensor, make the optimizer after that"
            )
        return step

    def straight_gradients(self, step: StepResult) -> dict[Tensor, Tensor]:
        """The step's backward pass once more, with ReLUs that cannot switch. `.grad` stays."""
        tapes = iter(step.tapes)
        step.kinks.straight = True
        _, gradients = self._gradients(step.batch, lambda *_: next(tapes))
        return {leaf: Tensor(gradient) for leaf, gradient in gradients.items()}

    def _gradients(self, batch: Any, loss: Loss) -> tuple[Tensor, dict[Tensor, DistArray]]:
        job = self.scenario
        with self._own_randomness():
            return pending_gradients(
                job.model, batch, loss, job.micro_batches, job.weight, job.batch_loss
            )

    def update(self) -> None:
        optimizer = self.scenario.optimizer
        with self._own_randomness():
            optimizer.step()
            if self.scenario.after_step:
                self.scenario.after_step(self.scenario.model)
        if isinstance(optimizer.learning_rate, LinearWarmup):
            optimizer.learning_rate.step()

    @property
    def clip_norm(self) -> Tensor | None:
        return getattr(self.scenario.optimizer.grad_clip, "norm", None)

    def memory(self, mesh: ProcessMesh) -> dict[str, dict[int, int]]:
        parameters, states = self.parameters.values(), self.scenario.optimizer.state.values()
        return {
            "parameters": bytes_by_rank(parameters, mesh),
            "gradients": bytes_by_rank((p.grad for p in parameters if p.grad is not None), mesh),
            "optimizer": bytes_by_rank((t for state in states for t in state.values()), mesh),
        }

    def clear_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @contextmanager
    def _watching(self, step: StepResult, referee: Referee | None) -> Iterator[None]:
        open_calls: list[LayerCall] = []

        def enter(name: str, layer: Layer, args: tuple[Any, ...]) -> None:
            if not world().inside_rank:
                open_calls.append(LayerCall(name, [t for _, t in _retained(args, "")]))
                step.calls.append(open_calls[-1])

        def leave(name: str, layer: Layer, args: tuple[Any, ...], output: Any) -> None:
            if world().inside_rank:
                return
            found = _retained(output, dotted(name, OUTPUT) if name in _TAKEN else name)
            open_calls.pop().outputs = [tensor for _, tensor in found]
            step.outputs += [(name, key, tensor) for key, tensor in found]
            if isinstance(layer, MoELayer) and layer.routing:
                step.routing.setdefault(name, []).append(layer.routing)

        def decide(op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
            scores = op(*operands, **settings)
            if op is not BASIS or world().inside_rank:
                return scores
            gate = context.current().scopes[-1].owner
            if not isinstance(gate, NaiveGate) or gate not in gates:
                return scores
            step.outputs.append((gates[gate], dotted(gates[gate], "scores"), scores))
            return referee(gates[gate], gate, scores) if referee else scores

        gates: dict[NaiveGate, str] = {}
        # The order of an expert's rows depends on the mesh, so its outputs are judged combined.
        moes = [layer for _, layer in self.layers if isinstance(layer, MoELayer)]
        in_experts = {id(part) for moe in moes for part in moe.experts.sublayers()}
        with ExitStack() as undo:
            undo.enter_context(context.using(interceptors=(step.kinks, decide)))
            for name, layer in self.layers:
                if id(layer) in in_experts:
                    continue
                undo.callback(layer.register_forward_pre_hook(partial(enter, name)).remove)
                undo.callback(layer.register_forward_post_hook(partial(leave, name)).remove)
                if isinstance(layer, NaiveGate):
                    gates[layer] = name
            yield


def _retained(tree: Any, name: str) -> list[tuple[str, Tensor]]:
    """The tensors in a layer's arguments or output, set to keep their gradients."""
    found = [(key, leaf) for key, leaf in named_leaves(tree, name) if isinstance(leaf, Tensor)]
    for _, tensor in found:
        tensor.retains_grad = tensor.node is not None
    return found
