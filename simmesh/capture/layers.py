"""The names of a model's layers and of their tensors, the same whatever wraps the model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from simmesh.capture.frameworks import is_a, is_tensor, needs_gradient
from simmesh.tensor.nested import dotted, named_leaves

# Where DDP, torch.compile, FSDP, activation checkpointing and Paddle's DataParallel keep the model.
_WRAPPED = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_layers"}


def is_layer(value: Any) -> bool:
    return is_a(value, "torch.nn", "Module") or is_a(value, "paddle.nn", "Layer")


def named_layers(model: Any, name: str = "") -> list[tuple[str, Any]]:
    """Each layer once, outermost first. A wrapper has the name of the layer in it."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(name: str, layer: Any) -> None:
        if id(layer) in found:
            return
        found[id(layer)] = name, layer
        children = list(layer.named_children())
        for key, child in children:
            visit(name if key in _WRAPPED and len(children) == 1 else dotted(name, key), child)

    visit(name, model)
    return list(found.values())


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """`named_leaves`, which also looks into dataclasses."""
    for key, leaf in named_leaves(tree, name):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {f.name: getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)}
            yield from leaves(fields, key)
        else:
            yield key, leaf


def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The data among a call's arguments. What needs a gradient came from an earlier stage."""
    for key, leaf in leaves(dict(enumerate(args)) | kwargs):
        if is_tensor(leaf) and not needs_gradient(leaf):
            yield key, leaf
