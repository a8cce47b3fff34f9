"""Intermediates that differ in a correct run too, because each rank has one of its own."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from simmesh.compare.evidence import Suspect
from simmesh.compare.measure import Copy, block_of
from simmesh.compare.roles import Holder
from simmesh.compare.tiling import Tile

_WIDESPREAD = 1 / 8  # so much of a tensor differs, at least, if each rank works it out for itself


def is_share(values: Mapping[Holder, float], total: float, counts: int, limit: float) -> bool:
    """Whether the values add up to the total, but for a ratio of two divisors of `counts`."""
    divisors = [n for n in range(1, counts + 1) if counts % n == 0]
    ours = math.fsum(values.values())
    return any(math.isclose(ours * m, total * n, rel_tol=limit) for n in divisors for m in divisors)


def follows_the_tokens(
    values: Mapping[Holder, float], tokens: Callable[[Holder], object], limit: float
) -> bool:
    """Whether the values differ, and only between holders of different tokens."""
    groups: dict[object, list[float]] = {}
    for holder, value in values.items():
        groups.setdefault(tokens(holder), []).append(value)
    alike = (math.isclose(min(group), max(group), rel_tol=limit) for group in groups.values())
    return len(groups) > 1 and all(alike) and len(set(values.values())) > 1


def is_own(suspect: Suspect, cause: str | None) -> bool:
    """Whether no copy is meant to be the whole: they are terms, or differ and none is right."""
    errors = suspect.errors
    if cause == "unreduced" or (suspect.evidence.stick.exact and errors.whole >= _WIDESPREAD):
        return True
    if cause not in ("replicas_differ", "unexplained") or errors.replicas_agree:
        return False
    if min(errors.by_rank.values()) <= suspect.match.whole:
        return False
    block = max(suspect.tiling.blocks, key=lambda block: len(block.copies))
    first, *others = (suspect.evidence.copy(suspect.tiling, keys).values for keys in block.copies)
    return any((first != other).mean() >= _WIDESPREAD for other in others)


def is_rescaled(suspect: Suspect) -> bool:
    """Whether the copies of each block add up to the reference times a factor.

    That is the gradient of an activation, where each rank has a loss of its own or a Partial term.
    """
    evidence, stick = suspect.evidence, suspect.evidence.stick

    def refitted(block: Tile) -> list[Copy]:
        expected = block_of(evidence.reference, block.axes).astype(stick.dtype)
        total = np.zeros_like(expected)
        for keys in block.copies:
            total += evidence.copy(suspect.tiling, keys).values.astype(stick.dtype)
        factor = np.vdot(expected, total).real / np.vdot(expected, expected).real
        return [Copy((), total / factor if factor > 0 else total)]

    blocks = ((block.axes, refitted(block)) for block in suspect.tiling.blocks)
    return not stick.exact and evidence.fits(stick.measure(blocks))
