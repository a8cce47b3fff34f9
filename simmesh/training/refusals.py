"""A comparison that proves nothing is never a match. These are the ways in which one may not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from simmesh.comm.processes import world
from simmesh.compare.finding import Finding
from simmesh.training.looking import whole
from simmesh.training.pairs import Pair
from simmesh.training.report import Report
from simmesh.training.run import Run
from simmesh.training.watching import Passes


def require_something_to_compare(parallel: Passes, choices: int, run: Run) -> None:
    """A pass that raised is compared as far as it got, if that is as far on every process."""
    if parallel.error:
        reached = world().allgather(("the end of a pass",), (len(parallel.outputs), choices))
        if len(set(reached)) > 1 or not parallel.outputs:
            raise parallel.error
    elif not any(
        parameter in parallel.gradients for parameter in run.scenario.optimizer.parameters
    ):
        raise ValueError(
            "the loss depends on none of the optimizer's parameters. If the model's were "
            "replaced by sm.shard_tensor, make the optimizer after that"
        )


def require_a_reference(reference: Passes, parallel: Passes, step: int, apart: bool) -> None:
    if reference.error:
        raise parallel.error or reference.error
    assert reference.loss is not None
    if not math.isfinite(loss := float(reference.loss)):
        raise parallel.error or ValueError(
            f"the one-rank loss is {loss} at step {step}, which proves nothing: lower the "
            "learning rate, or use a wider dtype"
        )
    if reference.loss.value.mesh.size > 1 and not apart:
        raise ValueError(
            f"the reference ran on {reference.loss.value.mesh}, which proves nothing: build(mesh) "
            "must use the mesh that it is given"
        )


def is_repeated(first: Passes, second: Passes) -> bool:
    if first.loss is None or second.loss is None:
        return False
    return math.isclose(float(first.loss), float(second.loss), rel_tol=1e-6)


def require_a_verdict(parallel: Passes, pairs: Sequence[Pair], findings: Sequence[Finding]) -> None:
    """A mismatch is a verdict, unless the reference's own gradient has overflowed there."""
    wrong = next((pair for pair, found in zip(pairs, findings, strict=True) if not found.ok), None)
    if wrong:
        if wrong.role == "gradient" and not np.isfinite(whole(wrong.reference)).all():
            raise ValueError(_not_finite(f"the one-rank {wrong.name} is"))
    elif parallel.error:
        raise parallel.error
    elif not any(np.isfinite(whole(p.reference)).any() for p in pairs if p.role == "gradient"):
        raise ValueError(_not_finite("all the gradients are"))


def _not_finite(subject: str) -> str:
    return (
        f"{subject} NaN or infinite, which proves nothing: look for a square root or a logarithm "
        "of zero, or use a wider dtype"
    )


def require_a_real_match(report: Report) -> None:
    if not report.losses:
        raise ValueError("the scenario has no batches, so there is nothing to verify")
    mesh = report.mesh
    if mesh.size > 1 and math.prod(map(mesh.get_dim_size, report.coverage.idle_dims)) == mesh.size:
        raise ValueError(
            f"the scenario splits nothing over {mesh}, so a match proves nothing: shard its "
            "batches with sm.shard_dataloader, or its model with sm.parallelize"
        )
