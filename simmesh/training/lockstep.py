"""The two runs, step by step.

Each step starts from the parallel run's weights, and the reference's optimizer is fed the
parallel run's gradients. Otherwise AdamW would turn a gradient that is pure rounding noise into
weights that differ by the whole learning rate.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from simmesh.comm.tracing import trace
from simmesh.compare.finding import Finding
from simmesh.tensor import Tensor
from simmesh.tensor.placing import to_tensor
from simmesh.training.dumping import dump_step
from simmesh.training.judge import Judge, Pair, output_pairs
from simmesh.training.referee import TieReferee
from simmesh.training.report import ExpertLoad, Mismatch, Report
from simmesh.training.run import Run, StepResult

Twins = Sequence[tuple[str, Tensor, Tensor]]  # a name, and that parameter in each run


class Lockstep:
    def __init__(
        self, parallel: Run, single: Run, report: Report, dump: str | os.PathLike[str] | None
    ) -> None:
        self.parallel, self.single, self.report, self.dump = parallel, single, report, dump
        self.index = 0
        self.twins = _twins(parallel.parameters, single.parameters)
        # Sequence-parallel plans swap two axes, and a reference written without them does not.
        self.may_transpose = _transposes(parallel) and not _transposes(single)

    def compare_weights(self, prefix: str, *before: Pair) -> None:
        pairs = [Pair(f"{prefix}.{name}", _owner(name), *both) for name, *both in self.twins]
        judge = Judge([*before, *pairs], self.report.mesh)
        if not self._record(judge, judge.findings()):
            for name, _, theirs in self.twins:
                theirs.value = judge.parallel_value(f"{prefix}.{name}", like=theirs)

    def step(self, ours: Any, theirs: Any) -> None:
        report = self.report
        self.index, report.findings = len(report.losses), []
        with trace() as passes:
            parallel = self.parallel.forward_backward(ours)
        referee = TieReferee(parallel)
        single = self.single.forward_backward(theirs, referee)
        report.losses.append(float(parallel.loss))
        report.reference_losses.append(float(single.loss))
        if not math.isfinite(report.reference_losses[-1]):
            raise ValueError(
                f"the one-rank loss is {report.reference_losses[-1]} at step {self.index}, which "
                "proves nothing: lower the learning rate, or use a wider dtype"
            )
        self._compare_passes(parallel, single)
        self._count_routing(parallel, referee.flips)
        del parallel, single
        with trace() as update:
            self.parallel.update()
        if self.index == 0:
            report.trace.collectives = passes.collectives + update.collectives
            report.memory = self.parallel.memory(report.mesh)
        if report.ok:
            self._compare_updates()
        report.worst.append(max(report.findings, key=_closeness))
        self.parallel.clear_grad()
        self.single.clear_grad()

    def _compare_passes(self, parallel: StepResult, single: StepResult) -> None:
        joined = self.parallel.scenario.micro_batches != self.single.scenario.micro_batches
        outputs, self.report.not_compared = output_pairs(parallel, single, joined)
        outputs.append(Pair("loss", "", parallel.loss, single.loss))
        reached = {leaf: n for n, leaf in enumerate(parallel.backward_order)}
        twins = sorted(self.twins, key=lambda twin: reached.get(twin[1], math.inf))
        gradients = _gradient_pairs(twins, lambda parameter: parameter.grad)
        judge = Judge([*outputs, *gradients], self.report.mesh, self.may_transpose)
        findings = judge.findings(single)
        if self.dump is not None and self.index == 0:
            dump_step(self.dump, judge.pairs, self.report.mesh, self.parallel.scenario)
        if _all_ok(findings) and judge.was_lenient and parallel.has_relus() and single.has_relus():
            strict = self._second_pass(parallel, single, outputs, twins)
            if not _all_ok(second := strict.findings()):
                judge, findings = strict, list(map(_from_the_second_pass, second))
        wrong, first = self._record(judge, findings), self.report.first
        if first and first.name.startswith("grad."):
            culprit = judge.culprit(parallel, single, {pair.layer for pair in wrong})
            self.report.first = replace(first, layer=culprit or first.layer)
        for name, ours, theirs in twins if not wrong else []:
            if ours.grad is not None:
                theirs.grad = Tensor(judge.parallel_value(f"grad.{name}", like=theirs))

    def _second_pass(
        self, parallel: StepResult, single: StepResult, outputs: list[Pair], twins: Twins
    ) -> Judge:
        """A small bug could hide in the wider limits. Without the kinks, the tight ones hold."""
        again = self.parallel.straight_gradients(parallel) | self.single.straight_gradients(single)
        pairs = [*outputs, *_gradient_pairs(twins, again.get)]
        return Judge(pairs, self.report.mesh, self.may_transpose, straight=True)

    def _compare_updates(self) -> None:
        self.single.update()
        # AdamW all but ignores the scale of its gradients, so a wrong norm must be seen directly.
        ours, theirs = self.parallel.clip_norm, self.single.clip_norm
        norms = [] if ours is None or theirs is None else [Pair("clip_norm", "", ours, theirs)]
        self.compare_weights("weight", *norms)

    def _record(self, judge: Judge, findings: list[Finding]) -> list[Pair]:
        """Add the findings to the report, and return the pairs that differ."""
        self.report.findings += findings
        wrong = [
            (pair, found) for pair, found in zip(judge.pairs, findings, strict=True) if not found.ok
        ]
        if wrong and self.report.ok:
            self.report.first = Mismatch(self.index, wrong[0][0].layer, wrong[0][1])
        return [pair for pair, _ in wrong]

    def _count_routing(self, step: StepResult, flips: int) -> None:
        self.report.tie_flips += flips if self.report.ok else 0
        for layer, calls in step.routing.items():
            loads = [(routing.tokens_by_expert, routing.drops_by_expert) for routing in calls]
            if before := self.report.routing.get(layer):
                loads.append((np.array(before.tokens), np.array(before.drops)))
            self.report.routing[layer] = ExpertLoad(*np.sum(loads, axis=0).tolist())


def _twins(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Twins:
    """Each parameter with the reference's: by name, or else by order."""
    others = set(theirs.values())
    if shared := [name for name, parameter in ours.items() if parameter in others]:
        raise ValueError(f"both runs have the very same {shared[0]}: make the model inside build()")
    if ours.keys() == theirs.keys():
        return [(name, ours[name], theirs[name]) for name in ours]
    if [p.shape for p in ours.values()] == [p.shape for p in theirs.values()]:
        return list(zip(ours, ours.values(), theirs.values(), strict=True))
    raise ValueError(
        f"the runs have different parameters: only the parallel one has "
        f"{sorted(ours.keys() - theirs.keys())}, only the one-rank one "
        f"{sorted(theirs.keys() - ours.keys())}. The model's size must not depend on the mesh"
    )


def _gradient_pairs(twins: Twins, gradient_of: Callable[[Tensor], Tensor | None]) -> list[Pair]:
    """Where only the parallel run has a gradient, the reference's counts as zero."""
    pairs = []
    for name, ours, theirs in twins:
        mine, other = gradient_of(ours), gradient_of(theirs)
        if other is None and mine is not None:
            other = to_tensor(np.zeros(theirs.shape, theirs.dtype))
        if other is not None:
            pairs.append(Pair(f"grad.{name}", _owner(name), mine, other))
    return pairs


def _from_the_second_pass(finding: Finding) -> Finding:
    note = "This is from a second backward pass, with a slope of 1/2 in every ReLU."
    return finding if finding.ok else replace(finding, message=f"{finding.message} {note}")


def _all_ok(findings: Sequence[Finding]) -> bool:
    return all(finding.ok for finding in findings)


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _transposes(run: Run) -> bool:
    return any(getattr(p, "need_transpose", False) for _, layer in run.layers for p in layer.plans)


def _closeness(finding: Finding) -> tuple[bool, float]:
    return not finding.ok, finding.error / finding.tolerance if finding.tolerance else -1.0
