"""False alarms and catches of `check` on runs with real rounding. It needs PyTorch.

    python benchmarks/rounding.py [--seeds 32] [--trained 4] [--cache DIR] [--verbose]

Each correct run is checked with its twin and without. In every fifth, one activation and then one
gradient of the middle layer are scaled. A cell is with the twin, and then without. `Closest`
is the largest error of a match with a twin, as a share of its limit: the room that the constants of
simmesh/compare/limits.py leave.
"""

import argparse
import pickle
from collections import Counter, defaultdict
from pathlib import Path

import simmesh as sm

JUDGES = ("twin", "alone")
DTYPES = ("bfloat16", "float16", "float32")
# The errors that are planted, in an activation and in a gradient.
SCALES = {"bfloat16": (0.03, 0.1), "float16": (0.005, 0.02), "float32": (1e-5, 1e-5)}


def runs_of(kind, seed, dtype, cache):
    path = cache and Path(cache, f"{kind}-{dtype}-{seed}.pickle")
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    from rounding_runs import runs

    found = runs(kind, seed, dtype)
    if path:
        path.write_bytes(pickle.dumps(found))
    return found


def targets(reference):
    """The attention's output in the middle layer, and the gradient of its last weight."""
    layers = sum(name.endswith("self_attn.o_proj.out.0") for name in reference)
    layer = f"model.layers.{(layers - 1) // 2}.self_attn.o_proj"
    return f"{layer}.out.0", f"grad.{layer}.weight"


def is_caught(reference, sharded, twin, name, scale):
    """What follows the tensor is left out: it has no say in whether that one is caught."""
    names = list(reference)[: list(reference).index(name) + 1]
    spoiled = (sharded[name].astype("float64") * (1 + scale)).astype(sharded[name].dtype)
    ours, theirs = ({n: run[n] for n in names} for run in (sharded | {name: spoiled}, reference))
    first = sm.check(theirs, {0: ours}, "dp=1", twin=twin).first
    return first is not None and first.name == name


def measure(kind, dtype, seeds, cache, verbose):
    counts, closest = Counter(), defaultdict(float)
    for seed in range(seeds):
        reference, sharded, wide = runs_of(kind, seed, dtype, cache)
        for judge, twin in zip(JUDGES, (wide, None), strict=True):
            report = sm.check(reference, {0: sharded}, "dp=1", twin=twin)
            counts[judge, "alarms"] += not report.ok
            counts[judge, "undecided"] += len(report.undecided)
            counts[judge, "tensors"] += len(report.tensors)
            shares = [
                f.error / f.tolerance for f in report.tensors if f.verdict == "ok" and f.error
            ]
            closest[judge] = max(closest[judge], *shares, 0)
            if verbose and not report.ok:
                first = report.first
                print(kind, dtype, seed, judge, f"{first.error:.2g} > {first.tolerance:.2g}", first)
            planted = zip(targets(reference), SCALES[dtype], strict=True) if seed % 5 == 0 else ()
            for which, (name, scale) in enumerate(planted):
                caught = is_caught(reference, sharded, twin, name, scale)
                counts[judge, which] += caught
                if verbose and twin and not caught:
                    print(kind, dtype, seed, "missed", name)
    for judge in JUDGES:
        counts[judge, "undecided"] = f"{counts[judge, 'undecided'] / counts[judge, 'tensors']:.0%}"
    alarms, undecided, *caught = (
        " / ".join(str(counts[judge, key]) for judge in JUDGES)
        for key in ("alarms", "undecided", 0, 1)
    )
    return [
        kind,
        dtype,
        seeds,
        alarms,
        undecided,
        len(range(0, seeds, 5)),
        *caught,
        f"{closest['twin']:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=32, help="for each random model and dtype")
    parser.add_argument("--trained", type=int, default=4, help="batches of SmolLM2 for each dtype")
    parser.add_argument("--cache", help="a folder that keeps the random models' runs")
    parser.add_argument("--verbose", action="store_true", help="print each alarm and miss")
    args = parser.parse_args()
    print("| Model | Dtype | Runs | False alarms | Undecided tensors | Planted ", end="")
    print("| Activations caught | Gradients caught | Closest |\n" + "|---" * 9 + "|")
    for kind in ("SwiGLU", "ReLU", "MoE", "SmolLM2"):
        seeds, cache = (args.trained, None) if kind == "SmolLM2" else (args.seeds, args.cache)
        for dtype in DTYPES if seeds else ():
            cells = measure(kind, dtype, seeds, cache, args.verbose)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
