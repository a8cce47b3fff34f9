"""`sm.verify`: train a scenario in parallel and on one rank, and compare every step."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import islice, zip_longest

import numpy as np

from simmesh.comm.device import require_gpu
from simmesh.comm.failures import together
from simmesh.layout import ProcessMesh, as_mesh
from simmesh.training.lockstep import Lockstep
from simmesh.training.report import Report
from simmesh.training.run import Run
from simmesh.training.scenario import Build


def verify(
    build: Build,
    mesh: ProcessMesh | str,
    steps: int | None = None,
    reference: Build | None = None,
    *,
    name: str = "scenario",
    seed: int = 0,
    dtype: str | None = None,
    device: str = "cpu",
    dump: str | os.PathLike[str] | None = None,
    on_step: Callable[[], None] | None = None,
) -> Report:
    """Train `build(mesh)` beside the same scenario on one rank, and compare every step's layer
    outputs, loss, gradients before clipping, and weights.

    Without `steps`, there is one for each batch; with more, the batches repeat. `reference` builds
    the one-rank run in place of `build`. `dtype` casts the parameters and batches. On the device
    "cuda" the reference stays on the host. `dump` is a folder for step 0, as `simmesh check` reads.
    """
    mesh = as_mesh(mesh)
    if steps is not None and (not isinstance(steps, int | np.integer) or steps < 1):
        raise ValueError(f"steps is {steps!r}, but must be 1 or more")
    if device not in ("cpu", "cuda"):
        raise ValueError(f'the device is {device!r}, but must be "cpu" or "cuda"')
    with together("sm.verify"):
        if device == "cuda":
            require_gpu()
        parallel = Run(lambda: build(mesh), seed, dtype, device)
        single = Run(lambda: (reference or build)(mesh.single()), seed, dtype, "cpu")
        both = Lockstep(parallel, single, Report(name, mesh), dump)
        both.compare_weights("initial")
        repeat = steps is not None
        batches = zip_longest(parallel.batches(repeat), single.batches(repeat), fillvalue=both)
        for ours, theirs in islice(batches, steps) if both.report.ok else ():
            if ours is both or theirs is both:
                raise ValueError("the two runs have different numbers of batches")
            both.step(ours, theirs)
            if on_step:
                on_step()
            if not both.report.ok:
                break
        if both.report.ok and not both.report.losses:
            raise ValueError("the scenario has no batches, so there is nothing to verify")
    return both.report
