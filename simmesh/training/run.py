"""One of the two runs: it trains a scenario, and keeps what each step computed."""

from __future__ import annotations

import random as python_random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from simmesh.comm.failures import together
from simmesh.comm.processes import ProcessError
from simmesh.comm.reductions import is_float
from simmesh.layout import ProcessMesh
from simmesh.nn import Layer
from simmesh.optim import LRScheduler
from simmesh.optim.optimizers import Optimizer
from simmesh.parallel.data import pending_gradients
from simmesh.tensor import Tensor, context
from simmesh.tensor.context import Interceptor
from simmesh.tensor.default_mesh import get_mesh, set_mesh
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.nested import dotted, map_leaves
from simmesh.tensor.tensor import as_dtype
from simmesh.training.report import bytes_by_rank
from simmesh.training.scenario import Scenario
from simmesh.training.snapshot import Snapshot
from simmesh.training.watching import OUTPUT, Passes, Update, offer_look, watching

__all__ = ["OUTPUT", "Run"]


class Run:
    """A scenario with random streams and a default mesh of its own, so that two can take turns."""

    def __init__(
        self, build: Callable[[], Scenario], seed: int, dtype: str | None, device: str
    ) -> None:
        self._stream, self._dtype, self._on_gpu = context.Stream(seed), dtype, device == "cuda"
        seeded = np.random.RandomState(seed).get_state(), python_random.Random(seed).getstate()
        self._globals: list[Any] = [*seeded, get_mesh()]
        with self._its_turn():
            self.scenario = scenario = build()
        if not isinstance(scenario, Scenario) or not isinstance(scenario.optimizer, Optimizer):
            raise ValueError(
                "build(mesh) must return sm.Scenario(model, optimizer, batches, loss), with an "
                f"optimizer from sm.optim, not {scenario!r}"
            )
        model = scenario.model if isinstance(scenario.model, Layer) else Layer()
        self.layers = model.named_sublayers(include_self=True)
        tensors = model.to(dtype=dtype, device="cuda" if self._on_gpu else None).named_tensors()
        self.parameters = {name: tensor for name, tensor in tensors.items() if tensor.is_parameter}
        named = set(self.parameters.values())
        for index, parameter in enumerate(scenario.optimizer.parameters):
            if parameter not in named:
                self.parameters[f"parameters.{index}"] = parameter
                parameter.value = self._converted(parameter).value
        self._buffers = tensors.keys() - self.parameters.keys()
        self._buffer_owners = [
            (prefix, layer)
            for prefix, layer in (self.layers if self._buffers else [])
            if any(dotted(prefix, key) in self._buffers for key, _ in layer.members())
        ]
        self.clear_grad()

    @contextmanager
    def _its_turn(self, *interceptors: Interceptor) -> Iterator[None]:
        """NumPy's and Python's global generators are seeded too: scenarios tend to use them."""

        def swap() -> None:
            outer = np.random.get_state(), python_random.getstate(), get_mesh()  # noqa: NPY002
            np.random.set_state(self._globals[0])  # noqa: NPY002
            python_random.setstate(self._globals[1])
            set_mesh(self._globals[2])
            self._globals[:] = outer

        swap()
        try:
            on_look = partial(offer_look, interceptors) if interceptors else None
            with context.using(stream=self._stream, interceptors=interceptors, on_look=on_look):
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
        with self._its_turn():
            source = cycle(self.scenario.batches) if repeat else iter(self.scenario.batches)
        while True:
            with self._its_turn():
                batch = next(source, self)
            if batch is self:
                return
            yield map_leaves(self._converted, batch) if self._dtype or self._on_gpu else batch

    def buffers(self) -> dict[str, Tensor]:
        """Those that the model was built with, as they are now: a forward pass may replace one."""
        return {
            name: member
            for prefix, layer in self._buffer_owners
            for key, member in layer.members()
            if (name := dotted(prefix, key)) in self._buffers and isinstance(member, Tensor)
        }

    def buffer_values(self) -> dict[str, DistArray]:
        return {name: buffer.value for name, buffer in self.buffers().items()}

    def _changed_since(self, before: dict[str, DistArray]) -> dict[str, DistArray]:
        now = self.buffer_values().items()
        return {name: value for name, value in now if value is not before.get(name)}

    def snapshot(self) -> Snapshot:
        """All that a step may change, but for the place in the batches."""
        job = {name: part for name, part in vars(self.scenario).items() if name != "batches"}
        return Snapshot(job, self._stream, self._globals)

    def passes(self, batch: Any, *interceptors: Interceptor) -> Passes:
        """Forward and backward. An error is kept in the result, on every process alike."""
        passes, job, before = Passes(), self.scenario, self.buffer_values()

        def loss(model: Any, micro_batch: Any) -> Tensor:
            passes.made.clear()
            return job.loss(model, micro_batch)

        try:
            with together("a pass"), watching(self.layers, passes), self._its_turn(*interceptors):
                passes.loss, pending = pending_gradients(
                    job.model, batch, loss, job.micro_batches, job.weight, job.batch_loss
                )
                for leaf in list(pending):
                    leaf.accumulate_grad(pending.pop(leaf))
                    assert leaf.grad is not None
                    passes.gradients[leaf] = leaf.grad.value
        except ProcessError:
            raise
        except Exception as error:
            passes.error = error
        passes.buffers = self._changed_since(before)
        return passes

    def rehearse(self, batch: Any, start: Snapshot | None = None) -> Passes:
        """The passes from `start`, with all that they change put back."""
        now = self.snapshot()
        (start or now).restore()
        passes = self.passes(batch)
        now.restore()
        return passes

    def update(self, *interceptors: Interceptor, keep_clipped: bool) -> Update:
        job, before, clipped = self.scenario, self.buffer_values(), {}
        optimizer, update = job.optimizer, job.optimizer.update

        def keeping(parameter: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
            clipped[parameter] = grad.value
            return update(parameter, weight, grad)

        with self._its_turn(*interceptors):
            with _replacing(optimizer, "update", keeping) if keep_clipped else nullcontext():
                optimizer.step()
            if job.after_step:
                job.after_step(job.model)
        if isinstance(optimizer.learning_rate, LRScheduler):
            optimizer.learning_rate.step()
        weights = {parameter: parameter.value for parameter in self.parameters.values()}
        norm = getattr(optimizer.grad_clip, "norm", None)
        return Update(weights, self._changed_since(before), clipped, norm, self.master_values())

    def masters(self) -> dict[Tensor, Tensor]:
        states = self.scenario.optimizer.state.items()
        return {p: state["master_weight"] for p, state in states if "master_weight" in state}

    def master_values(self) -> dict[Tensor, DistArray]:
        return {parameter: master.value for parameter, master in self.masters().items()}

    def held(self) -> dict[str, list[Tensor]]:
        """What the ranks store between steps."""
        parameters, states = list(self.parameters.values()), self.scenario.optimizer.state.values()
        return {
            "parameters": parameters,
            "gradients": [p.grad for p in parameters if p.grad is not None],
            "optimizer": [tensor for state in states for tensor in state.values()],
        }

    def memory(self, mesh: ProcessMesh) -> dict[str, dict[int, int]]:
        return {kind: bytes_by_rank(tensors, mesh) for kind, tensors in self.held().items()}

    def clear_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None


@contextmanager
def _replacing(owner: object, method: str, stand_in: object) -> Iterator[None]:
    setattr(owner, method, stand_in)
    try:
        yield
    finally:
        delattr(owner, method)
