"""Signs that a ReLU's input rounded across zero in one of the runs. That is rounding, too."""

import numpy as np

from simmesh.compare.evidence import Suspect
from simmesh.compare.measure import as_index


def switched_share(match: Suspect) -> float:
    """The share of ReLUs that a matching tensor shows to have switched.

    A ReLU's output tells exactly. A gradient tells only that some have.
    """
    evidence = match.evidence
    if match.errors.worst > evidence.subject.unit and looks_kinked(match):
        return evidence.precision.eps / 4
    if not match.errors.whole or evidence.subject.gradient or match.tiling.layout.partials:
        return 0.0
    if evidence.stick.dtype.kind == "c" or evidence.reference.flat[:256].min() != 0:
        return 0.0
    switched, least = 0, evidence.precision.eps**2 * evidence.stick.rms  # less is an underflow
    for block in match.tiling.blocks:
        expected = evidence.reference[as_index(block.axes)]
        actual = evidence.piece(block.copies[0][0])
        one_is_zero = (expected == 0) != (actual == 0)
        switched += sum(int((side[one_is_zero] > least).sum()) for side in (expected, actual))
    return switched / max(int(np.count_nonzero(evidence.reference)), 1)


def looks_kinked(suspect: Suspect) -> bool:
    """Whether a gradient's error sits in a few units: in a few rows, or in a few columns.

    A wrong weighting of the tokens, by contrast, shows in all of them.
    """
    evidence, stick = suspect.evidence, suspect.evidence.stick
    if stick.exact or not evidence.subject.gradient or evidence.subject.vector:
        return False
    if not evidence.context.relus_can_switch(evidence.precision) or suspect.errors.whole > 0.5:
        return False
    rows = suspect.errors.rows.size
    step = max(1, rows // 1024)
    some = np.unravel_index(np.arange(0, rows, step), suspect.errors.rows.shape)
    actual, expected = stick.tame(suspect.actual[some], suspect.expected[some])
    for axis in (1, 0):
        sizes = np.linalg.norm(expected, axis=axis)
        errors = np.linalg.norm(actual - expected, axis=axis)[sizes > 0] / sizes[sizes > 0]
        if errors.size and np.median(errors) <= suspect.errors.whole / 2:
            return True
    return False
