"""Blocks: the arrays that this process holds for its ranks of a mesh."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from simmesh.comm.device import Array
from simmesh.comm.processes import World, world
from simmesh.layout import NO_MESH, ProcessMesh


class Spread:
    """Which blocks of a mesh are distinct, and which of those each process holds.

    Blocks differ only along the mesh dims whose bit is set in `varying`. Ranks that agree on
    those dims hold equal data, so they share one array and an op computes it once.
    """

    def __init__(self, mesh: ProcessMesh, varying: int, job: World) -> None:
        self.mesh, self.varying, self.world = mesh, varying, job
        ids = np.zeros(mesh.shape, np.int64)
        for dim, along in enumerate(np.indices(mesh.shape, sparse=True)):
            if self.varies(dim):
                ids += along * mesh.strides[dim]
        # A block is known by the first position that holds it.
        self.block_at: list[int] = ids.ravel().tolist()
        self.process_of = [rank % job.size for rank in mesh.ranks]  # by position
        # For each process, its blocks, each with one position of the process's own that has it.
        self.held_by: list[dict[int, int]] = [{} for _ in range(job.size)]
        for position, block in enumerate(self.block_at):
            for process in range(job.size) if mesh is NO_MESH else [self.process_of[position]]:
                self.held_by[process].setdefault(block, position)
        self.positions = list(self.held_by[job.index].values())
        self.slots = {block: slot for slot, block in enumerate(self.held_by[job.index])}

    def __reduce__(self) -> tuple[Any, ...]:
        if self.mesh is not NO_MESH and self.world.size > 1:
            raise TypeError("a process has only some of a tensor's blocks: pickle its numpy()")
        return spread, (self.mesh, self.varying)

    def varies(self, dim: int) -> bool:
        return bool(self.varying >> dim & 1)

    def over(self, varying: int) -> Spread:
        """The same mesh, varying along other dims."""
        if varying == self.varying:
            return self
        return _spread(self.mesh, self.mesh.dim_names, varying, self.world)


@lru_cache(maxsize=4096)
def _spread(mesh: ProcessMesh, names: tuple[str, ...], varying: int, job: World) -> Spread:
    """Equal meshes may have other names, and the trace must show the right ones."""
    return Spread(mesh, varying, job)


def spread(mesh: ProcessMesh, varying: int) -> Spread:
    return _spread(mesh, mesh.dim_names, varying, world())


def held_whole(other: Spread) -> Spread:
    """The same blocks, in a job of one process, which therefore holds them all."""
    return _spread(other.mesh, other.mesh.dim_names, other.varying, _ONE_PROCESS)


_ONE_PROCESS = World()


def every_rank(mesh: ProcessMesh) -> Spread:
    """The spread in which each rank has a block of its own."""
    return spread(mesh, sum(1 << dim for dim, size in enumerate(mesh.shape) if size > 1))


class Blocks:
    """One array for each of a spread's `positions`. No array is ever written to."""

    __slots__ = ("arrays", "spread")

    def __init__(self, spread: Spread, arrays: list[Array]) -> None:
        self.spread, self.arrays = spread, arrays

    @classmethod
    def build(cls, spread: Spread, block_at: Callable[[int], Array]) -> Blocks:
        return cls(spread, list(map(block_at, spread.positions)))

    def at(self, position: int) -> Array:
        """The block at a position that this process holds."""
        return self.arrays[self.spread.slots[self.spread.block_at[position]]]

    def on(self, other: Spread) -> list[Array]:
        """This mesh's block at each of another spread's positions."""
        if other.varying == self.spread.varying:
            return self.arrays
        if len(self.arrays) == 1:
            return self.arrays * len(other.positions)
        return [self.arrays[slot] for slot in _slots(self.spread, other)]


@lru_cache(maxsize=4096)
def _slots(source: Spread, target: Spread) -> list[int]:
    return [source.slots[source.block_at[position]] for position in target.positions]


def common_spread(operands: Iterable[Blocks]) -> Spread:
    """The spread that tells apart whatever any operand does."""
    varying = 0
    for blocks in operands:
        varying |= blocks.spread.varying
    return blocks.spread.over(varying)


def map_blocks(kernel: Callable[..., Array], *operands: Blocks) -> Blocks:
    """Run `kernel` on each rank's own blocks, once for ranks whose blocks are the same."""
    common = common_spread(operands)
    return Blocks(common, list(map(kernel, *[blocks.on(common) for blocks in operands])))
