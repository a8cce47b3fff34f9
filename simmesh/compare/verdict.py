"""Compare a tensor's pieces with its reference: the engine of check, verify and assert_matches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from simmesh.compare.evidence import Evidence, Suspect
from simmesh.compare.finding import NOT_HELD, Finding, listing
from simmesh.compare.limits import JUMP, WIDEST, Context, Limits
from simmesh.compare.measure import block_of
from simmesh.compare.tiling import Declared, Tiling, tilings
from simmesh.formats.stored import Array, Shape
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

if TYPE_CHECKING:  # the diagnoses are imported once a tensor needs them
    from simmesh.compare.diagnoses import Cause

__all__ = ["Context", "Finding", "assert_matches", "compare"]

_MAX_SUSPECTS = 6  # inferred layouts that are diagnosed, when none fits
_STEP = (
    "For a weight, look at the optimizer's settings and state, at clipping, and at what is copied "
    "back. For a buffer, look at the statistic that it follows."
)
SETTLE = "Give a twin (the reference run again in a higher precision), or run both in float64."


def assert_matches(
    reference: ArrayLike,
    pieces: Mapping[int, ArrayLike],
    mesh: ProcessMesh | str,
    placements: PlacementsLike | None = None,
    *,
    tolerance: float | None = None,
    precision: DTypeLike | None = None,
    name: str = "tensor",
    twin: ArrayLike | None = None,
) -> None:
    """Raise AssertionError, with the diagnosis, unless the ranks' pieces make up the reference.

    `pieces` maps each rank of `mesh` to its part of `reference`. Without `placements`, any plain
    Shard or Replicate will do. The relative `tolerance` follows from the dtypes, or from
    `precision` if the run computed in a lower one, or from `twin`, the reference as computed in a
    higher one. An error that is undecided raises too. `name` is for the message, and one such as
    `grad.w` gives a gradient's limits.

    >>> import simmesh as sm
    >>> sm.assert_matches([1.0, 2.0], {0: [1.0], 1: [2.0]}, "tp=2")
    """
    __tracebackhide__ = True  # pytest shows the caller's line, not ours
    if not isinstance(pieces, Mapping):
        raise ValueError(f"the pieces must be a dict of rank to array, not {type(pieces).__name__}")
    arrays = {rank: _numbers(piece, f"rank {rank}'s piece") for rank, piece in pieces.items()}
    expected = _numbers(reference, "the reference")
    twins = {} if twin is None else {name: _numbers(twin, "the twin")}
    if twins and twins[name].shape != expected.shape:
        raise ValueError(f"the twin has shape {twins[name].shape}, the reference {expected.shape}")
    context = Context(precision, tolerance, twins=twins)
    finding = compare(name, expected, arrays, mesh, placements, context)
    if not finding.matches:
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
    context, reference = context or Context(), np.asarray(reference)
    Layout(mesh, [p or R for p in declared], reference.shape)  # refuses what cannot be
    if strangers := [rank for rank in pieces if rank not in mesh.positions]:
        raise LayoutError(f"{name} has pieces on {listing('rank', strangers)}, outside of {mesh}")
    if not pieces:
        return missing(name, context, declared)
    with np.errstate(all="ignore"):
        evidence = Evidence(name, reference, pieces, mesh, context)
        if not (candidates := by_shape(evidence, declared)):
            return untiled(evidence, declared)
        suspects = nearest(evidence, candidates, inferred=None in declared)
        finding = judge(suspects)
        learn(suspects[0], finding)
        return finding


def _spelled(declared: Declared) -> str | None:
    return None if None in declared else format_placements(p or R for p in declared)


def missing(name: str, context: Context, declared: Declared = (None,)) -> Finding:
    fix = "Look for a layer that no rank builds or runs, or that has another name there."
    finding = Finding(name, False, _spelled(declared), role=context.role_of(name))
    return replace(finding, cause="missing", message=NOT_HELD, fix=fix)


def by_shape(evidence: Evidence, declared: Declared) -> list[Tiling]:
    """The tilings that the pieces' shapes allow, on the sub-mesh of the ranks that hold one."""
    holders = evidence.holders
    if len(evidence.shapes) < holders.size or _absent_terms(evidence, declared):
        return []
    shapes = tuple([evidence.shapes[rank] for rank in holders.ranks])
    return _tilings(holders, declared, evidence.reference.shape, shapes)


@lru_cache(maxsize=64)  # a model's layers are alike
def _tilings(
    mesh: ProcessMesh, declared: Declared, shape: Shape, shapes: tuple[Shape, ...]
) -> list[Tiling]:
    return list(tilings(mesh, declared, shape, dict(zip(mesh.ranks, shapes, strict=True))))


