"""Oracles that share no code with simmesh: plain loops over ranks and finite differences."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import simmesh as sm

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
REDUCE = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "prod": np.prod}


def golden(name):
    return json.loads((ROOT / "golden" / name).read_text())


def chunk(items, parts, index):
    size = -(-len(items) // parts)
    return items[index * size : (index + 1) * size]


def held_indices(shape, mesh, placements, coordinate):
    """The indices along each axis of the block at a coordinate of the mesh."""
    held = [list(range(length)) for length in shape]
    shards = [(dim, p) for dim, p in enumerate(placements) if isinstance(p, sm.Shard)]
    for dim, p in sorted(shards, key=lambda entry: entry[1].shard_order or 0):
        sections = [chunk(held[p.dim], p.split_factor, n) for n in range(p.split_factor)]
        held[p.dim] = [i for s in sections for i in chunk(s, mesh.shape[dim], coordinate[dim])]
    return np.ix_(*[np.array(indices, int) for indices in held])


def _terms(value, parts, reduce_type, rng):
    """Terms of mixed sign that reduce to `value`; exactly, if that is whole."""
    noise = rng.integers(-8, 9, (parts, *value.shape)).astype(value.dtype)
    owner = np.arange(parts).reshape(-1, *[1] * value.ndim) == rng.integers(0, parts, value.shape)
    if reduce_type in ("sum", "avg"):
        total = value * (parts if reduce_type == "avg" else 1)
        return np.where(owner, total - (noise * ~owner).sum(0), noise).astype(value.dtype)
    if reduce_type == "prod":
        signs = np.where(noise < 0, -1, 1) * ~owner + owner
        return np.where(owner, value * signs.prod(0), signs).astype(value.dtype)
    return np.where(owner, value, value + abs(noise) * (-1 if reduce_type == "max" else 1))


def cut_up(array, mesh, placements, seed=0):
    """{rank: block}, where no Partial term is trivial."""
    terms = {(): np.asarray(array)}
    for dim, p in enumerate(placements):
        size, before, terms = mesh.shape[dim], terms, {}
        for at, value in before.items():
            parts = [value] * size
            if isinstance(p, sm.Partial):
                which = [i for i, q in zip(at, placements, strict=False) if q.is_partial()]
                parts = _terms(
                    value, size, p.reduce_type, np.random.default_rng([seed, dim, *which])
                )
            terms |= {(*at, index): part for index, part in enumerate(parts)}
    return {
        int(mesh.mesh[at]): np.asarray(term)[held_indices(array.shape, mesh, placements, at)]
        for at, term in terms.items()
    }


def distribute(array, mesh, placements, requires_grad=False, seed=0, xp=np):
    blocks = {rank: xp.asarray(b) for rank, b in cut_up(array, mesh, placements, seed).items()}
    return sm.dtensor_from_local(blocks, mesh, placements, requires_grad)


def put_together(tensor):
    """The global array from the ranks' blocks, once every replica is seen to agree."""
    mesh, placements, blocks = tensor.process_mesh, tensor.placements, tensor.locals()
    grid = np.zeros((*mesh.shape, *tensor.shape), tensor.dtype)
    for at in np.ndindex(*mesh.shape):
        index, block = held_indices(tensor.shape, mesh, placements, at), blocks[mesh.mesh[at]]
        assert (block.shape, block.dtype) == (grid[at][index].shape, tensor.dtype)
        grid[(*at, *index)] = block
    for dim, p in reversed(list(enumerate(placements))):
        if isinstance(p, sm.Replicate):
            first = np.take(grid, [0], dim)
            np.testing.assert_array_equal(grid, np.broadcast_to(first, grid.shape))
            grid = first
        else:
            kind = p.reduce_type if isinstance(p, sm.Partial) else "sum"
            grid = REDUCE[kind](grid, axis=dim, keepdims=True).astype(tensor.dtype)
    return grid.reshape(tensor.shape)


def slope(function, arrays, which, direction, step=1e-6):
    """The derivative of a scalar function along `direction` in one of its arguments."""

    def at(distance):
        return function(
            *[a + distance * direction if n == which else a for n, a in enumerate(arrays)]
        )

    return (at(step) - at(-step)) / (2 * step)


def calls(log):
    return [(collective.kind, collective.mesh_dim) for collective in log.collectives]


def launch(*arguments, processes=None, cwd=ROOT, **environment):
    """Run Python in a child process, or under mpirun. A hang fails the test."""
    launcher = [str(BIN / "mpirun"), "-n", str(processes)] if processes else []
    return subprocess.run(
        ["timeout", "60", *launcher, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
