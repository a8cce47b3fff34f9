"""Scenario: what `sm.verify` trains."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from simmesh.layout import ProcessMesh
from simmesh.optim.optimizers import Optimizer
from simmesh.tensor import Tensor


@dataclass
class Scenario:
    """A training job: `optimizer` takes one step on `model` for each of the `batches`.

    loss: `loss(model, batch)` is a scalar Tensor. `verify` may call it several times a step on the
        reference, and puts back what each call changed.
    micro_batches, weight, batch_loss: as in `sm.accumulate_gradients`.
    after_step: `after_step(model)` follows each step of the optimizer, to update buffers.
    export: `export(name, tensor)` gives the name and the form under which a dump stores a tensor.
    export_all: does so for the whole dict, where tensors are to be joined or repeated.

    >>> model = sm.nn.Linear(2, 2)
    >>> optimizer = sm.optim.SGD(0.1, model.parameters())
    >>> job = sm.Scenario(model, optimizer, [np.ones((4, 2))], lambda net, x: net(x).mean())
    >>> job.micro_batches
    1
    """

    model: Any
    optimizer: Optimizer
    batches: Iterable[Any]
    loss: Callable[[Any, Any], Tensor]
    micro_batches: int = 1
    weight: Callable[[Any], float] | None = None
    export: Callable[[str, Tensor], tuple[str, Tensor]] | None = None
    after_step: Callable[[Any], None] | None = None
    batch_loss: Callable[[Any], Tensor] | None = None
    export_all: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None


Build = Callable[[ProcessMesh], Scenario]
