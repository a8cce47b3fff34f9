"""Values that are in the right places, and off by some simple arithmetic."""

import math
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, group_sizes, only_dim, probes, spell_groups
from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import listing
from simmesh.compare.measure import as_index
from simmesh.formats.precision import is_exact
from simmesh.formats.stored import Array, Shape, headers

_SAMPLE = 4096  # values from which a factor is fitted
_GLIMPSE = 256  # values by which an addend is screened
_NEIGHBOURS = 64  # of the tensors with the same shape, so many are tried as addends


def nonfinite(suspect: Suspect) -> Cause | None:
    """NaN or infinity where the reference has something else."""
    if math.isfinite(suspect.errors.worst) and not suspect.evidence.stick.exact:
        return None
    evidence, counts = suspect.evidence, {}
    for block in suspect.tiling.blocks:
        expected = evidence.reference[as_index(block.axes)]
        for ranks in block.copies:
            values = evidence.copy(suspect.tiling.layout, ranks).values
            alike = (values == expected) | (np.isnan(values) & np.isnan(expected))
            if bad := int((~np.isfinite(values) & ~alike).sum()):
                sources = [r for r in ranks if not np.isfinite(evidence.piece(r)).all()]
                counts[tuple(sources or ranks)] = bad
    if not counts:
        return None
    ranks = tuple(sorted(rank for group in counts for rank in group))
    return Cause(
        "nonfinite",
        f"NaN or infinity that the reference does not have, in up to {max(counts.values())} "
        f"values of a piece, on {listing('rank', ranks)}.",
        "Look for what only a shard meets: a row that is wholly masked, a mean over no tokens, a "
        "buffer that was never filled, or an fp16 sum that overflows.",
        ranks=ranks,
    )


def scaled(suspect: Suspect) -> Cause | None:
    """The whole tensor is a factor times the reference."""
    evidence = suspect.evidence
    actual, expected = _samples(suspect)
    peak = np.abs(expected).max(initial=0)
    if not peak:
        return None
    actual, expected = actual / peak, expected / peak
    factor = float((np.vdot(expected, actual) / np.vdot(expected, expected)).real)
    if not factor or not _promising(actual - expected, actual / factor - expected):
        return None
    near = max(min(suspect.limits.whole / 2, 0.03), 1e-9)
    for size, groups in group_sizes(evidence.mesh).items():
        for top, bottom in ((size, 1), (1, size)):
            close = abs(factor * bottom / top - 1) <= near
            if close and suspect.mended_by(partial(_divide, top, bottom)):
                return _scaled_by_group(top, bottom, groups)
    # A few numbers fit some factor by chance, so for them only a group's size counts.
    telling = np.unique(expected[np.abs(expected) > suspect.limits.whole]).size
    enough = telling >= (6 if evidence.precision.coarse else 2) and not evidence.stick.exact
    if enough and suspect.mended_by(partial(_divide, factor, 1)):
        return Cause(
            "scaled",
            f"It is {factor:.6g} times the reference, which is no group's size.",
            "Look at the divisor (token count, micro-batches), a loss scale, or clipping.",
            factor=factor,
        )
    return None


def _divide(top: float, bottom: int, values: Array) -> None:
    values *= bottom
    values /= top


def _scaled_by_group(top: int, bottom: int, groups: list[tuple[str, ...]]) -> Cause:
    over = spell_groups(groups)
    if top > 1:
        evidence = f"It is {top} times the reference, and {top} is the size of {over}."
        fix = f"Look for a sum over {over} that should be a mean, or one that is taken twice."
    else:
        evidence = f"It is 1/{bottom} of the reference, and {bottom} is the size of {over}."
        fix = f"Look for a mean over {over} that should be a sum, or a division made twice."
    return Cause("scaled", evidence, fix, only_dim(groups), top / bottom)


