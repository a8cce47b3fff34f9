"""Builds kernel source for the CPU with g++, once: results are kept under build/harness."""

import fcntl
import hashlib
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "harness"

PLAIN = ("-O1",)
SANITIZED = ("-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_ALWAYS = ("-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing")
# Keeps the static arrays of two builds of one kernel apart.
_PRIVATE = ("-fno-gnu-unique", "-Wl,-Bsymbolic")


def cached(key, suffix, make):
    """The path of a file that `make(path)` writes, the first time anyone asks for `key`."""
    path = CACHE / (hashlib.sha256(repr(key).encode()).hexdigest()[:20] + suffix)
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # under mpirun, several processes ask at once
        if not path.exists():
            make(partial := path.with_suffix(".partial"))
            partial.rename(path)
    return path


def library(source, names, flags):
    """A shared library that exports `launch`, and an array `entries` for the named kernels."""
    source = re.sub(
        r"__shared__ ([\w ]+ (\w+)(?:\[.*?\])*);",
        r"static \1; cpu::poison_once(&\2, sizeof \2);",
        source,
    )
    entries = ", ".join(f"cpu::entry<&{name}>(&{name})" for name in names)
    shim = (HERE / "cuda_on_cpu.h").read_text()
    program = f'#line 1 "cuda_on_cpu.h"\n{shim}\n{source}\ncpu::Entry entries[] = {{{entries}}};\n'
    command = ["g++", *_ALWAYS, *_PRIVATE, *flags, "-x", "c++", "-"]

    def compile_to(path):
        done = subprocess.run([*command, "-o", path], input=program, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return cached((program, command), ".so", compile_to)
