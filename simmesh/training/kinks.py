"""A ReLU's kink turns the rounding of its input into a whole term of the gradient."""

from __future__ import annotations

from typing import Any

from simmesh.tensor import Tensor
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.elementwise import RELU


class Kinks:
    """An interceptor that keeps each ReLU's input. While `straight`, their slope is 1/2."""

    def __init__(self) -> None:
        self.inputs: list[DistArray] = []
        self.straight = False

    def __call__(self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
        result = op(*operands, **settings)
        if op is RELU:
            self.inputs.append(operands[0].value)
            if node := result.node:
                kinked = node.backward
                node.backward = lambda grad: [grad.times(0.5)] if self.straight else kinked(grad)
        return result
