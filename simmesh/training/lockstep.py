"""The two runs, step by step.

Each step starts from the parallel run's weights and buffers, and the reference's optimizer is fed
the parallel run's gradients. Otherwise AdamW would turn a gradient that is pure rounding noise
into weights that differ by the whole learning rate.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from simmesh.comm.tracing import trace
from simmesh.compare.finding import Finding
from simmesh.formats.precision import Precision, lowest
from simmesh.training import refusals
from simmesh.training.blame import culprit
from simmesh.training.choices import Recorder
from simmesh.training.coverage import still_idle
from simmesh.training.dumping import dump_step
from simmesh.training.judge import Judge, Twin, is_rearranged
from simmesh.training.looking import whole
from simmesh.training.pairs import Pair, Pairing
from simmesh.training.replay import Replay, lowest_of, replay
from simmesh.training.report import Mismatch, Report
from simmesh.training.run import Run
from simmesh.training.snapshot import Snapshot
from simmesh.training.twins import FLOAT64, Recast
from simmesh.training.watching import OUTPUT, Census, Passes, Update


class ReferenceFailed(Exception):
    """The reference raised before or in its first step, and the parallel run did not."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Lockstep:
    def __init__(
        self,
        parallel: Run,
        single: Run,
        report: Report,
        apart: bool,
        precision: Precision,
        dump: str | os.PathLike[str] | None,
    ) -> None:
        """`apart`: the reference has a build of its own, which may well be the more precise."""
        self._parallel, self._single, self.report = parallel, single, report
        self._apart, self._precision, self._dump = apart, precision, dump
        self._pairing = Pairing(parallel, single)
        self._index = 0
        self._drowned: dict[str, float] = {}  # so that each step need not measure them anew
        mesh, coverage = report.mesh, report.coverage
        coverage.idle_dims = [dim for dim in mesh.dim_names if mesh.get_dim_size(dim) > 1]
        coverage.unpaired_buffers = self._pairing.unpaired_buffers
        judge = Judge(self._pairing.initial(), mesh)
        noiseless = {pair.name: pair.reference for pair in judge.pairs}
        self._record(judge, judge.findings(_stored_precision(judge), [noiseless]))

    def step(self, ours: Any, theirs: Any) -> None:
        report = self.report
        self._index, report.findings = len(report.losses), []
        census, recorder = Census(), Recorder(self._pairing.sites[0])
        with trace() as passes:
            parallel = self._parallel.passes(ours, census, recorder)
        self._compare_passes(parallel, (ours, theirs), census, recorder)
        if parallel.error:
            return
        report.count_routing(parallel.routing)
        census.count(output.tensor for output in parallel.outputs)
        del parallel, recorder
        with trace() as updating:
            update = self._parallel.update(keep_clipped=self._pairing.clips)
        collectives = passes.collectives + updating.collectives
        if self._index == 0:
            report.trace.collectives = collectives
            report.memory = self._parallel.memory(report.mesh)
        if report.ok:
            self._compare_updates(update)
        if idle := report.coverage.idle_dims:
            census.count(tensor for kind in self._parallel.held().values() for tensor in kind)
            idle[:] = still_idle(report.mesh, idle, census.spreads, collectives)
        report.worst.append(max(report.findings, key=_closeness))
        self._parallel.clear_grad()
        self._single.clear_grad()

    def _compare_passes(
        self, parallel: Passes, batches: tuple[Any, Any], census: Census, recorder: Recorder
    ) -> None:
        pairing, report, single = self._pairing, self.report, self._single
        refusals.require_something_to_compare(parallel, len(recorder.calls), self._parallel)
        start, before = single.snapshot(), single.buffer_values()
        reference = single.passes(batches[1])
        if reference.error and not parallel.error and self._index == 0:
            raise ReferenceFailed(reference.error)
        refusals.require_a_reference(reference, parallel, self._index, self._apart)

        def judge_of(reference: Passes) -> Judge:
            pairs, report.not_compared = pairing.passes(parallel, reference, before)
            return Judge(pairs, report.mesh, pairing.may_rearrange)

        def by_name(twin: Passes | None) -> Twin:
            pairs = pairing.passes(parallel, twin, before)[0] if twin else []
            return {pair.name: pair.reference for pair in pairs}

        judge, again = judge_of(reference), None
        if (findings := judge.tight_findings(self._drowned)) is None:
            allowed = lowest([self._precision, lowest_of(census.dtypes if self._apart else [])])
            again = self._replay(batches, start, reference, recorder, allowed)
            reference, judge = again.reference, judge_of(again.reference)
            twins = map(by_name, chain([again.twin], again.jittered))
            findings = judge.findings(again.precision, twins)
            self._drowned |= judge.drowned
            findings = self._excusing_rearrangements(judge, findings, again.precision)
            report.coverage.measured_steps += 1
            report.coverage.choices.update(again.tipped)
            report.tie_flips += again.routes
        if self._dump is not None and self._index == 0:
            dump_step(self._dump, judge.pairs, report.mesh, self._parallel.scenario)
        refusals.require_a_verdict(parallel, judge.pairs, findings)
        if parallel.loss is not None and reference.loss is not None and not parallel.error:
            report.losses.append(float(parallel.loss))
            report.reference_losses.append(float(reference.loss))
        self._record(judge, findings)
        if again and report.first:
            report.first = self._explained(report.first, parallel, again, judge.pairs)

    def _replay(
        self,
        batches: tuple[Any, Any],
        start: Snapshot,
        first: Passes,
        recorder: Recorder,
        allowed: Precision,
    ) -> Replay:
        single, (ours, theirs), coverage = self._single, batches, self.report.coverage
        if coverage.repeats is None:
            coverage.repeats = refusals.is_repeated(first, single.rehearse(theirs, start))
            if not coverage.repeats:
                # What could not be put back, such as an iterator, must move on in both runs.
                self._parallel.rehearse(ours)
        if not coverage.repeats:
            dtypes = (parameter.dtype for parameter in single.parameters.values())
            return Replay(first, None, lowest([allowed, lowest_of(dtypes)]))
        return replay(single, theirs, start, recorder, self._pairing.sites[1], allowed)

    def _excusing_rearrangements(
        self, judge: Judge, findings: list[Finding], precision: Precision
    ) -> list[Finding]:
        """A plan may lay out a layer's output otherwise, if all that comes of it is right."""
        wrong = [pair for pair, found in zip(judge.pairs, findings, strict=True) if not found.ok]
        if not self._pairing.may_rearrange or not all(
            pair.role == "activation" and pair.name != OUTPUT and is_rearranged(pair, precision)
            for pair in wrong
        ):
            return findings
        self.report.not_compared += [pair.name for pair in wrong]
        message = "A plan arranges it otherwise, and what follows from it matches."
        return [f if f.ok else Finding(f.name, True, message=message, noted=True) for f in findings]

    def _explained(
        self, first: Mismatch, parallel: Passes, again: Replay, pairs: Sequence[Pair]
    ) -> Mismatch:
        """The first mismatch, with what the rest of the step tells about it."""
        finding, report, rearranges = first.finding, self.report, self._pairing.may_rearrange
        if finding.role == "gradient":
            owners = {
                p.layer for p, found in zip(pairs, report.findings, strict=True) if not found.ok
            }
            layer = culprit(parallel, again, owners, report.mesh, rearranges)
            first = replace(first, layer=layer or first.layer)
        elif rearranges and not self._apart:
            fix = (
                "The reference is the model without its plans. If it is written for the axes that "
                "a plan gives it, name the build as the reference too."
            )
            finding = replace(finding, fix=f"{finding.fix} {fix}".strip())
        if parallel.error:
            raised = f"Later the run raised {type(parallel.error).__name__}: {parallel.error}"
            finding = replace(finding, message=f"{finding.message} {raised}")
        return replace(first, finding=finding)

    def _compare_updates(self, parallel: Update) -> None:
        single, pairing = self._single, self._pairing
        weights = {parameter: parameter.value for parameter in single.parameters.values()}
        before = Update(weights, single.buffer_values(), {}, None, single.master_values())
        start, census = single.snapshot(), Census()
        pairs = pairing.updates(parallel, single.update(census, keep_clipped=pairing.clips), before)
        judge = Judge(pairs, self.report.mesh)
        if (findings := judge.tight_findings()) is not None:
            return self._record(judge, findings)
        # An optimizer that is written with ops may sum over a weight, and so has noise too.
        end = single.snapshot()
        start.restore()
        twin = single.update(Recast(FLOAT64), keep_clipped=pairing.clips)
        twins = {pair.name: pair.reference for pair in pairing.updates(parallel, twin, before)}
        end.restore()
        # Its result is stored as the reference's is, since that rounding is the same in both runs.
        stored = {p.name: twins[p.name].astype(p.reference.dtype) for p in pairs if p.name in twins}
        precision = lowest([_stored_precision(judge), lowest_of(census.dtypes)])
        self._record(judge, judge.findings(precision, [stored]))

    def _record(self, judge: Judge, findings: Sequence[Finding]) -> None:
        """Add the findings to the report. If all is well, the reference goes on from there."""
        report, coverage = self.report, self.report.coverage
        for pair, finding in zip(judge.pairs, findings, strict=True):
            report.findings.append(replace(finding, step=self._index) if self._index else finding)
            if not finding.ok and report.ok:
                report.first = Mismatch(self._index, pair.layer, report.findings[-1])
            counted, name = coverage.compared[pair.role], _counted_as(pair)
            if finding.undecided:
                coverage.undecided[pair.name] = None
            elif name not in counted and not finding.noted and _shows_something(pair):
                counted.add(name)
                if len(coverage.ranks) < report.mesh.size:
                    coverage.ranks.update(finding.rank_errors)
        if report.ok:
            judge.hand_over()


def _counted_as(pair: Pair) -> str:
    """A weight and its master copy have one update between them."""
    kind, _, name = pair.name.partition(".")
    return f"weight.{name}" if (pair.role, kind) == ("update", "master") else pair.name


def _shows_something(pair: Pair) -> bool:
    """A weight that stays as it was says nothing about the optimizer."""
    if pair.before is None:
        return pair.role != "update"
    return not np.array_equal(whole(pair.reference), whole(pair.before))


def _stored_precision(judge: Judge) -> Precision:
    return lowest_of({value.dtype for pair in judge.pairs for value in pair.values})


def _closeness(finding: Finding) -> tuple[bool, float]:
    measured = finding.tolerance and not finding.undecided
    return not finding.ok, finding.error / finding.tolerance if measured else -1.0
