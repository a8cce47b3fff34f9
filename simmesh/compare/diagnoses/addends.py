"""An error that is itself something known: another tensor, or the log of a group's size."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from simmesh.compare.catalogue import glimpse_at
from simmesh.compare.diagnoses.cause import Cause, group_sizes, only_dim, spell_groups
from simmesh.compare.diagnoses.replicas import as_terms
from simmesh.compare.diagnoses.values import promising, unmasked
from simmesh.compare.evidence import Suspect
from simmesh.formats.stored import Array, Shape

_FEWEST = 2  # a single number is some multiple of any other


def addend(suspect: Suspect) -> Cause | None:
    """The error is a whole multiple of another tensor."""
    evidence = suspect.evidence
    sizes = group_sizes(evidence.mesh)
    counts = {1, *sizes, *(size - 1 for size in sizes), evidence.context.micro_batches}
    multiples = [sign * count for count in counts for sign in (1, -1)]
    for name, times in _addends(suspect, [*multiples, *(1 / size for size in sizes)]):
        if evidence.subject.forward and (groups := sizes.get(int(times) + 1)) and times >= 1:
            return Cause(
                "addend_repeated",
                f"It exceeds the reference by {times:g} x {name}: each of the {times + 1:g} ranks "
                f"of {spell_groups(groups)} added that before their sum.",
                f"Add {name} once, after the all-reduce.",
                only_dim(groups),
            )
        amount = name if abs(times) == 1 else f"{abs(times):.3g} x {name}"
        if times > 0:
            fix = "Look for a buffer that is not cleared, or a term that is added twice."
            return Cause("addend_extra", f"It exceeds the reference by {amount}.", fix)
        fix = "Look for a term that is left out: a bias, a residual, a tied weight's other use."
        return Cause("addend_missing", f"It falls short of the reference by {amount}.", fix)
    return None


def addend_unreduced(suspect: Suspect) -> Cause | None:
    """Each replica has only its own term of one addend. Their mean then has 1/N of that."""
    for over, tiling in as_terms(suspect, ("avg",)):
        size = math.prod(size for _, size in tiling.reductions)
        for name, _ in _addends(suspect.evidence.under(tiling), [1 / size - 1]):
            return Cause(
                "addend_missing",
                f"Each rank holds only its own term of {name}, and all of the rest.",
                f"All-reduce {name} over {' and '.join(over) or 'the ranks'} before adding it.",
                over[0] if len(over) == 1 else None,
            )
    return None


def log_of_group(suspect: Suspect) -> Cause | None:
    """A log-sum-exp whose sum ran over copies, or over one shard alone."""
    evidence = suspect.evidence
    if evidence.stick.exact:
        return None
    excess = float(np.mean(_excess(suspect, glimpse_at(evidence.stick.shape or (1,)))).real)
    for size, groups in group_sizes(evidence.mesh).items():
        shift = math.copysign(math.log(size), excess)
        near = abs(excess - shift) <= min(suspect.match.whole * evidence.stick.rms, abs(shift) / 20)
        if near and suspect.mended_by(partial(_subtract, shift, np.ones(()), evidence.stick.shape)):
            return Cause(
                "addend_extra" if excess > 0 else "addend_missing",
                f"It is {'above' if excess > 0 else 'below'} the reference by log({size}), and "
                f"{size} is the size of {spell_groups(groups)}.",
                "Look for a softmax whose sum is reduced over ranks that hold the same logits, or "
                "is not reduced over ranks that hold different ones.",
                only_dim(groups),
            )
    return None


def _addends(suspect: Suspect, multiples: list[float]) -> Iterator[tuple[str, float]]:
    """The tensors of which the error is one of these multiples, nearest in the run first."""
    evidence, shape = suspect.evidence, suspect.evidence.stick.shape
    if suspect.expected.size < _FEWEST or evidence.stick.exact:
        return
    catalogue, excess = evidence.context.catalogue, _excess(suspect, glimpse_at(shape))
    for other in catalogue.shapes_within(shape):
        names = catalogue.near(evidence.name, other) if _error_repeats(suspect, other) else []
        if not names:
            continue
        glimpses = np.array([catalogue.glimpse(name, shape) for name in names])
        fitted = (np.vecdot(glimpses, excess) / np.vecdot(glimpses, glimpses)).real
        for name, glimpse, fit in zip(names, glimpses, fitted.tolist(), strict=True):
            times = min(multiples, key=lambda multiple: abs(multiple - fit))
            if abs(fit - times) < abs(times) / 2 and promising(excess, excess - times * glimpse):
                addend = evidence.context.references[name]
                if suspect.mended_by(partial(_subtract, times, addend, shape)):
                    yield name, times


def _subtract(times: float, addend: Array, shape: Shape, values: Array) -> None:
    view = values.reshape(shape)
    view -= times * addend.astype(values.dtype, copy=False)


def _error_repeats(suspect: Suspect, addend: Shape) -> bool:
    """Whether the error is alike along the axes over which this shape is broadcast."""
    shape = suspect.evidence.stick.shape
    if addend == shape:
        return True
    padded, at = (1,) * (len(shape) - len(addend)) + addend, glimpse_at(shape)
    moved = tuple(i if a == n else (i + 1) % n for i, a, n in zip(at, padded, shape, strict=True))
    here, there = _excess(suspect, at), _excess(suspect, moved)
    return bool(np.linalg.norm(here - there) <= np.linalg.norm(here))


def _excess(suspect: Suspect, at: tuple[Array, ...]) -> Array:
    shape = suspect.evidence.stick.shape or (1,)
    sides = (side.reshape(shape)[at] for side in (suspect.actual, suspect.expected))
    excess: Array = np.subtract(*unmasked(suspect, *sides))
    return excess
