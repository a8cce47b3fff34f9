"""Values that are in the right places, and off by some simple arithmetic."""

import math
from collections.abc import Iterator

import numpy as np

from simmesh.oracle.diagnoses.cause import Cause, group_sizes, only_dim, spell_groups
from simmesh.oracle.evidence import Mismatch
from simmesh.oracle.files.stored import Array, headers
from simmesh.oracle.finding import listing
from simmesh.oracle.measure import select

_SAMPLE = 1 << 16
_NEIGHBOURS = 8  # addends as large as the tensor are sought this far from it, to save reading


def nonfinite(mismatch: Mismatch) -> Cause | None:
    """NaN or infinity where the reference has something else."""
    if math.isfinite(mismatch.errors.worst) and not mismatch.evidence.stick.exact:
        return None
    evidence, counts = mismatch.evidence, {}
    for block in mismatch.tiling.blocks:
        expected = evidence.reference[select(block.axes)]
        for ranks in block.copies:
            values = evidence.copy(mismatch.tiling.layout, ranks).values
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


def scaled(mismatch: Mismatch) -> Cause | None:
    """The whole tensor is a factor times the reference."""
    evidence = mismatch.evidence
    actual, expected = _sample(mismatch, mismatch.actual), _sample(mismatch, mismatch.expected)
    peak = np.abs(expected).max(initial=0)
    if not peak:
        return None
    actual, expected = actual / peak, expected / peak
    factor = float((np.vdot(expected, actual) / np.vdot(expected, expected)).real)
    if not factor or not math.isfinite(factor):
        return None
    # A few numbers fit some factor by chance, so for them only a group's size counts.
    telling = np.unique(expected[np.abs(expected) > mismatch.limits.whole]).size
    enough = telling >= (6 if evidence.precision.coarse else 2) and not evidence.stick.exact
    near = max(min(mismatch.limits.whole / 2, 0.03), 1e-9)
    for size, groups in group_sizes(evidence.mesh).items():
        for top, bottom in ((size, 1), (1, size)):
            close = abs(factor * bottom / top - 1) <= near
            if close and mismatch.mended_by(_wide(mismatch) * bottom / top):
                return _scaled_by_group(top, bottom, groups)
    if enough and mismatch.mended_by(_wide(mismatch) / factor):
        return Cause(
            "scaled",
            f"It is {factor:.6g} times the reference, which is no group's size.",
            "Look at the divisor (token count, micro-batches), a loss scale, or clipping.",
            factor=factor,
        )
    return None


def _scaled_by_group(top: int, bottom: int, groups: list[tuple[str, ...]]) -> Cause:
    over = spell_groups(groups)
    if top > 1:
        evidence = f"It is {top} times the reference, and {top} is the size of {over}."
        fix = f"Look for a sum over {over} that should be a mean, or one that is taken twice."
    else:
        evidence = f"It is 1/{bottom} of the reference, and {bottom} is the size of {over}."
        fix = f"Look for a mean over {over} that should be a sum, or a division made twice."
    return Cause("scaled", evidence, fix, only_dim(groups), top / bottom)


def addend_repeated(mismatch: Mismatch) -> Cause | None:
    """The error is N-1 times another tensor: each of N ranks added it before their sum."""
    sizes = group_sizes(mismatch.evidence.mesh)
    if not sizes or mismatch.expected.size < 2 or mismatch.evidence.stick.exact:
        return None
    excess = _sample(mismatch, mismatch.actual) - _sample(mismatch, mismatch.expected)
    for name, addend in _addends(mismatch):
        sample = _sample(mismatch, addend)
        for size, groups in sizes.items():
            promising = np.linalg.norm(excess - (size - 1) * sample) <= np.linalg.norm(excess) / 2
            if promising and mismatch.mended_by(mismatch.actual - (size - 1) * addend):
                over = spell_groups(groups)
                return Cause(
                    "addend_repeated",
                    f"It exceeds the reference by {size - 1} x {name}: each of the {size} ranks "
                    f"of {over} added that before their sum.",
                    f"Add {name} once, after the all-reduce.",
                    only_dim(groups),
                )
    return None


def _addends(mismatch: Mismatch) -> Iterator[tuple[str, Array]]:
    """The other reference tensors that broadcast to this one, nearest in the run first."""
    evidence = mismatch.evidence
    shape, references = evidence.reference.shape, evidence.context.references
    described = headers(references)
    names = list(described)
    here = names.index(evidence.name) if evidence.name in described else len(names)
    large = 0
    for index in sorted(range(len(names)), key=lambda index: abs(index - here)):
        header = described[names[index]]
        pairs = zip(header.shape[::-1], shape[::-1], strict=False)
        if (
            index == here
            or len(header.shape) > len(shape)
            or any(a not in (1, b) for a, b in pairs)
        ):
            continue
        large += math.prod(header.shape) > _SAMPLE
        if header.dtype.kind != "b" and (
            math.prod(header.shape) <= _SAMPLE or large <= _NEIGHBOURS
        ):
            addend = references[names[index]].astype(evidence.stick.dtype, copy=False)
            yield names[index], evidence.stick.with_rows(np.broadcast_to(addend, shape))


def _wide(mismatch: Mismatch) -> Array:
    exact = mismatch.evidence.stick.exact
    return mismatch.actual.astype(np.float64) if exact else mismatch.actual


def _sample(mismatch: Mismatch, array: Array) -> Array:
    """Some of the array's values in 64 bits, with zeros where the reference is masked."""
    stick = mismatch.evidence.stick
    step = max(1, array.size // _SAMPLE) | 1
    values = array.flat[::step].astype(np.promote_types(stick.dtype, np.float64))
    return np.where(stick.masks(stick.reference.flat[::step]), 0, values)
