"""The one way in which a block reaches another rank. Collectives are written on top of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from simmesh.comm.blocks import Blocks, Spread, held_whole
from simmesh.comm.device import Array, is_on_gpu, to_gpu, to_host
from simmesh.comm.processes import Call, world

T = TypeVar("T")

# The block at a position, and a function that cuts out the part that is needed (None: all).
Want = tuple[int, Callable[[Array], Array] | None]


def c_order(array: Array) -> Array:
    """Strides decide the order of a later sum, so they must not show whether a block travelled."""
    return array.ravel().reshape(array.shape)


def fetch(
    call: Call, blocks: Blocks, wants: Sequence[Sequence[Want]], everyone: bool = False
) -> list[Array]:
    """Bring each process `p` the parts `wants[p]`, and return this process's, in that order.

    Only processes with a part to pass hear from each other, unless `everyone` is to.
    """
    spread, here = blocks.spread, blocks.spread.world
    arrays, slots, block_at = blocks.arrays, spread.slots, spread.block_at
    home = spread.process_of

    def cut(position: int, part: Callable[[Array], Array] | None) -> Array:
        block = arrays[slots[block_at[position]]]
        return block if part is None else part(block)

    if here.size == 1:
        here.require_outside_rank(call)
        return [cut(position, part) for position, part in wants[0]]
    outbox = [
        [_pack(cut(*want)) for want in theirs if home[want[0]] == here.index]
        if process != here.index
        else []
        for process, theirs in enumerate(wants)
    ]
    partners = {home[position] for position, _ in wants[here.index]} - {here.index}
    partners |= {process for process, parcel in enumerate(outbox) if parcel}
    parcels = here.exchange(call, outbox, None if everyone else partners)
    inbox = [map(_unpack, parcel) for parcel in parcels]
    return [
        cut(position, part) if home[position] == here.index else next(inbox[home[position]])
        for position, part in wants[here.index]
    ]


def _pack(array: Array) -> tuple[np.ndarray, bool]:
    return c_order(to_host(array)), is_on_gpu(array)


def _unpack(parcel: tuple[np.ndarray, bool]) -> Array:
    array, was_on_gpu = parcel
    return to_gpu(array) if was_on_gpu else array


def look(call: Call, blocks: Blocks, positions: Sequence[int]) -> list[Array]:
    """The blocks at `positions`, on every process. Looking is not part of the simulated job."""
    if not blocks.spread.mesh.ndim:
        return blocks.arrays * len(positions)
    spread = blocks.spread
    if spread.world.size == 1:
        spread.world.require_outside_rank(call)
        return [blocks.at(position) for position in positions]
    lacking = [[p for p in positions if spread.block_at[p] not in held] for held in spread.held_by]
    wants: list[list[Want]] = [[(position, None) for position in theirs] for theirs in lacking]
    # A value is about to be used, so this is where all must be seen to be in step.
    parts = fetch(call, blocks, wants, everyone=True)
    received = dict(zip(lacking[spread.world.index], parts, strict=True))
    return [received[p] if p in received else blocks.at(p) for p in positions]


def look_at_all(call: Call, many: Sequence[Blocks]) -> list[Blocks]:
    """Copies of all these tensors' blocks, in one round. Looking at a copy needs no round."""
    here = world()
    if here.size == 1:
        return list(many)
    outbox = [
        {
            (n, block): _pack(blocks.at(block))
            for n, blocks in enumerate(many)
            for block in blocks.spread.slots
            if blocks.spread.world is here and blocks.spread.process_of[block] == here.index
            if block not in blocks.spread.held_by[process]
        }
        for process in range(here.size)
    ]
    received = {
        key: array for parcel in here.exchange(call, outbox) for key, array in parcel.items()
    }

    def block_at(n: int, block: int) -> Array:
        return many[n].at(block) if block in many[n].spread.slots else _unpack(received[n, block])

    return [Blocks.build(held_whole(b.spread), partial(block_at, n)) for n, b in enumerate(many)]


def share(call: Call, spread: Spread, values: Sequence[T]) -> list[T]:
    """Given a small fact about each block held here, the fact at every position of the mesh.

    It is for shapes and errors, which every process must know because each runs the whole script.
    """
    mine = dict(zip(spread.slots, values, strict=True))
    known: dict[int, Any] = {}
    for theirs in spread.world.allgather(call, mine) if spread.mesh.ndim else [mine]:
        known |= theirs
    return [known[block] for block in spread.block_at]
