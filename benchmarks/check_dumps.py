"""Time and memory of `simmesh check`, beside loading the same dumps and calling np.allclose.

    python benchmarks/check_dumps.py [--gigabytes 2]

Each measurement is a process of its own. Times are CPU seconds, start-up included.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from simmesh.dumps.check import check
from simmesh.formats import Stored, read_ranks, read_tensors, write_safetensors
from simmesh.formats.stored import dtype_named
from simmesh.layout import Layout, ProcessMesh

WIDTH = 1024
# (tensors, dtype, how the ranks have them). "By value" has other names, and rows in zigzag order.
CASES = [
    (16, "float32", "by name"),
    (160, "float32", "by name"),
    (1600, "float32", "by name"),
    (16, "bfloat16", "by name"),
    (160, "bfloat16", "by name"),
    (16, "float32", "by value"),
    (160, "float32", "by value"),
    (1600, "float32", "by value"),
    (160, "bfloat16", "by value"),
    (16, "float32", "all wrong"),
    (16, "bfloat16", "all wrong"),
]


def write(folder, mesh, placements, shape, dtype, how):
    """Tensor i has placements[i]. The ranks are off by rounding, or by a lot if "all wrong"."""
    mesh, dtype = ProcessMesh.parse(mesh), dtype_named(dtype)
    values, noise = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    noise *= 0.5 if how == "all wrong" else {"float32": 2e-7, "bfloat16": 1e-3}[dtype.name]
    chunks = np.array_split(np.arange(shape[0]), 2 * mesh.size)

    def stored(number, rank=None):
        index = ... if rank is None else Layout(mesh, placements[number], shape).index(rank)
        if rank is not None and how == "by value":
            index = np.concatenate([chunks[rank], chunks[-1 - rank]])
        # Signs of its own give each tensor other values, for less than it costs to draw them.
        signs = np.sign(np.random.default_rng(number).standard_normal(shape[-1], np.float32))
        signs = np.broadcast_to(signs * (1 + number / len(placements)), shape)

        def load():
            exact = values[index] if rank is None else values[index] + noise[index]
            return (exact * signs[index]).astype(dtype)

        return Stored(np.broadcast_to(False, shape)[index].shape, dtype, load)

    numbers, theirs = range(len(placements)), "blocks" if how == "by value" else "layers"
    write_safetensors(
        folder / "reference.safetensors", {f"layers.{n}.out": stored(n) for n in numbers}
    )
    for rank in mesh.ranks:
        pieces = {f"{theirs}.{n}.out": stored(n, rank) for n in numbers}
        write_safetensors(folder / "ranks" / f"rank{rank}.safetensors", pieces)


def load_and_allclose(folder):
    """The least that a script of one's own would do. It is told the layout."""
    ranks = [file.tensors for file in read_ranks(folder / "ranks").files.values()]
    for name, tensor in read_tensors(folder / "reference.safetensors").tensors.items():
        for expected, rank in zip(np.array_split(tensor.load(), len(ranks)), ranks, strict=True):
            np.allclose(rank.get(name, rank.get(name.replace("layers", "blocks"))).load(), expected)


def measure(call):
    """(CPU seconds, peak MB) of a call to this module's functions in a fresh process."""
    code = f"from check_dumps import *; {call}"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{call[:60]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def measure_check(folder, mesh, ok):
    paths = f"{folder + '/reference.safetensors'!r}, {folder + '/ranks'!r}"
    return measure(f"assert check({paths}, {mesh!r}).ok == {ok}")


def small(mesh, placements, shape, how):
    with TemporaryDirectory() as folder:
        measure(f"write(Path({folder!r}), {mesh!r}, {placements}, {shape}, 'float32', {how!r})")
        return measure_check(folder, mesh, how != "all wrong")[0]


def main(gigabytes):
    print("| Tensors | Dtype | Pieces | Largest, MB | Baseline, s | Check, s | Peak memory, MB |")
    print("|---" * 7 + "|")
    for count, dtype, how in CASES:
        row_bytes = WIDTH * dtype_named(dtype).itemsize
        rows = max(round(gigabytes * 1e9 / 2 / count / row_bytes / 8), 1) * 8
        with TemporaryDirectory() as folder:
            data = f"['S0'] * {count}, {rows, WIDTH}, {dtype!r}, {how!r}"
            measure(f"write(Path({folder!r}), 'tp=4', {data})")
            baseline = measure(f"load_and_allclose(Path({folder!r}))")[0]
            seconds, peak = min(measure_check(folder, "tp=4", how != "all wrong") for _ in range(2))
        figures = (f"{figure:.1f}" for figure in (rows * row_bytes / 1e6, baseline, seconds))
        print(f"| {count} | {dtype} | {how} | {' | '.join(figures)} | {peak:.0f} |", flush=True)
    for count in (300, 3000):
        seconds = small("tp=4", f"['S0'] * {count}", (32, 32), "all wrong")
        print(f"{count} small tensors, all wrong: {seconds:.1f} s")
    mesh, layouts = "dp=4,cp=4,tp=4", ["S0,S1,S2", "S2,S1,S0", "R,R,R", "S0,R,S0", "R,S2,R"] * 20
    for how in ("by name", "all wrong"):
        print(f"100 tensors on {mesh}, {how}: {small(mesh, layouts, (32, 32, 32), how):.1f} s")


__all__ = ["Path", "check", "load_and_allclose", "write"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="of both runs together")
    main(parser.parse_args().gigabytes)
