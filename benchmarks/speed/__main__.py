"""Run each job in a fresh process with one BLAS thread, and print the figures and their ratios.

`python -m benchmarks.speed [JOB ...]`, where a job is a to f, or memory. Each checks its answer.
"""

import compileall
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import simmesh

STACKS = {
    "simmesh": "with_simmesh",
    "NumPy": "with_numpy",
    "JAX": "with_jax",
    "LocalTensorMode": "with_torch",
}


def run(module, call, processes=None):
    """The value of one call, made in a child process."""
    source = f"import json, os, benchmarks.speed.{module} as m; value = m.{call}\n"
    source += "os.environ.get('PMI_RANK', '0') == '0' and print(json.dumps(value))"
    launcher = [Path(sys.executable).with_name("mpirun"), "-n", str(processes)] if processes else []
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    command = [*launcher, sys.executable, "-c", source]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise SystemExit(f"{module}.{call} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def show(label, figures, unit):
    ours = figures["simmesh"]
    cells = [
        f"{stack} {value:,.4g}"
        if stack == "simmesh"
        else f"{stack} {value:,.4g} ({ours / value:.3g}x)"
        for stack, value in figures.items()
        if value is not None
    ]
    print(f"{label}, {unit}: {'; '.join(cells)}", flush=True)


def start_to_verdict():
    def seconds(module):
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        run(module, "verdict()")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return sum(after[:2]) - sum(before[:2]), time.perf_counter() - start

    runs = {stack: [] for stack in STACKS}
    for repeat in range(15):  # by turns, so that a change in the machine's load hits all
        for stack in list(STACKS)[: 4 if repeat < 3 else 2]:
            runs[stack].append(seconds(STACKS[stack]))
    for n, unit in enumerate(["CPU s", "wall s"]):
        medians = {stack: statistics.median(run[n] for run in own) for stack, own in runs.items()}
        show("(a) start to verdict", medians, unit)


def best_of_three(call, best):
    """By turns, so that a change in the machine's load hits all. The slowest peer runs once."""
    turns = [*STACKS, *list(STACKS)[:3] * 2]
    figures = [(stack, run(STACKS[stack], call)) for stack in turns]
    return {s: best((f for own, f in figures if own == s and f), default=None) for s in STACKS}


def reshards():
    for even in (True, False):
        rates = best_of_three(f"reshards({even})", max)
        thousands = {stack: rate and rate / 1000 for stack, rate in rates.items()}
        show(f"(b) reshards, {'even' if even else 'uneven'}", thousands, "thousand cases a second")


def steps():
    for ranks in (4, 64, 256, 1024):
        show(f"(c) training step on {ranks} ranks", best_of_three(f"step({ranks})", min), "CPU ms")


def moe():
    verified, plain = run("at_scale", "moe()")
    show(
        "(d) verified MoE step on 256 ranks",
        {"simmesh": verified, "one plain step": plain},
        "CPU s",
    )


def llama():
    (small, _), (large, peak) = (run("at_scale", f"llama({dp})") for dp in (16, 128))
    label = f"(e) verified Llama step on 4,096 ranks ({peak:,.0f} MB)"
    show(label, {"simmesh": large, "on 512 ranks": small}, "CPU s")


def over_mpi():
    for name, (ours, raw) in run("at_scale", "mpi_reshards()", processes=2).items():
        show(f"(f) 256 MB {name} on 2 processes", {"simmesh": ours, "mpi4py": raw}, "wall s")


def memory():
    added = "placed {:.0f}, an op on it {:.0f}, all-gathered {:.0f}".format(
        *run("at_scale", "replicated_memory()")
    )
    print(f"64 MB replicated over 1,024 ranks, MB added: {added}")
    print(
        "peak MB after 2,000 steps {:.0f}, after 10,000 {:.0f}".format(
            *run("at_scale", "loop_memory()")
        )
    )
    print(
        f"a block of {run('at_scale', 'mpi_large_buffer()', processes=2):.2f} GB crossed MPI intact"
    )


JOBS = {
    "a": start_to_verdict,
    "b": reshards,
    "c": steps,
    "d": moe,
    "e": llama,
    "f": over_mpi,
    "memory": memory,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(JOBS):
        raise SystemExit(f"there is no job {unknown.pop()}: choose among {', '.join(JOBS)}")
    # The peers were byte-compiled when they were installed, and an editable install is not.
    for folder in (Path(simmesh.__file__).parent, Path(__file__).parent):
        compileall.compile_dir(folder, quiet=1)
    print("In brackets: simmesh's figure over the other's.")
    for name in sys.argv[1:] or JOBS:
        JOBS[name]()
