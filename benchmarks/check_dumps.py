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
from simmesh.formats import read_ranks, read_tensors, write_safetensors
from simmesh.formats.stored import dtype_named
from simmesh.layout import Layout, ProcessMesh

WIDTH = 1024
# (tensors, dtype, whether every tensor is wrong)
CASES = [
    (16, "float32", False),
    (160, "float32", False),
    (1600, "float32", False),
    (16, "bfloat16", False),
    (160, "bfloat16", False),
    (16, "float32", True),
    (16, "bfloat16", True),
]


def write(folder, mesh, placements, shape, dtype, wrong):
    """Tensor i has placements[i]. The ranks are off by rounding, or by a lot if `wrong`."""
    mesh, random = ProcessMesh.parse(mesh), np.random.default_rng(0)
    values = random.standard_normal(shape, np.float32)
    noise = 0.5 if wrong else {"float32": 2e-7, "bfloat16": 4e-3}[dtype]
    result = values + noise * random.standard_normal(shape, np.float32)
    values, result = (array.astype(dtype_named(dtype)) for array in (values, result))
    layouts = {f"layers.{i}.out": Layout(mesh, p, shape) for i, p in enumerate(placements)}
    write_safetensors(folder / "reference.safetensors", dict.fromkeys(layouts, values))
    for rank in mesh.ranks:
        pieces = {name: result[layout.index(rank)] for name, layout in layouts.items()}
        write_safetensors(folder / "ranks" / f"rank{rank}.safetensors", pieces)


def load_and_allclose(folder):
    """The least that a script of one's own would do. It is told the layout."""
    ranks = [file.tensors for file in read_ranks(folder / "ranks").files.values()]
    for name, tensor in read_tensors(folder / "reference.safetensors").tensors.items():
        for expected, rank in zip(np.array_split(tensor.load(), len(ranks)), ranks, strict=True):
            np.allclose(rank[name].load(), expected)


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


def main(gigabytes):
    print(
        "| Tensors | Dtype | Verdict | Largest, MB | allclose, s | check, s | Ratio "
        "| Peak, MB | Bound, MB |"
    )
    print("|---" * 9 + "|")
    for count, dtype, wrong in CASES:
        row_bytes = WIDTH * dtype_named(dtype).itemsize
        rows = round(gigabytes * 1e9 / 2 / count / row_bytes / 4) * 4
        largest = rows * row_bytes / 1e6
        with TemporaryDirectory() as folder:
            data = f"['S0'] * {count}, {rows, WIDTH}, {dtype!r}, {wrong}"
            measure(f"write(Path({folder!r}), 'tp=4', {data})")
            baseline = min(measure(f"load_and_allclose(Path({folder!r}))")[0] for _ in range(2))
            seconds, peak = min(measure_check(folder, "tp=4", not wrong) for _ in range(2))
        print(
            f"| {count} | {dtype} | {'all wrong' if wrong else 'match'} | {largest:.1f} "
            f"| {baseline:.1f} "
            f"| {seconds:.1f} | {seconds / baseline:.1f} | {peak:.0f} | {6 * largest + 200:.0f} |",
            flush=True,
        )
    mesh, layouts = "dp=4,cp=4,tp=4", ["S0,S1,S2", "S2,S1,S0", "R,R,R", "S0,R,S0", "R,S2,R"] * 20
    for wrong in (False, True):
        with TemporaryDirectory() as folder:
            measure(
                f"write(Path({folder!r}), {mesh!r}, {layouts}, (32, 32, 32), 'float32', {wrong})"
            )
            seconds, _ = measure_check(folder, mesh, not wrong)
        print(
            f"Inferring 100 {'wrong' if wrong else 'matching'} tensors on {mesh}: {seconds:.1f} s"
        )


__all__ = ["Path", "check", "load_and_allclose", "write"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="of both runs together")
    main(parser.parse_args().gigabytes)
