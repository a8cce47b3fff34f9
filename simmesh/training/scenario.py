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
    """A training job: one step on each batch, where `loss(model, batch)` is a scalar Tensor.

    `micro_batches` and `weight` are as in `sm.accumulate_gradients`. `export(name, tensor)` gives
    the name and the form under which a dump stores a tensor.
    """

    model: Any
    optimizer: Optimizer
    batches: Iterable[Any]
    loss: Callable[[Any, Any], Tensor]
    micro_batches: int = 1
    weight: Callable[[Any], float] | None = None
    export: Callable[[str, Tensor], tuple[str, Tensor]] | None = None


Build = Callable[[ProcessMesh], Scenario]
