"""DistArray: a layout and this process's blocks. It is a Tensor's value, and never changes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from simmesh.comm.blocks import Blocks, spread
from simmesh.comm.device import Array, is_on_gpu, to_gpu, to_host
from simmesh.comm.reductions import neutral_term, reduce_terms
from simmesh.comm.transport import look
from simmesh.layout import NO_MESH, Layout, ProcessMesh


class DistArray:
    """A process that holds no rank of the mesh has no blocks, but knows all the rest."""

    __slots__ = ("blocks", "dtype", "layout", "on_gpu")

    def __init__(self, layout: Layout, dtype: np.dtype, blocks: Blocks, on_gpu: bool) -> None:
        self.layout, self.dtype, self.blocks, self.on_gpu = layout, dtype, blocks, on_gpu

    @classmethod
    def without_mesh(cls, array: Array) -> DistArray:
        """Wrap an array that every process has, and that nobody will write to."""
        layout, blocks = (
            Layout.replicated(NO_MESH, array.shape),
            Blocks(spread(NO_MESH, 0), [array]),
        )
        return cls(layout, array.dtype, blocks, is_on_gpu(array))

    @classmethod
    def distribute(cls, array: Array, layout: Layout) -> DistArray:
        """Give each rank a copy of its part of an array that every process has."""
        whole = layout.reduced()
        blocks = Blocks.build(
            spread(layout.mesh, whole.varying),
            lambda position: array[(*whole.index_at(position), ...)].copy(),
        )
        for dim, reduce_type in layout.partials:
            blocks = make_partial(blocks, dim, reduce_type)
        return cls(layout, array.dtype, blocks, is_on_gpu(array))

    @property
    def mesh(self) -> ProcessMesh:
        return self.layout.mesh

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def holding(self, layout: Layout, blocks: Blocks | None = None) -> DistArray:
        """Other blocks, or the same ones under another label, of this dtype and device."""
        return DistArray(layout, self.dtype, blocks or self.blocks, self.on_gpu)

    def map(self, kernel: Callable[[Array], Array], dtype: np.dtype | None = None) -> DistArray:
        blocks = Blocks(self.blocks.spread, list(map(kernel, self.blocks.arrays)))
        return DistArray(self.layout, self.dtype if dtype is None else dtype, blocks, self.on_gpu)

    def astype(self, dtype: np.dtype) -> DistArray:
        return self if dtype == self.dtype else self.map(lambda x: x.astype(dtype), dtype)

    def times(self, factor: float) -> DistArray:
        return self if factor == 1 else self.map(lambda x: (x * factor).astype(x.dtype))

    def on_device(self, gpu: bool) -> DistArray:
        if gpu == self.on_gpu:
            return self
        return DistArray(self.layout, self.dtype, self.map(to_gpu if gpu else to_host).blocks, gpu)

    def numpy(self, call: str = "numpy()") -> np.ndarray:
        """A fresh copy of the global array, on every process."""
        layout, mesh = self.layout, self.layout.mesh
        positions = layout.first_copy()
        found = look((call, "of", self), self.blocks, positions)
        for dim, reduce_type in reversed(layout.partials):
            n = mesh.shape[dim]
            found = [reduce_terms(found[i : i + n], reduce_type) for i in range(0, len(found), n)]
        whole = np.empty(layout.shape, self.dtype)
        for position, block in zip(positions[:: len(positions) // len(found)], found, strict=True):
            whole[layout.index_at(position)] = to_host(block) if self.on_gpu else block
        return whole

    def locals(self, call: str = "locals()") -> dict[int, np.ndarray]:
        """Every rank's block, read-only, on every process. Replicas share one array."""
        block_at = self.blocks.spread.block_at
        distinct = list(dict.fromkeys(block_at))
        found = look((call, "of", self), self.blocks, distinct)
        views = dict(zip(distinct, map(_read_only, found), strict=True))
        return {rank: views[block] for rank, block in zip(self.mesh.ranks, block_at, strict=True)}

    def __deepcopy__(self, memo: object) -> DistArray:
        return self  # it never changes

    def __repr__(self) -> str:
        return f"{self.dtype} {self.layout}"


def make_partial(blocks: Blocks, dim: int, reduce_type: str) -> Blocks:
    """Turn replicas into terms: position 0 keeps the value, and the others add nothing to it."""
    if reduce_type in ("avg", "max", "min"):
        return blocks
    mesh = blocks.spread.mesh
    terms = blocks.spread.over(blocks.spread.varying | 1 << dim)
    neutral = Blocks(blocks.spread, [neutral_term(x, reduce_type) for x in blocks.arrays])
    return Blocks.build(terms, lambda at: (neutral if mesh.coordinates[at][dim] else blocks).at(at))


def _read_only(block: Array) -> np.ndarray:
    view = to_host(block).view()
    view.flags.writeable = False
    return view
