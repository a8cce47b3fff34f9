"""What `simmesh run` costs, against its two commands alone. Linux only.

python -m tests.stacks.loopback python -m benchmarks.run_cost                 the test scripts
python -m tests.stacks.loopback python -m benchmarks.run_cost N SCRIPT [ARGS]
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.stacks.launch import OFFLINE, QUIET, ROOT

SCRIPTS = [("2", "ddp.py"), ("4", "fsdp2_tp.py"), ("3", "flat_zero.py"), ("3", "zigzag.py")]
ONE = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29400"


def memory_of(mark):
    """Of the processes with this mark among their variables, counting shared pages once."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if mark.encode() in (process / "environ").read_bytes():
                total += int((process / "smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total * 1024


def measure(command):
    """The exit status, seconds, and the peaks of memory and of disk in GB."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | QUIET | OFFLINE | {"TMPDIR": folder}
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started, memory, disk = time.monotonic(), 0, 0
        with subprocess.Popen(command, shell=True, env=variables, **silent) as job:
            while job.poll() is None:
                with contextlib.suppress(OSError):
                    disk = max(disk, sum(f.stat().st_size for f in Path(folder).rglob("*.bin")))
                memory = max(memory, memory_of(folder))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(0.5)
        return job.returncode, time.monotonic() - started, memory / 1e9, disk / 1e9


def main(cases):
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node"
    for count, *script in cases:
        line = shlex.join(map(str, script))
        one, many = f"{ONE} {sys.executable} {line}", f"{torchrun} {count} {line}"
        alone = measure(f"{one} && {many}")
        arguments = ["-m", "simmesh", "run", "--reference", one, "--parallel", many]
        status, seconds, memory, disk = measure(shlex.join([sys.executable, *arguments]))
        print(
            f"{Path(script[0]).name} on {count}: alone {alone[1]:.1f} s (exit {alone[0]}), run "
            f"{seconds:.1f} s (exit {status}), {seconds / alone[1]:.2f} times; {memory:.1f} GB of "
            f"memory, {disk:.2f} GB of disk",
            flush=True,
        )


if __name__ == "__main__":
    own = [(count, ROOT / "tests/stacks/scripts" / name) for count, name in SCRIPTS]
    main([sys.argv[1:]] if sys.argv[1:] else own)
