"""Causes of a mismatch. Each diagnosis undoes one kind of bug, and speaks if that mends the tensor.

To add one, write a function from a Suspect to a Cause or None, and list it here.
"""

from collections.abc import Callable, Sequence

from simmesh.compare.diagnoses.addends import addend, addend_unreduced, log_of_group
from simmesh.compare.diagnoses.cause import Cause
from simmesh.compare.diagnoses.misplaced import columns_permuted, misplaced, shifted
from simmesh.compare.diagnoses.placement import shard_order
from simmesh.compare.diagnoses.replicas import replicas_differ, unreduced
from simmesh.compare.diagnoses.rows import rows_dropped, rows_permuted
from simmesh.compare.diagnoses.values import narrowed, nonfinite, scaled, scaled_locally
from simmesh.compare.evidence import Suspect

__all__ = ["DIAGNOSES", "TELLING", "Cause", "diagnose"]

Diagnosis = Callable[[Suspect], Cause | None]


def _if_replicas_agree(diagnosis: Diagnosis) -> Diagnosis:
    """For one that looks at a single copy of each block."""
    return lambda suspect: None if replicas_differ(suspect) else diagnosis(suspect)


def _scaled_unless_misplaced(suspect: Suspect) -> Cause | None:
    """Where the rows are multiples of each other, as ALiBi's are, a wrong shard looks scaled."""
    return (cause := scaled_locally(suspect)) and (misplaced(suspect) or cause)


# The first that fits is named.
DIAGNOSES: tuple[Diagnosis, ...] = (
    shard_order,
    nonfinite,
    unreduced,
    addend_unreduced,
    _if_replicas_agree(scaled),
    _scaled_unless_misplaced,
    replicas_differ,
    addend,
    log_of_group,
    rows_dropped,
    rows_permuted,
    columns_permuted,
    misplaced,
    shifted,
    narrowed,
)

# Patterns that rounding does not make. They fail a tensor even where its error is small.
TELLING: tuple[Diagnosis, ...] = (
    shard_order,
    unreduced,
    addend_unreduced,
    _if_replicas_agree(addend),
    _if_replicas_agree(rows_permuted),
)


def diagnose(suspect: Suspect, diagnoses: Sequence[Diagnosis] = DIAGNOSES) -> Cause | None:
    return next(filter(None, (diagnosis(suspect) for diagnosis in diagnoses)), None)
