"""The reference's passes once more, for a step that does not meet the tight limits.

First it follows the parallel run's close choices. Then its twin makes the same choices in float64,
and so shows how much of each tensor is rounding. A choice whose operands turn out to differ by
more than that was not close: it is barred, and both passes are run again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from simmesh.comm.processes import world
from simmesh.comm.reductions import is_float
from simmesh.compare.verdict import Context, compare
from simmesh.formats.precision import Precision, lowest, precision_of
from simmesh.tensor.tensor import as_dtype
from simmesh.training.choices import Choice, Follower, Recorder, Repeater, Sites, Turn
from simmesh.training.judge import tight_limit
from simmesh.training.run import Run
from simmesh.training.snapshot import Snapshot
from simmesh.training.twins import FLOAT64, Jitter, twin_passes
from simmesh.training.watching import LOOK, Census, Passes

_DRAWS = 8  # jittered twins that a tensor gets before it counts as wrong
_STRAY = 16  # an element so many times the noise away is far, and one in so many may be
_ALL = np.ones((), bool)
_FINEST_JITTER = 2.0**-50  # any less would be lost in float64's own rounding


class Replay(NamedTuple):
    reference: Passes
    twin: Passes | None
    precision: Precision  # the lowest that the step may have been rounded to
    jittered: Iterable[Passes] = ()  # more twins, each run when it is asked for
    tipped: Mapping[str, int] = {}  # by op, the choices that the reference would not have made
    routes: int = 0  # how many rows of indices those made up


def lowest_of(dtypes: Iterable[np.dtype]) -> Precision:
    """The lowest precision that any process has seen."""
    names = {dtype.name for dtype in dtypes if is_float(dtype)}
    everyones = set().union(*world().allgather(("the dtypes of a pass",), names))
    return lowest(map(precision_of, everyones))


def replay(
    run: Run, batch: Any, start: Snapshot, recorder: Recorder, sites: Sites, allowed: Precision
) -> Replay:
    """Run again from `start`. The parallel run is `allowed` a precision below the reference's."""
    recorded, barred = recorder.gathered(), dict[Turn, np.ndarray]()

    def jittered(follower: Follower, precision: Precision) -> Iterator[Passes]:
        for draw in range(_DRAWS):
            jitter = Jitter(max(precision.eps / 4, _FINEST_JITTER), draw)
            if twin := twin_passes(run, batch, start, FLOAT64, jitter, Repeater(sites, follower)):
                yield twin

    while True:
        start.restore()
        census, follower = Census(), Follower(sites, recorded, barred)
        reference = run.passes(batch, census, follower)
        if reference.error:
            raise reference.error
        own = lowest_of(census.dtypes)
        precision, repeater, twin = lowest([own, allowed]), Repeater(sites, follower), None
        if precision.name != "float64":
            # The reference's rounding is no measure of a coarser run's: its twin is then as coarse.
            dtype = FLOAT64 if precision == own else as_dtype(precision.name)
            twin = twin_passes(run, batch, start, dtype, repeater)
        far = {
            turn: _ALL if turn in barred else _strays(choice, repeater.choices.get(turn))
            for turn, choice in follower.choices.items()
            if choice.tipped.any() and not _was_close(choice, repeater.choices.get(turn), precision)
        }
        # The reference's rank is in process 0.
        verdicts = world().allgather(("a replay",), (bool(far), _count(follower.choices.values())))
        if not any(again for again, _ in verdicts):
            return Replay(
                reference, twin, precision, jittered(follower, precision), *verdicts[0][1]
            )
        barred |= far


def _was_close(choice: Choice, again: Choice | None, precision: Precision) -> bool:
    """Whether the parallel run's operands pass as any other tensor would."""
    for n, (own, used) in enumerate(zip(choice.own, choice.used, strict=True)):
        twins = {"operand": again.own[n]} if again else {}
        contexts = (
            Context(own.dtype, tight_limit(own.dtype)),
            Context(precision.name, twins=twins, straight=True),
        )
        if not any(compare("operand", own, {0: used}, "all=1", "R", c).matches for c in contexts):
            return False
    return True


def _strays(choice: Choice, again: Choice | None) -> np.ndarray:
    """The far elements if they are few, as when a short row was taken for another. Else all."""
    if again is None:
        return _ALL
    own, used, twin = (x[0].astype(float) for x in (choice.own, choice.used, again.own))
    with np.errstate(all="ignore"):
        noise = np.sqrt(np.mean(np.nan_to_num(twin - own) ** 2))
        far = np.abs(used - own) > _STRAY * noise
    return far if 0 < far.sum() <= far.size / _STRAY else _ALL


def _count(choices: Iterable[Choice]) -> tuple[Counter[str], int]:
    tipped, routes = Counter[str](), 0
    for choice in choices:
        if choice.tipped.any() and choice.op is not LOOK:  # what was chosen by a look is unknown
            rows = choice.tipped.any(-1) if choice.are_indices else choice.tipped
            tipped[choice.op.name] += int(rows.sum())
            routes += int(rows.sum()) * choice.are_indices
    return tipped, routes
