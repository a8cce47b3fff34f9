"""Compare a tensor's pieces with its reference: the engine of check, verify and assert_matches."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from simmesh.compare.diagnoses import TELLING, Cause, diagnose
from simmesh.compare.diagnoses.placement import misshapen
from simmesh.compare.diagnoses.unexplained import unexplained
from simmesh.compare.evidence import Evidence, Suspect
from simmesh.compare.finding import Finding, listing
from simmesh.compare.kinks import looks_kinked, switched_share
from simmesh.compare.limits import Context, Limits
from simmesh.compare.tiling import Declared, Tiling, tilings
from simmesh.formats.stored import Array
from simmesh.layout import (
    Layout,
    LayoutError,
    PlacementsLike,
    ProcessMesh,
    R,
    as_mesh,
    as_placements,
    format_placements,
)

__all__ = ["Context", "Finding", "assert_matches", "compare"]

_MAX_SUSPECTS = 6  # inferred layouts that are diagnosed, when none fits


def assert_matches(
    reference: ArrayLike,
    pieces: Mapping[int, ArrayLike],
    mesh: ProcessMesh | str,
    placements: PlacementsLike | None = None,
    *,
    tolerance: float | None = None,
    precision: DTypeLike | None = None,
    name: str = "tensor",
) -> None:
    """Raise AssertionError, with the diagnosis, unless the ranks' pieces make up the reference.

    Without `placements`, any plain Shard or Replicate will do. The tolerance follows from the
    dtypes, or from `precision` if the run computed in a lower one.
    """
    __tracebackhide__ = True  # pytest shows the caller's line, not ours
    if not isinstance(pieces, Mapping):
        raise ValueError(f"the pieces must be a dict of rank to array, not {type(pieces).__name__}")
    arrays = {rank: _numbers(piece, f"rank {rank}'s piece") for rank, piece in pieces.items()}
    expected = _numbers(reference, "the reference")
    finding = compare(name, expected, arrays, mesh, placements, Context(precision, tolerance))
    if not finding.ok:
        raise AssertionError(finding)


def _numbers(value: ArrayLike, what: str) -> Array:
    array = np.asarray(value)
    if array.dtype.kind in "OSUMm":
        raise ValueError(f"{what} is not an array of numbers: it has the dtype {array.dtype}")
    return array


def compare(
    name: str,
    reference: Array,
    pieces: Mapping[int, Array],
    mesh: ProcessMesh | str,
    placements: PlacementsLike | None = None,
    context: Context | None = None,
) -> Finding:
    """Whether the pieces, by rank, make up the reference, and if not, why.

    Ranks without a piece are left out: the placements describe the sub-mesh of the others. With
    no placements, they are inferred.
    """
    mesh = as_mesh(mesh)
    declared = (None,) * mesh.ndim if placements is None else as_placements(placements)
    return compare_declared(
        name, np.asarray(reference), pieces, mesh, declared, context or Context()
    )


def compare_declared(
    name: str,
    reference: Array,
    pieces: Mapping[int, Array],
    mesh: ProcessMesh,
    declared: Declared,
    context: Context,
) -> Finding:
    """As `compare`, where the placements of some mesh dims are known and the rest inferred."""
    spelled = None if None in declared else format_placements(p or R for p in declared)
    Layout(mesh, [p or R for p in declared], reference.shape)  # refuses what cannot be
    if strangers := [rank for rank in pieces if rank not in mesh.positions]:
        raise LayoutError(f"{name} has pieces on {listing('rank', strangers)}, outside of {mesh}")
    if not pieces:
        fix = "Look for a layer that no rank builds or runs, or that has another name there."
        return Finding(name, False, spelled, cause="missing", message="No rank holds it.", fix=fix)
    with np.errstate(all="ignore"):
        evidence = Evidence(name, reference, pieces, mesh, context)
        if len(pieces) < evidence.holders.size:
            return _unmeasured(evidence, spelled, _gap(evidence))
        candidates = list(tilings(evidence.holders, declared, reference.shape, evidence.shapes))
        if not candidates:
            return _unmeasured(evidence, spelled, misshapen(evidence, declared))
        return _judge(_suspects(evidence, candidates, inferred=spelled is None))


def _gap(evidence: Evidence) -> Cause:
    absent = tuple(rank for rank in evidence.holders.ranks if rank not in evidence.shapes)
    return Cause(
        "shape",
        f"There is a gap: it is absent from {listing('rank', absent)} of {evidence.holders}.",
        "Record it on those ranks too, as an empty array if they hold none of it.",
        ranks=absent,
    )


def _suspects(evidence: Evidence, candidates: list[Tiling], inferred: bool) -> list[Suspect]:
    """A tiling that is plainly right, or else those that come nearest."""

    def under(tiling: Tiling, give_up: float = math.inf) -> Suspect:
        errors = evidence.measure(tiling, give_up)
        return Suspect(evidence, tiling, errors, evidence.limits(errors), inferred)

    if len(candidates) > 1:
        for tiling in candidates:
            suspect = under(tiling, evidence.hopeless)
            if _beyond_doubt(suspect).allow(suspect.errors):
                return [suspect]
    nearest = sorted(map(under, candidates), key=lambda each: each.errors.whole)[:_MAX_SUSPECTS]
    # Unrelated values are off by 1 or more. A layout that does far better is the real one.
    least = nearest[0].errors.whole
    return [each for each in nearest if least > 0.6 or each.errors.whole <= 1.25 * least]


def _beyond_doubt(suspect: Suspect) -> Limits:
    """Errors so small that no pattern in them would count."""
    evidence = suspect.evidence
    if evidence.stick.exact or evidence.context.tolerance is not None:
        return suspect.limits
    unit = evidence.subject.unit
    if not evidence.precision.coarse:
        # Where one token dominates a gradient, rounding that token's share scales all of it. So
        # only limits that were widened for switched ReLUs leave room for doubt.
        return Limits(min(12 * unit, suspect.limits.whole), min(80 * unit, suspect.limits.row))
    return Limits(min(unit / 2, suspect.limits.whole), min(2 * unit, suspect.limits.row))


def _judge(suspects: list[Suspect]) -> Finding:
    best = suspects[0]
    evidence, errors = best.evidence, best.errors
    if _beyond_doubt(best).allow(errors):
        return _passed(best)
    if not best.limits.allow(errors) and looks_kinked(best):
        limits = evidence.context.limits(evidence.subject, errors, kinked=True)
        best = replace(best, limits=limits) if limits.allow(errors) else best
    within = best.limits.allow(errors)
    if within or _is_noise(best):
        # Rounding could be this large, but it would not follow a pattern.
        doubtful = [
            replace(each, limits=_beyond_doubt(each)) if within else each for each in suspects
        ]
        for suspect in doubtful if evidence.reference.size >= 8 else []:
            if cause := diagnose(suspect, TELLING):
                return _failed(suspect, cause)
        return _passed(best) if within else _passed_as_noise(best)
    findings = []
    for suspect in map(replace, suspects):  # copies, whose assembled tensors are let go in turn
        findings.append(_failed(suspect, diagnose(suspect) or unexplained(suspect)))
        if findings[-1].cause not in ("replicas_differ", "unexplained"):
            return findings[-1]
    # Under a layout that is not the real one, replicas differ as a matter of course.
    return min(findings, key=lambda finding: finding.cause == "replicas_differ")


def _is_noise(suspect: Suspect) -> bool:
    evidence, by_rank = suspect.evidence, suspect.errors.by_rank
    for block in suspect.tiling.blocks:  # one replica that is right shows that there is a signal
        errors = [by_rank[ranks[0]] for ranks in block.copies]
        if min(errors) < min(max(errors) / 10, suspect.limits.whole):
            return False
    return not evidence.stick.exact and evidence.context.is_noise(
        evidence.subject, evidence.stick, suspect.errors
    )


def _finding(suspect: Suspect, ok: bool) -> Finding:
    error, tolerance = suspect.limits.tightest(suspect.errors)
    name, rank_errors = suspect.evidence.name, suspect.errors.by_rank
    return Finding(name, ok, str(suspect.tiling), error, tolerance, rank_errors=rank_errors)


def _passed(suspect: Suspect) -> Finding:
    evidence, finding = suspect.evidence, _finding(suspect, True)
    if evidence.stick.exact:
        return finding
    evidence.context.learn(evidence.subject, suspect.errors, switched_share(suspect))
    if evidence.stick.has_masks and np.isnan(evidence.reference).any():
        return replace(finding, message="Both runs have NaN, in the same places.")
    return finding


def _passed_as_noise(suspect: Suspect) -> Finding:
    """Its relative error means nothing, so the finding gives the error as a share of the floor."""
    evidence, errors = suspect.evidence, suspect.errors
    size = evidence.stick.rms_error(errors)
    floor = evidence.context.noise_floor(evidence.subject)
    error = size / floor * suspect.limits.whole
    return replace(
        _finding(suspect, True),
        error=error,
        tolerance=suspect.limits.whole,
        message=f"Rounding noise: it is off by {size:.2g} (RMS), and the floor is {floor:.2g}.",
        rank_errors=dict.fromkeys(errors.by_rank, error),
    )


def _failed(suspect: Suspect, cause: Cause) -> Finding:
    by_rank = suspect.errors.by_rank
    bar = min(suspect.limits.row, max(by_rank.values()) / 3)
    ranks = tuple(sorted(rank for rank, error in by_rank.items() if error > bar))
    return _with_cause(_finding(suspect, False), cause, ranks)


def _unmeasured(evidence: Evidence, placements: str | None, cause: Cause) -> Finding:
    ranks = cause.ranks or tuple(sorted(evidence.shapes))
    errors = dict.fromkeys(ranks, math.inf)
    return _with_cause(Finding(evidence.name, False, placements, rank_errors=errors), cause, ranks)


def _with_cause(finding: Finding, cause: Cause, ranks: tuple[int, ...]) -> Finding:
    return replace(
        finding,
        cause=cause.name,
        mesh_dim=cause.mesh_dim,
        factor=cause.factor,
        ranks=cause.ranks or ranks,
        message=cause.evidence,
        fix=cause.fix,
    )
