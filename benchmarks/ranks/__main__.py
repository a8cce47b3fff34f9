"""`python -m benchmarks.ranks`: rank programs beside torchrun, and on many ranks."""

import compileall
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import simmesh as sm

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "ranks" / "tensor_parallel.py"


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=4", *where, HERE / "with_torchrun.py"]


def seconds(arguments):
    """The wall and CPU time of a fresh process and its children, up to a verdict of a match."""
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, timeout=300)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode or b"tensors match" not in done.stdout:
        raise SystemExit(f"{arguments[-1]} failed:\n{(done.stdout + done.stderr).decode()}")
    return wall, sum(after[:2]) - sum(before[:2])


def start_to_verdict():
    compileall.compile_dir(Path(sm.__file__).parent, quiet=1)
    runs = [[seconds([EXAMPLE]), seconds(torchrun())] for _ in range(5)]  # by turns
    for unit, (ours, theirs) in zip(("wall", "CPU"), np.median(runs, axis=0).T, strict=True):
        print(
            f"start to verdict, {unit} s: {ours:.2f}; torchrun {theirs:.1f} ({theirs / ours:.0f}x)"
        )


def all_reduces(size):
    def program():
        x = np.full(64, float(sm.dist.get_rank()))
        for _ in range(3):
            x = sm.dist.all_reduce(x) / size
        return x[0]

    start = time.process_time()
    if set(sm.spawn(program, f"dp={size}").values()) != {(size - 1) / 2}:
        raise SystemExit("wrong answer")
    return time.process_time() - start


def many_ranks():
    for size in (256, 1024, 4096, 16_384):
        taken = statistics.median(all_reduces(size) for _ in range(3))
        each = taken / size * 1e6
        print(f"3 all-reduces on {size:,} ranks: {taken:.3f} CPU s, {each:.0f} us a rank")


if __name__ == "__main__":
    many_ranks()
    start_to_verdict()
