"""When no cause fits: say where the error sits, and what is odd about it."""

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, spell_rows
from simmesh.compare.evidence import Suspect


def unexplained(suspect: Suspect) -> Cause:
    actual, expected, row = suspect.actual, suspect.expected, suspect.worst_row
    if expected.size == 1:
        values = f"It is {_show(actual)}; the reference is {_show(expected)}."
        return Cause("unexplained", values, _lower_precision(suspect))
    ours, theirs = (side[row].astype(np.complex128) for side in (actual, expected))
    gaps = np.where(ours == theirs, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf))
    gaps[np.isnan(ours) & np.isnan(theirs)] = 0
    at = (*row, gaps.argmax())
    index = np.unravel_index(np.ravel_multi_index(at, actual.shape), suspect.evidence.stick.shape)
    return Cause(
        "unexplained",
        f"{spell_rows(suspect, suspect.wrong_rows)} differ. At {list(map(int, index))} it is "
        f"{_show(actual[at])} and the reference is {_show(expected[at])}.",
        _hint(suspect),
    )


def _show(value: object) -> str:
    number = np.asarray(value).item()
    return f"{number:.8g}" if isinstance(number, float | complex) else str(number)


def _hint(suspect: Suspect) -> str:
    """A lead to follow. It falls short of a cause, as the data does not prove it."""
    evidence, actual, errors = suspect.evidence, suspect.actual, suspect.errors
    if not actual[suspect.worst_row].any() and not actual.any():
        return "It is all zeros: look for a cut in the autograd graph, or a buffer never filled."
    if evidence.stick.exact:
        return ""
    if _same_in_every_row(suspect):
        return "Every row is off by the same vector, as by a bias: dump the biases to see."
    if lead := _lower_precision(suspect):
        return lead
    few = suspect.wrong_rows.mean() < 0.1
    if evidence.subject.gradient and errors.whole < 0.1 and (few or evidence.precision.coarse):
        return "A ReLU whose input rounded across zero can do this: dump its output to see."
    return ""


def _lower_precision(suspect: Suspect) -> str:
    """For an error of the size that a coarser dtype's rounding has."""
    evidence, errors = suspect.evidence, suspect.errors
    if evidence.stick.exact or evidence.precision.coarse:
        return ""
    if 1e-4 < errors.whole < 0.02 and errors.worst < 0.05:
        return "If part of the run computes in bf16, fp16 or TF32, give that as the precision."
    if evidence.precision.name == "float64" and 1e-9 < errors.whole < 1e-5:
        return "If part of the run computes in float32, give that as the precision."
    return ""


def _same_in_every_row(suspect: Suspect) -> bool:
    """Going by some 64 of the rows."""
    stick, rows = suspect.evidence.stick, suspect.errors.rows
    if rows.size < 4 or suspect.actual.shape[-1] < 2:
        return False
    some = np.unravel_index(np.arange(0, rows.size, max(1, rows.size // 64)), rows.shape)
    excess = np.subtract(*stick.tame(suspect.actual[some], suspect.expected[some]))
    return bool(np.linalg.norm(excess - excess.mean(axis=0)) < np.linalg.norm(excess) / 3)
