"""What a run's forward and backward pass computed, and the hooks that find it out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simmesh.comm.blocks import Spread
from simmesh.comm.processes import world
from simmesh.comm.reductions import is_float
from simmesh.moe import MoELayer, Routing
from simmesh.nn import Layer
from simmesh.tensor import Tensor, context
from simmesh.tensor.context import Interceptor
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.nested import dotted, named_leaves

OUTPUT = "output"  # the name of the whole model's
_TAKEN = ("", "loss", OUTPUT)


class _Look(Op):
    """Reading floats into NumPy, where any choice may be made by them. It is no op of the job."""

    def __post_init__(self) -> None:
        pass

    def __call__(self, *operands: Tensor, **settings: Any) -> Tensor:
        return super().__call__(*operands) if context.current().interceptors else operands[0]


LOOK = _Look("look", np.asarray, (), "...->...", branch=np.asarray)


def offer_look(interceptors: Sequence[Interceptor], value: DistArray) -> DistArray:
    """What `.numpy()` is to show, once the interceptors have had their say."""
    if not is_float(value.dtype):
        return value
    with context.using(interceptors=tuple(interceptors), on_look=None):
        return LOOK(Tensor(value)).value


class Output(NamedTuple):
    layer: str
    name: str
    call: int  # how many of this name the micro-batch had made before
    tensor: Tensor


@dataclass
class LayerCall:
    layer: str
    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)


@dataclass
class Passes:
    """One step's forward and backward pass. If it raised, this is how far it got."""

    outputs: list[Output] = field(default_factory=list)  # as they were finished
    calls: list[LayerCall] = field(default_factory=list)  # as they were started
    routing: dict[str, list[Routing]] = field(default_factory=dict)
    loss: Tensor | None = None
    gradients: dict[Tensor, DistArray] = field(default_factory=dict)  # as backward reached them
    buffers: dict[str, DistArray] = field(default_factory=dict)  # those that it changed
    error: Exception | None = None
    made: Counter[str] = field(default_factory=Counter)  # outputs of the current micro-batch


class Update(NamedTuple):
    """What a step of the optimizer left behind."""

    weights: dict[Tensor, DistArray]
    buffers: dict[str, DistArray]  # those that it changed
    clipped: dict[Tensor, DistArray]  # the gradients that it used
    clip_norm: Tensor | None
    masters: dict[Tensor, DistArray]  # the float32 copies that it keeps of 16-bit weights


class Census:
    """An interceptor that notes the dtypes of all results, and which ranks they differ between."""

    def __init__(self) -> None:
        self.dtypes: set[np.dtype] = set()
        self.spreads: set[Spread] = set()

    def __call__(self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
        result = op(*operands, **settings)
        if op is LOOK:
            return result
        if operands and operands[0].dtype.kind not in "biu":  # a mask made float has no rounding
            self.dtypes.add(result.dtype)
        self.spreads.add(result.value.blocks.spread)
        return result

    def count(self, others: Iterable[Tensor]) -> None:
        self.spreads.update(tensor.value.blocks.spread for tensor in others)


@contextmanager
def watching(layers: Sequence[tuple[str, Layer]], passes: Passes) -> Iterator[None]:
    """Keep the layers' calls and outputs in `passes`."""
    open_calls: list[LayerCall] = []

    def enter(name: str, layer: Layer, args: tuple[Any, ...]) -> None:
        if not world().inside_rank:
            open_calls.append(LayerCall(name, [t for _, t in _retained(args, "")]))
            passes.calls.append(open_calls[-1])

    def leave(name: str, layer: Layer, args: tuple[Any, ...], output: Any) -> None:
        if world().inside_rank:
            return
        found = _retained(output, dotted(name, OUTPUT) if name in _TAKEN else name)
        open_calls.pop().outputs = [tensor for _, tensor in found]
        for key, tensor in found:
            passes.outputs.append(Output(name, key, passes.made[key], tensor))
            passes.made[key] += 1
        if isinstance(layer, MoELayer) and layer.routing:
            passes.routing.setdefault(name, []).append(layer.routing)

    # The order of an expert's rows depends on the mesh, so its outputs are judged combined.
    moes = [layer for _, layer in layers if isinstance(layer, MoELayer)]
    in_experts = {id(part) for moe in moes for part in moe.experts.sublayers()}
    with ExitStack() as undo:
        for name, layer in layers:
            if id(layer) not in in_experts:
                undo.callback(layer.register_forward_pre_hook(partial(enter, name)).remove)
                undo.callback(layer.register_forward_post_hook(partial(leave, name)).remove)
        yield


def _retained(tree: Any, name: str) -> list[tuple[str, Tensor]]:
    """The tensors in a layer's arguments or output, set to keep their gradients."""
    found = [(key, leaf) for key, leaf in named_leaves(tree, name) if isinstance(leaf, Tensor)]
    for _, tensor in found:
        tensor.retains_grad = tensor.node is not None
    return found