def _absent_terms(evidence: Evidence, declared: Declared) -> tuple[int, ...]:
    """The ranks without a piece, along a dim whose every position is declared to have one."""
    mesh, holders = evidence.mesh, evidence.holders
    for dim, placement in enumerate(declared):
        if placement and placement != R and holders.shape[dim] < mesh.shape[dim]:
            line = next(g for g in mesh.groups(dim) if holders.ranks[0] in g)
            return tuple(rank for rank in line if rank not in evidence.shapes)
    return ()


def untiled(evidence: Evidence, declared: Declared) -> Finding:
    """The finding for pieces that cannot be put together."""
    from simmesh.compare.diagnoses import Cause
    from simmesh.compare.diagnoses.placement import misshapen

    gap = tuple(rank for rank in evidence.holders.ranks if rank not in evidence.shapes)
    if absent := gap or _absent_terms(evidence, declared):
        message = f"There is a gap: it is absent from {listing('rank', absent)} of {evidence.mesh}."
        fix = "Record it on those ranks too, as an empty array if they hold none of it."
        cause = Cause("shape", message, fix, ranks=absent)
    else:
        cause = misshapen(evidence, declared)
    return unmeasured(evidence, cause, _spelled(declared))


def unmeasured(evidence: Evidence, cause: Cause, placements: str | None = None) -> Finding:
    ranks = cause.ranks or tuple(sorted(set(map(evidence.rank_of, evidence.shapes))))
    errors, role = dict.fromkeys(ranks, math.inf), evidence.subject.role
    finding = Finding(evidence.name, False, placements, rank_errors=errors, role=role)
    return with_cause(finding, cause, ranks)


def nearest(evidence: Evidence, candidates: Sequence[Tiling], inferred: bool) -> list[Suspect]:
    """A tiling that is plainly right, or else those that come nearest."""
    for tiling in candidates if len(candidates) > 1 else ():
        suspect = evidence.under(tiling, evidence.hopeless, inferred)
        if is_quiet(suspect):
            return [suspect]
    suspects = [evidence.under(tiling, math.inf, inferred) for tiling in candidates]
    return best_of(suspects)


def best_of(suspects: list[Suspect]) -> list[Suspect]:
    ranked = sorted(suspects, key=lambda each: each.errors.whole)[:_MAX_SUSPECTS]
    # Unrelated values are off by 1 or more. A layout that does far better is the real one.
    least = ranked[0].errors.whole
    return [each for each in ranked if least > 0.6 or each.errors.whole <= 1.25 * least]


def is_quiet(suspect: Suspect) -> bool:
    """A match, with an error too small to hold a pattern."""
    evidence = suspect.evidence
    wide = evidence.precision.coarse and evidence.context.tolerance is None
    return suspect.matches and (not wide or suspect.errors.whole <= suspect.match.whole / 2)


def judge(suspects: list[Suspect]) -> Finding:
    """The verdict under the first of these tilings. The others may tell the cause better."""
    best = suspects[0]
    within = best.matches or best.reach.allow(best.errors)
    if within or is_noise(best):
        if cause := _proof_of_a_bug(best, suspects):
            return failed(best, cause)
        return _passed(best) if within else _passed_as_noise(best)
    from simmesh.compare.diagnoses import diagnose
    from simmesh.compare.diagnoses.unexplained import unexplained

    findings = []
    for suspect in map(replace, suspects):  # copies, whose assembled tensors are let go in turn
        cause = diagnose(suspect) or _by_its_factor(suspect, unexplained(suspect))
        if cause.name not in ("replicas_differ", "unexplained"):
            return failed(suspect, cause)
        findings.append(failed(suspect, cause))
    # Under a layout that is not the real one, replicas differ as a matter of course.
    return min(findings, key=lambda finding: finding.cause == "replicas_differ")


def _by_its_factor(suspect: Suspect, otherwise: Cause) -> Cause:
    """In 16 bits a small factor does not stand out from the rounding, yet the rows agree on it."""
    from simmesh.compare.diagnoses.values import scaled_by

    evidence, whole = suspect.evidence, suspect.errors.whole
    factor = evidence.context.factor(evidence.subject, suspect.errors)
    if factor and math.sqrt(max(whole**2 - (factor - 1) ** 2, 0)) <= suspect.match.whole:
        return scaled_by(evidence, factor)
    return otherwise


def _proof_of_a_bug(best: Suspect, suspects: list[Suspect]) -> Cause | None:
    """Rounding could be this large, but it follows no pattern, and is the same on each replica."""
    evidence, errors, context = best.evidence, best.errors, best.evidence.context
    if evidence.stick.exact or not errors.whole:
        return None
    factor = context.factor(evidence.subject, errors)
    finer = evidence.ours.eps < evidence.precision.eps and context.tolerance is None
    uneven = finer and context.replicas_agree and not errors.replicas_agree
    if is_quiet(best) and not factor and not uneven:
        return None
    from simmesh.compare.diagnoses import TELLING, diagnose
    from simmesh.compare.diagnoses.replicas import replicas_differ
    from simmesh.compare.diagnoses.rows import rows_dropped
    from simmesh.compare.diagnoses.unexplained import unexplained
    from simmesh.compare.diagnoses.values import scaled, scaled_by

    if not is_quiet(best) and evidence.reference.size >= JUMP:
        for suspect in suspects:
            if cause := diagnose(suspect, TELLING):
                return cause
    if factor:
        return scaled(best) or scaled_by(evidence, factor)
    if errors.worst > WIDEST and (cause := rows_dropped(best)):
        return cause
    if not best.matches and _has_a_blank_piece(best):
        return diagnose(best) or unexplained(best)
    return replicas_differ(best, Limits(evidence.ours.unit, math.inf)) if uneven else None