def addend_repeated(suspect: Suspect) -> Cause | None:
    """The error is N-1 times another tensor: each of N ranks added it before their sum."""
    evidence = suspect.evidence
    sizes = group_sizes(evidence.mesh)
    if not sizes or suspect.expected.size < 2 or evidence.stick.exact:
        return None
    shape, references = evidence.reference.shape, evidence.context.references
    at = np.unravel_index(probes(math.prod(shape), _GLIMPSE), shape)
    excess = _excess(suspect, at)
    glimpses = evidence.context.glimpses
    for name in _addends(suspect):
        if (name, shape) not in glimpses:
            glimpses[name, shape] = np.broadcast_to(references[name], shape)[at]
        for size, groups in sizes.items():
            if not _promising(
                excess, excess - (size - 1) * glimpses[name, shape].astype(excess.dtype)
            ):
                continue
            if suspect.mended_by(partial(_subtract, size - 1, references[name], shape)):
                return Cause(
                    "addend_repeated",
                    f"It exceeds the reference by {size - 1} x {name}: each of the {size} ranks "
                    f"of {spell_groups(groups)} added that before their sum.",
                    f"Add {name} once, after the all-reduce.",
                    only_dim(groups),
                )
    return None


def _subtract(times: int, addend: Array, shape: Shape, values: Array) -> None:
    view = values.reshape(shape)
    view -= times * addend.astype(values.dtype, copy=False)


def _addends(suspect: Suspect) -> Iterator[str]:
    """The other reference tensors whose shape could be the error's, nearest in the run first."""
    evidence = suspect.evidence
    described = headers(evidence.context.references)
    names = list(described)
    here = names.index(evidence.name) if evidence.name in described else len(names)
    repeats = cache(partial(_error_repeats, suspect))
    full_sized = 0
    for index in sorted(range(len(names)), key=lambda index: abs(index - here)):
        header = described[names[index]]
        if index != here and not is_exact(header.dtype) and repeats(header.shape):
            full = header.shape == evidence.reference.shape
            full_sized += full
            if not full or full_sized <= _NEIGHBOURS:
                yield names[index]


def _error_repeats(suspect: Suspect, addend: Shape) -> bool:
    """Whether the error is alike along the axes over which this shape is broadcast."""
    shape = suspect.evidence.reference.shape
    padded = (1,) * (len(shape) - len(addend)) + addend
    if len(padded) > len(shape) or any(a not in (1, n) for a, n in zip(padded, shape, strict=True)):
        return False
    at = np.unravel_index(probes(math.prod(shape), _GLIMPSE), shape)
    moved = tuple(i if a == n else (i + 1) % n for i, a, n in zip(at, padded, shape, strict=True))
    here, there = _excess(suspect, at), _excess(suspect, moved)
    return bool(np.linalg.norm(here - there) <= np.linalg.norm(here))


def _excess(suspect: Suspect, at: tuple[Array, ...]) -> Array:
    reference = suspect.evidence.reference
    actual, expected = _unmasked(
        suspect, suspect.actual.reshape(reference.shape)[at], reference[at]
    )
    excess: Array = actual - expected
    return excess


def _promising(before: Array, after: Array) -> bool:
    """Whether a correction halves the error in a sample. That saves trying it on the whole."""
    return bool(np.linalg.norm(after) <= np.linalg.norm(before) / 2)


def _samples(suspect: Suspect) -> tuple[Array, Array]:
    """Values of both runs from all over the tensor, and from the row that is most wrong."""
    actual, expected, errors = suspect.actual, suspect.expected, suspect.errors.rows
    at = probes(actual.size, _SAMPLE)
    if actual.size > _SAMPLE:  # a sparse tensor would give only zeros
        width = actual.shape[-1]
        at = np.concatenate([at, errors.argmax() * width + probes(width, _SAMPLE)])
    return _unmasked(suspect, actual.flat[at], expected.flat[at])


def _unmasked(suspect: Suspect, actual: Array, expected: Array) -> tuple[Array, Array]:
    """Both in 64 bits, with zeros where the reference is masked."""
    stick = suspect.evidence.stick
    wide, masks = np.promote_types(stick.dtype, np.float64), stick.masks(expected)
    return np.where(masks, 0, actual.astype(wide)), np.where(masks, 0, expected.astype(wide))
