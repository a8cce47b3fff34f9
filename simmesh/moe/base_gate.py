"""BaseGate: what every gate has."""

from __future__ import annotations

import numpy as np

from simmesh.nn import Layer
from simmesh.tensor.tensor import Tensor


class BaseGate(Layer):
    """Subclass it and write `forward(x)`, which returns (weights, experts), each [..., topk].

    There are `num_expert * world_size` experts, which is `tot_expert`. An expert of -1 marks a
    dropped slot. `forward` may leave a balance loss with `set_loss`.

    >>> class RoundRobin(sm.moe.BaseGate):
    ...     def forward(self, x):
    ...         experts = np.arange(len(x))[:, None] % self.tot_expert
    ...         return np.ones(experts.shape, x.dtype), experts
    >>> layer = sm.moe.MoELayer(8, [sm.nn.Linear(8, 8), sm.nn.Linear(8, 8)], RoundRobin(2, 1))
    >>> layer(np.ones((6, 8), "float32")).shape
    (6, 8)
    """

    _results: tuple[str, ...] = ("loss",)

    def __init__(self, num_expert: int, world_size: int) -> None:
        for name, value in (("num_expert", num_expert), ("world_size", world_size)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} is {value!r}, but must be an integer of 1 or more")
        self.num_expert, self.world_size = int(num_expert), int(world_size)
        self.tot_expert = self.num_expert * self.world_size
        self.loss: Tensor | None = None

    def set_loss(self, loss: Tensor | None) -> None:
        self.loss = loss

    def get_loss(self, clear: bool = True) -> Tensor | None:
        """The balance loss of the last call. With `clear` it is then forgotten, as in Paddle."""
        loss = self.loss
        self.loss = None if clear else loss
        return loss
