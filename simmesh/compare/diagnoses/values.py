"""Values that are in the right places, and off by some simple arithmetic."""

import math
from functools import partial

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, group_sizes, only_dim, spell_groups
from simmesh.compare.evidence import Evidence, Suspect
from simmesh.compare.finding import listing
from simmesh.compare.measure import block_of, probes
from simmesh.formats.precision import mantissa_bits, precision_of
from simmesh.formats.stored import Array

_SAMPLE = 4096  # values from which a factor is fitted
_SHORTEST = 4  # fewer values than this fit some factor by chance


def nonfinite(suspect: Suspect) -> Cause | None:
    """NaN or infinity where the reference has something else."""
    if math.isfinite(suspect.errors.worst) and not suspect.evidence.stick.exact:
        return None
    evidence, counts = suspect.evidence, {}
    for block in suspect.tiling.blocks:
        expected = block_of(evidence.reference, block.axes)
        for keys in block.copies:
            values = evidence.copy(suspect.tiling, keys).values
            alike = (values == expected) | (np.isnan(values) & np.isnan(expected))
            if bad := int((~np.isfinite(values) & ~alike).sum()):
                sources = [key for key in keys if not np.isfinite(evidence.piece(key)).all()]
                counts[tuple(map(evidence.rank_of, sources or keys))] = bad
    if not counts:
        return None
    ranks = tuple(sorted({rank for group in counts for rank in group}))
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
    if not factor or not promising(actual - expected, actual / factor - expected):
        return None
    cause = scaled_by(evidence, factor, max(min(suspect.match.whole / 2, 0.03), 1e-9))
    assert cause.factor
    # A few numbers fit some factor by chance, so for them only a count of something will do.
    telling = len(set(expected[np.abs(expected) > suspect.match.whole][:64].tolist()))
    enough = telling >= (6 if evidence.precision.coarse else 2) and not evidence.stick.exact
    counted = any(math.isclose(n, max(cause.factor, 1 / cause.factor)) for n in _counts(evidence))
    if (enough or counted) and suspect.mended_by(partial(_divide, cause.factor)):
        return cause
    return None


def scaled_by(evidence: Evidence, factor: float, near: float = 0.0) -> Cause:
    """The cause for this factor, with everything that it is `near` to the count of."""
    for count, owners in _counts(evidence).items():
        groups = group_sizes(evidence.mesh).get(count, [])
        dim = only_dim(groups) if len(owners) == 1 else None
        over = " or ".join(
            filter(
                None,
                [
                    spell_groups(groups),
                    "the micro-batches"
                    * (count == evidence.context.micro_batches or evidence.subject.gradient),
                ],
            )
        )
        what = f"{count} is {', and '.join(owners)}"
        if abs(factor / count - 1) <= near:
            fix = f"Look for a sum over {over} that should be a mean, or one that is taken twice."
            return Cause(
                "scaled", f"It is {count} times the reference, and {what}.", fix, dim, count
            )
        if abs(factor * count - 1) <= near:
            fix = f"Look for a mean over {over} that should be a sum, or a division made twice."
            message = f"It is 1/{count} of the reference, and {what}."
            return Cause("scaled", message, fix, dim, 1 / count)
    digits = 3 if evidence.precision.coarse else 6 if abs(factor - 1) > 1e-3 else 12
    return Cause(
        "scaled",
        f"It is {factor:.{digits}g} times the reference, which is no group's size.",
        "Look at the divisor (token count, micro-batches), a loss scale, or clipping.",
        factor=factor,
    )


def _counts(evidence: Evidence) -> dict[int, list[str]]:
    """The counts that the run could have divided by, and what has each."""
    sizes = group_sizes(evidence.mesh).items()
    counts = {size: [f"the size of {spell_groups(groups)}"] for size, groups in sizes}
    if (calls := evidence.context.micro_batches) > 1:
        for size, groups in sizes:
            counts.setdefault(size * calls, []).append(
                f"{spell_groups(groups)} x the micro-batches"
            )
        counts.setdefault(calls, []).append("the number of micro-batches")
    return counts


def _divide(factor: float, values: Array) -> None:
    if abs(factor) < 1:  # 1/3 has no exact value, and 3 has
        values *= 1 / factor
    else:
        values /= factor


