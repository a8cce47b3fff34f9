"""How often `verify` raises a false alarm on a random net, and how often it catches a fault.

`python -m benchmarks.verify_verdicts [RIGHT_RUNS [RUNS_A_FAULT]]` prints docs/verify.md's table.
"""

import sys

import simmesh as sm
from benchmarks.random_nets import Net

FINE = {"activation": 1e-4, "token": 1e-3, "gradient": 1e-4, "rate": 1e-3, "route": 0.02}
COARSE = {"activation": 0.03, "token": 0.5, "gradient": 0.1, "rate": 0.5, "route": 0.1}
# By name: the dtype, the one that the MLPs' second product is cast to, and the faults' sizes.
PRECISIONS = {
    "float64": ("float64", None, dict.fromkeys(FINE, 1e-6) | {"route": 0.02}),
    "float32": ("float32", None, FINE),
    "float16": ("float16", None, COARSE),
    "bfloat16": ("bfloat16", None, COARSE),
    "autocast": ("float32", "bfloat16", COARSE),
}


def report_on(precision, seed, fault=None):
    dtype, autocast, sizes = PRECISIONS[precision]
    net = Net(seed, autocast, fault, sizes.get(fault, 0.0))
    return sm.verify(net, net.mesh, dtype=dtype, seed=seed)


def row(precision, right_runs, runs_a_fault):
    reports = [report_on(precision, seed) for seed in range(right_runs)]
    for seed, report in enumerate(reports):
        if not report.ok:
            print(f"{precision}, seed {seed}: {report}", file=sys.stderr)
    cells = [
        precision,
        f"{sum(not report.ok for report in reports)} of {right_runs}",
        f"{sum(bool(report.coverage.measured_steps) for report in reports)}",
    ]
    for fault, size in PRECISIONS[precision][2].items():
        caught = sum(not report_on(precision, seed, fault).ok for seed in range(runs_a_fault))
        cells.append(f"{size:g}: {caught} of {runs_a_fault}")
    return cells


def main(right_runs=40, runs_a_fault=8):
    print("| Precision | False alarms | Measured |", " | ".join(FINE), "|")
    for precision in PRECISIONS:
        print("|", " | ".join(row(precision, right_runs, runs_a_fault)), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
