"""Sharded arrays for the oracle's tests, cut by plain NumPy and not by simmesh's layouts."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from simmesh.compare.verdict import Context, compare
from simmesh.layout import Partial, ProcessMesh, R, Shard

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [BF16, *map(np.dtype, ["float16", "float32", "float64", "complex64"])]
EXACT = [*map(np.dtype, ["int64", "int8", "uint16", "bool"])]


def normal(seed, shape, dtype="float32"):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "biu":
        return np.asarray(random.integers(0, 2 if dtype.kind == "b" else 20, shape)).astype(dtype)
    values = random.normal(size=shape) + (
        1j * random.normal(size=shape) if dtype.kind == "c" else 0
    )
    return np.asarray(values).astype(dtype)


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def rounded_differently(array, seed=1):
    """As after a sum in another order: each value moves by about a unit in the last place."""
    if array.dtype.kind in "biu":
        return array
    noise = normal(seed, array.shape, "float64") * float(ml_dtypes.finfo(array.dtype).eps)
    return np.asarray(wide(array) * (1 + noise.clip(-2, 2) / 2)).astype(array.dtype)


def chunk(indices, parts, index):
    size = -(-len(indices) // parts)
    return indices[index * size : (index + 1) * size]


def cut(array, mesh, placements):
    """Each rank's piece. Partial sums have terms of mixed sign."""
    pieces = {}
    for rank, at in zip(mesh.ranks, np.ndindex(mesh.shape), strict=True):
        piece = array
        for dim, placement in enumerate(placements):
            if isinstance(placement, Partial):
                piece = term(piece, placement.reduce_type, mesh.shape[dim], at[dim], dim)
        shards = [(dim, p) for dim, p in enumerate(placements) if isinstance(p, Shard)]
        for dim, shard in sorted(shards, key=lambda entry: entry[1].shard_order or 0):
            indices, factor = np.arange(piece.shape[shard.dim]), shard.split_factor
            parts = [
                chunk(chunk(indices, factor, i), mesh.shape[dim], at[dim]) for i in range(factor)
            ]
            piece = piece.take(np.concatenate(parts), shard.dim)
        pieces[rank] = np.asarray(piece).astype(array.dtype)
    return pieces


def term(array, kind, size, index, seed):
    if kind in ("max", "min", "prod"):  # one position has the value, and the others leave it be
        mine = np.arange(array.size).reshape(array.shape) % size == index
        return np.where(
            mine, array, {"max": array.real - 1, "min": array.real + 1, "prod": 1}[kind]
        )
    offsets = normal(100 + seed, (size, *array.shape), "float64")
    return wide(array) / (size if kind == "sum" else 1) + (offsets - offsets.mean(axis=0))[index]


@dataclass
class Case:
    reference: np.ndarray
    mesh: ProcessMesh
    placements: list

    def __repr__(self):
        return f"{self.reference.dtype} {self.reference.shape} {self.placements} on {self.mesh}"

    @property
    def result(self):
        """What a correct parallel run computes."""
        return rounded_differently(self.reference)

    def cut(self, array):
        return cut(np.asarray(array).astype(self.reference.dtype), self.mesh, self.placements)

    def dims(self, kind):
        """The mesh dims, of more than one rank, whose placement is of this kind."""
        pairs = enumerate(self.placements)
        return [dim for dim, p in pairs if isinstance(p, kind) and self.mesh.shape[dim] > 1]

    def compare(self, pieces, declared=True, **references):
        placements = self.placements if declared else None
        context = Context(references=references)
        return compare("x", self.reference, pieces, self.mesh, placements, context)


@st.composite
def meshes(draw, sizes):
    shape = draw(sizes)
    ranks = draw(st.permutations(range(int(np.prod(shape)))))
    return ProcessMesh(np.reshape(ranks, shape), ["dp", "tp", "ep"][: len(shape)])


@st.composite
def any_cases(draw):
    """Every kind of dtype, placement and shape."""
    mesh = draw(meshes(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
    shape = tuple(draw(st.lists(st.integers(0, 9), max_size=3)))
    dtype = draw(st.sampled_from(FLOATS + EXACT))
    orders = draw(st.permutations(range(mesh.ndim)))
    kinds = [] if dtype in EXACT else ["sum", "avg"]
    kinds += ["max", "min", "prod"] if dtype in ("float32", "float64") else []
    placements = []
    for order in orders:
        shards = [Shard(axis, factor, order) for axis in range(len(shape)) for factor in (1, 2, 3)]
        placements.append(draw(st.sampled_from([R, *shards, *map(Partial, kinds)])))
    return Case(normal(draw(st.integers(0, 99)), shape, dtype), mesh, placements)


@st.composite
def plain_cases(draw, dtypes=FLOATS):
    """Tensors large enough for a fault to show, on meshes whose sizes tell the dims apart."""
    sizes = st.permutations([2, 3, 5]).flatmap(lambda all: st.sampled_from([all[:1], all[:2], all]))
    mesh = draw(meshes(sizes))
    shape = (*draw(st.lists(st.integers(7, 14), min_size=1, max_size=2)), draw(st.integers(8, 17)))
    placements = [draw(st.sampled_from([R, *map(Shard, range(len(shape)))])) for _ in mesh.shape]
    dtype = draw(st.sampled_from(dtypes))
    return Case(normal(draw(st.integers(0, 99)), shape, dtype), mesh, placements)
