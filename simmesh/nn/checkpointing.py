"""Activation checkpointing: keep a layer's input, and run it again for the backward pass."""

from __future__ import annotations

from dataclasses import replace

from simmesh.nn.layer import Layer
from simmesh.tensor import autograd, context, random
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.tensor import Tensor, derive


def recompute(layer: Layer, x: Tensor) -> Tensor:
    """`layer(x)`, keeping none of its activations. The second run draws the same random numbers."""
    stream, parameters = random.forked(), layer.parameters()
    with autograd.no_grad():
        value = layer(x).value

    def backward(grad: DistArray) -> list[DistArray | None]:
        again = Tensor(x.value)
        again.requires_grad = x.requires_grad
        with context.using(grad_enabled=True, stream=replace(stream)):
            output = layer(again)
        found = autograd.backpropagate([(output, grad)] if output.requires_grad else [])
        grads = [found.pop(leaf, None) for leaf in (again, *parameters)]
        if found:
            raise ValueError(
                f"{type(layer).__name__} is recomputed, but uses {next(iter(found))}, which is "
                "not one of its parameters: make it an attribute of the layer"
            )
        return grads

    return derive([value], [x, *parameters], backward)[0]