def scaled_locally(suspect: Suspect) -> Cause | None:
    """Each piece, or each row or column of each piece, has a factor of its own."""
    evidence, shape = suspect.evidence, suspect.evidence.stick.shape
    shapes = [local for local in evidence.shapes.values() if math.prod(local)]
    if evidence.stick.exact or not shape or not _some_factor_fits(suspect):
        return None
    for part, length in (
        ("piece", min(map(math.prod, shapes))),
        ("row", min(local[-1] for local in shapes) * (len(shape) > 1)),
        ("column", min(math.prod(local[:-1]) for local in shapes)),
    ):
        if length >= _SHORTEST and suspect.mended_in_each_piece(partial(_refit, part)):
            looks = {
                "piece": "a count, norm or scale that each rank takes from its own data",
                "row": "a statistic of a split axis that is not reduced (a norm's, a softmax's), "
                "another epsilon, or another weight for each token",
                "column": "a gain or scale that is cut otherwise than the values it multiplies",
            }
            each = "Each piece" if part == "piece" else f"Each {part} of each piece"
            message = f"{each} is the reference's times a factor of its own."
            return Cause("scaled_locally", message, f"Look for {looks[part]}.")
    return None


def _some_factor_fits(suspect: Suspect) -> bool:
    """A quick look at a corner of the worst piece."""
    evidence, by_rank = suspect.evidence, suspect.errors.by_rank
    block, keys = max(
        ((block, keys) for block in suspect.tiling.blocks for keys in block.copies),
        key=lambda pair: by_rank[evidence.rank_of(pair[1][0])],
    )
    sides = evidence.copy(suspect.tiling, keys).values, block_of(evidence.reference, block.axes)
    if not sides[0].size:
        return True
    values, expected = (
        side.reshape(-1, side.shape[-1])[:64, :64].astype(evidence.stick.dtype) for side in sides
    )
    error = values - expected
    small = np.linalg.norm(error) <= suspect.match.whole * np.linalg.norm(expected)
    return bool(small) or any(
        promising(error, _refit(part, values, expected) - expected) for part in ("row", "column")
    )


def _refit(part: str, values: Array, expected: Array) -> Array:
    """The values, divided by the factor that suits each piece, row or column best."""
    axes = {"piece": None, "row": -1, "column": tuple(range(values.ndim - 1))}[part]
    dots, norms = ((expected.conj() * x).real.sum(axes, keepdims=True) for x in (values, expected))
    mended: Array = values / np.where((dots != 0) & (norms > 0), dots / norms, 1)
    return mended


def narrowed(suspect: Suspect) -> Cause | None:
    """It is the reference, rounded to fewer digits."""
    evidence = suspect.evidence
    if evidence.stick.exact or evidence.stick.dtype.kind == "c":
        return None
    name = narrower_dtype(suspect.actual, suspect.expected)
    if name is None or suspect.errors.worst > 4 * precision_of(name).eps:
        return None
    return Cause(
        "narrowed",
        f"Its values fit {name}, and the reference's do not: it was cast on the way.",
        f"Look for the cast. If the run computes in {name} on purpose, give that as the precision.",
    )


def narrower_dtype(values: Array, expected: Array) -> str | None:
    """The narrowest dtype that holds the values, if it cannot hold those of the reference."""
    ours, theirs = mantissa_bits(values), mantissa_bits(expected)
    widths = {"bfloat16": 7, "float16": 10, "float32": 23}.items()
    return next((name for name, bits in widths if 0 < ours <= bits < theirs), None)


def promising(before: Array, after: Array) -> bool:
    """Whether a correction halves the error in a sample. That saves trying it on the whole."""
    return bool(np.linalg.norm(after) <= np.linalg.norm(before) / 2)


def _samples(suspect: Suspect) -> tuple[Array, Array]:
    """Values of both runs from all over the tensor, and from the row that is most wrong."""
    actual, expected, errors = suspect.actual, suspect.expected, suspect.errors.rows
    at = probes(actual.size, _SAMPLE)
    if actual.size > _SAMPLE:  # a sparse tensor would give only zeros
        width = actual.shape[-1]
        at = np.concatenate([at, errors.argmax() * width + probes(width, _SAMPLE)])
    return unmasked(suspect, actual.flat[at], expected.flat[at])


def unmasked(suspect: Suspect, actual: Array, expected: Array) -> tuple[Array, Array]:
    """Both in 64 bits, with zeros where the reference is masked."""
    stick = suspect.evidence.stick
    wide, masks = np.promote_types(stick.dtype, np.float64), stick.masks(expected)
    return np.where(masks, 0, actual.astype(wide)), np.where(masks, 0, expected.astype(wide))
