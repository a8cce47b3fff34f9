"""Causes of a mismatch. Each diagnosis undoes one kind of bug, and speaks if that mends the tensor.

To add one, write a function from a Suspect to a Cause or None, and list it here.
"""

from collections.abc import Callable, Sequence

from simmesh.compare.diagnoses.cause import Cause
from simmesh.compare.diagnoses.placement import shard_order
from simmesh.compare.diagnoses.replicas import replicas_differ, unreduced
from simmesh.compare.diagnoses.rows import rows_dropped, rows_permuted
from simmesh.compare.diagnoses.values import addend_repeated, nonfinite, scaled
from simmesh.compare.evidence import Suspect

__all__ = ["DIAGNOSES", "TELLING", "Cause", "diagnose"]

Diagnosis = Callable[[Suspect], Cause | None]

# The first that fits is named. Those after replicas_differ look at one copy of each block.
DIAGNOSES: tuple[Diagnosis, ...] = (
    shard_order,
    nonfinite,
    unreduced,
    replicas_differ,
    scaled,
    addend_repeated,
    rows_dropped,
    rows_permuted,
)

# Patterns that rounding does not make. They fail a tensor even where its error is small.
TELLING: tuple[Diagnosis, ...] = (shard_order, unreduced, scaled, addend_repeated, rows_permuted)


def diagnose(suspect: Suspect, diagnoses: Sequence[Diagnosis] = DIAGNOSES) -> Cause | None:
    return next(filter(None, (diagnosis(suspect) for diagnosis in diagnoses)), None)
