"""`sm.verify`: train a scenario in parallel and on one rank, and compare every step."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice, zip_longest

import numpy as np
from numpy.typing import DTypeLike

from simmesh.comm.device import require_gpu
from simmesh.comm.failures import together
from simmesh.comm.processes import ProcessError
from simmesh.formats.precision import precision_of
from simmesh.layout import ProcessMesh, as_mesh
from simmesh.parallel.plan import without_plans
from simmesh.tensor.garbage import rare_collections
from simmesh.training.lockstep import Lockstep, ReferenceFailed
from simmesh.training.refusals import require_a_real_match
from simmesh.training.report import Report
from simmesh.training.run import Run
from simmesh.training.scenario import Build, Scenario


def verify(
    build: Build,
    mesh: ProcessMesh | str,
    steps: int | None = None,
    reference: Build | None = None,
    *,
    name: str = "scenario",
    seed: int = 0,
    dtype: str | None = None,
    precision: DTypeLike | None = None,
    device: str = "cpu",
    dump: str | os.PathLike[str] | None = None,
    on_step: Callable[[], None] | None = None,
) -> Report:
    """Train `build(mesh)` beside the same model on one rank and without its plans, and compare
    every step's layer outputs, loss, gradients, updates and buffers.

    steps: how many. By default there is one for each batch; with more, the batches repeat.
    reference: builds the one-rank run in place of `build`, with whatever plans it applies.
    name: what the report calls the scenario.
    seed: of the first weights, of dropout, and of NumPy's and Python's global generators.
    dtype: casts the parameters, the registered buffers and the batches.
    precision: one that the parallel run alone may round to, as in a "bfloat16" all-reduce.
    device: "cpu", or "cuda" for the parallel run. The reference stays on the host.
    dump: a folder for step 0, as `simmesh check` reads it.
    on_step: is called after each step.

    The report has `ok`, `first` (the first mismatch), `coverage`, and `undecided`: the tensors that
    could not be told from rounding. A scenario that would prove nothing raises ValueError.

    >>> def build(mesh):
    ...     model = sm.nn.Linear(4, 4)
    ...     optimizer = sm.optim.SGD(0.1, model.parameters())
    ...     batches = sm.shard_dataloader([np.eye(4, dtype="f")], mesh, shard_dims="dp")
    ...     return sm.Scenario(model, optimizer, batches, lambda net, x: (net(x) ** 2).mean())
    >>> report = sm.verify(build, "dp=2")
    >>> report.ok, str(report.coverage)
    (True, '2 parameters, 1 activation, 2 gradients, 2 updates on 2 ranks')
    """
    mesh, allowed = as_mesh(mesh), precision_of("float64" if precision is None else precision)
    if steps is not None and (not isinstance(steps, int | np.integer) or steps < 1):
        raise ValueError(f"steps is {steps!r}, but must be 1 or more")
    if device not in ("cpu", "cuda"):
        raise ValueError(f'the device is {device!r}, but must be "cpu" or "cuda"')

    def against(one_rank: Build) -> Report:
        parallel = Run(partial(build, mesh), seed, dtype, device)
        single = Run(partial(one_rank, mesh.single()), seed, dtype, "cpu")
        apart = reference not in (None, build)
        both = Lockstep(parallel, single, Report(name, mesh), apart, allowed, dump)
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
        return both.report

    # Python's collector would spend a quarter of the time on deep tapes, which have no cycles.
    with together("sm.verify"), rare_collections(20_000):
        if device == "cuda":
            require_gpu()
        report = None
        if reference is None:
            with suppress(ReferenceFailed):
                report = against(partial(_unplanned, build))
        if report is None:
            try:
                report = against(reference or build)
            except ReferenceFailed as failure:
                raise failure.error from None
            report.coverage.needed_plans = reference is None
        if report.ok:
            require_a_real_match(report)
    return report


def _unplanned(build: Build, mesh: ProcessMesh) -> Scenario:
    try:
        with together("the reference's build"), without_plans():
            return build(mesh)
    except ProcessError:
        raise
    except Exception as error:
        raise ReferenceFailed(error) from error
