"""Every kernel on good input, then on bad input with the validity check off.

test_harness.py runs this program under ASan and UBSan. On a GPU, run it under compute-sanitizer.
"""

import os
import sys

import numpy as np

import kernels_cupy
from tests.kernels import sweep
from tests.kernels.compare import all_on_device, assert_equals_reference

COUNTS = {"cum_count", "expert_count", "capacity"}
INDEX_ARGUMENTS = {"numbers", "gate_idx", "pos", "indices", "ids", *COUNTS}


def spoil(op, name, value, rng):
    """Ids, counts and scores with a quarter of their entries replaced by absurd ones."""
    if name in ("scores", "logits", "bias"):
        absurd = [np.nan, -np.nan, np.inf]
    elif name in INDEX_ARGUMENTS or (name == "x" and op != "permute"):
        limits = np.iinfo(value.dtype)
        absurd = [limits.min, limits.max, -2, 0, 5, 9, value.size]
    else:
        return value
    absurd = rng.choice(np.array(absurd, value.dtype), value.shape)
    return np.where(rng.random(value.shape) < 0.25, absurd, value)


def main(cupy):
    rng, n_case = np.random.default_rng(0), 0
    for op, args in sweep.every_kernel():
        assert_equals_reference(cupy, op, args)
        if "pos" in args:
            assert_equals_reference(cupy, op, args, "offset")
        spoiled = {name: spoil(op, name, value, rng) for name, value in args.items()}
        with kernels_cupy.unchecked():
            getattr(kernels_cupy, op)(**all_on_device(cupy, spoiled))
        n_case += 1
    print(n_case, "cases")


def sanitized_stand_in():
    from tests.kernels.harness import build, module, raw

    raw.machine.flags = build.SANITIZED
    sys.modules["cupy"] = module.cupy
    return module.cupy


if __name__ == "__main__":
    on_gpu = os.environ.get("SIMMESH_TEST_GPU") == "1"
    main(__import__("cupy") if on_gpu else sanitized_stand_in())