def _has_a_blank_piece(suspect: Suspect) -> bool:
    """Noise is never all zeros, unless it underflows or the reference is far finer."""
    evidence = suspect.evidence
    if not evidence.precision.coarse or evidence.theirs.eps < evidence.ours.eps:
        return False
    for block in suspect.tiling.blocks:
        expected = np.abs(block_of(evidence.reference, block.axes))
        if np.count_nonzero(expected > JUMP * evidence.precision.tiny) >= JUMP and not all(
            copy.values.any() for copy in evidence.copies(suspect.tiling, block)
        ):
            return True
    return False


def is_noise(suspect: Suspect) -> bool:
    """Whether the error, though large for the tensor, is too small to mean anything."""
    evidence, errors, precision = suspect.evidence, suspect.errors, suspect.evidence.precision
    size = evidence.stick.rms_error(errors)
    if evidence.stick.exact or not size <= evidence.context.noise_floor(evidence.subject):
        return False
    for block in suspect.tiling.blocks:  # one replica that is right shows that there is a signal
        own = [errors.by_rank[evidence.rank_of(keys[0])] for keys in block.copies]
        if min(own) < min(max(own) / JUMP, suspect.match.whole):
            return False
    # Noise is everywhere. Where most rows agree, there is a signal, and the others are wrong.
    patchy = errors.typical < min(precision.unit, errors.worst / JUMP**2)
    return not (patchy and precision.coarse and size > 2 * precision.tiny)


def learn(suspect: Suspect, finding: Finding) -> None:
    """Tell the context of the rounding in a tensor that passed."""
    if finding.ok and (suspect.matches or suspect.reach.allow(suspect.errors)):
        suspect.evidence.context.learn(suspect.evidence.subject, suspect.errors)


def _finding(suspect: Suspect, ok: bool, limits: Limits) -> Finding:
    evidence, errors = suspect.evidence, suspect.errors
    return Finding(
        evidence.name,
        ok,
        str(suspect.tiling),
        *limits.tightest(errors),
        rank_errors=errors.by_rank,
        role=evidence.subject.role,
    )


def _passed(suspect: Suspect) -> Finding:
    evidence, finding = suspect.evidence, _finding(suspect, True, suspect.match)
    if not suspect.matches:
        message = f"It is off by {finding.error:.2g}, which could be rounding or a bug."
        fix = "Run both in float64." if evidence.subject.twin else SETTLE
        return replace(finding, undecided=True, message=message, fix=fix)
    if evidence.stick.has_masks and np.isnan(evidence.reference).any():
        return replace(finding, message="Both runs have NaN, in the same places.")
    return finding


def _passed_as_noise(suspect: Suspect) -> Finding:
    """Its relative error means nothing, so the finding gives the error as a share of the floor."""
    evidence, errors = suspect.evidence, suspect.errors
    size, floor = evidence.stick.rms_error(errors), evidence.context.noise_floor(evidence.subject)
    error = size / floor * suspect.match.whole
    # With few digits, the floor is high enough to cover a small gradient that is real.
    undecided = evidence.precision.coarse and size > 2 * evidence.precision.tiny
    return replace(
        _finding(suspect, True, suspect.match),
        error=error,
        tolerance=suspect.match.whole,
        message=f"Rounding noise: it is off by {size:.2g} (RMS), and the floor is {floor:.2g}.",
        fix=SETTLE * undecided,
        rank_errors=dict.fromkeys(errors.by_rank, error),
        undecided=undecided,
    )


def failed(suspect: Suspect, cause: Cause) -> Finding:
    limits = suspect.match if suspect.reach.allow(suspect.errors) else suspect.reach
    return with_cause(_finding(suspect, False, limits), cause, suspect.wrong_ranks)


def with_cause(finding: Finding, cause: Cause, ranks: tuple[int, ...]) -> Finding:
    if finding.role == "update" and cause.name not in ("shape", "nonfinite"):
        # Ranks that differ are a lead of their own, and a buffer has no optimizer.
        own = cause.name in ("unreduced", "replicas_differ")
        cause = replace(cause, name="wrong_update", fix=cause.fix if own else _STEP)
    return replace(
        finding,
        ok=False,
        cause=cause.name,
        mesh_dim=cause.mesh_dim,
        factor=cause.factor,
        ranks=cause.ranks or ranks,
        message=cause.evidence,
        fix=cause.fix,
    )
