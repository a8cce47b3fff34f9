"""The tape, and the backward pass over it.

A gradient is the true gradient of the global array, in whatever layout it happens to arrive.
So a reshard that an op makes on its own needs no node: to the maths it is the identity.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from simmesh.comm.blocks import map_blocks
from simmesh.layout import NO_MESH, Layout, P, Partial, R
from simmesh.tensor import context
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute

if TYPE_CHECKING:
    from simmesh.tensor.tensor import Tensor

# From each output's gradient (None if it has none) to each parent's.
Backward = Callable[..., Sequence[DistArray | None]]

clock = count()


class Node:
    """One step of the forward pass."""

    __slots__ = ("backward", "n_outputs", "parents", "time")

    def __init__(self, parents: Sequence[Tensor], backward: Backward, n_outputs: int = 1) -> None:
        self.parents, self.backward, self.n_outputs = parents, backward, n_outputs
        self.time = next(clock)

    def __deepcopy__(self, memo: object) -> Node:
        return self  # a copy of a layer does not copy the tape of its last call


@contextmanager
def no_grad() -> Iterator[None]:
    """Ops in the block are not recorded, so their results need no gradient."""
    with context.using(grad_enabled=False):
        yield


@contextmanager
def enable_grad() -> Iterator[None]:
    """Ops in the block are recorded, even under `no_grad` or in a PyLayer's backward."""
    with context.using(grad_enabled=True):
        yield


def backpropagate(seeds: Iterable[tuple[Tensor, DistArray]]) -> dict[Tensor, DistArray]:
    """The gradient of every leaf that the seeds reach, in the order in which it was reached."""
    # A tensor without a mesh may be used on several, so its gradient is summed on each first.
    totals: dict[Tensor, list[DistArray]] = {}
    outputs: dict[Node, list[Tensor]] = {}
    latest_first: list[tuple[int, Node]] = []

    def deliver(tensor: Tensor, grad: DistArray) -> None:
        grad = grad.on_device(tensor.value.on_gpu)
        if tensor in totals:
            return _add_on_its_mesh(totals[tensor], grad)
        totals[tensor] = [grad]
        if node := tensor.node:
            if node not in outputs:
                heapq.heappush(latest_first, (-node.time, node))
            outputs.setdefault(node, []).append(tensor)

    for tensor, grad in seeds:
        deliver(tensor, grad)
    while latest_first:
        _, node = heapq.heappop(latest_first)
        grads: list[DistArray | None] = [None] * node.n_outputs
        for tensor in outputs.pop(node):
            by_mesh = totals.pop(tensor)
            has_mesh = tensor.value.layout.mesh is not NO_MESH
            grads[tensor.output_index] = total = by_mesh[0] if has_mesh else _off_mesh(by_mesh)
            if tensor.retains_grad:
                tensor.grad = type(tensor)(total)
        for parent, found in zip(node.parents, node.backward(*grads), strict=True):
            if found is not None and _takes_gradient(parent):
                deliver(parent, found)
    if rank := context.current().rank:
        rank.own(totals)
    return {leaf: sums[0] if len(sums) == 1 else _off_mesh(sums) for leaf, sums in totals.items()}


def leaves_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The leaves that a backward pass from `tensors` would give a gradient."""
    leaves: dict[Tensor, None] = {}
    stack, seen = [t for t in tensors if t.requires_grad], set()
    while stack:
        tensor = stack.pop()
        if tensor.node is None:
            leaves[tensor] = None
        elif tensor.node not in seen:
            seen.add(tensor.node)
            stack += [parent for parent in tensor.node.parents if _takes_gradient(parent)]
    return list(leaves)


def _takes_gradient(parent: Tensor) -> bool:
    """As in Paddle, to stop a result's gradient does not cut the uses that are already recorded."""
    return parent.requires_grad or parent.node is not None


def add_gradients(first: DistArray, second: DistArray) -> DistArray:
    """The sum of two gradients of one tensor. A pending reduction stays pending where it can."""
    if first.layout != second.layout:
        if first.mesh != second.mesh:
            return _off_mesh([first, second])
        common = _common_layout(first.layout, second.layout)
        first, second = redistribute(first, common), redistribute(second, common)
    return first.holding(first.layout, map_blocks(np.add, first.blocks, second.blocks))


def _common_layout(first: Layout, second: Layout) -> Layout:
    if not any(first.splits):
        first, second = second, first
    common = first
    for dim, (mine, other) in enumerate(zip(first.placements, second.placements, strict=True)):
        if mine == R and other == P:
            common = common.placing(dim, P)
        elif isinstance(mine, Partial) and mine != P:
            common = common.placing(dim, R)
    return common


def _add_on_its_mesh(sums: list[DistArray], grad: DistArray) -> None:
    for n, other in enumerate(sums):
        if other.mesh == grad.mesh:
            sums[n] = add_gradients(other, grad)
            return
    sums.append(grad)


def _off_mesh(sums: Sequence[DistArray]) -> DistArray:
    nowhere = Layout(NO_MESH, (), sums[0].shape)
    total = redistribute(sums[0], nowhere)
    for grad in sums[1:]:
        total = add_gradients(total, redistribute(grad, nowhere))
    return total
