"""What a recording's logs add to a finding, which the values alone cannot say."""

import math
from collections import Counter
from dataclasses import replace

from simmesh.compare.finding import Finding, listing
from simmesh.dumps.hangs import mispairing
from simmesh.formats.recording import Event, Journal, Recording

_ONE_BATCH = (
    "Both runs must see the same global batch. Draw it from one seed that does not depend on the "
    "rank or on their number, and give each data-parallel rank its own part, as "
    "batch.chunk(world)[rank] does. With a DistributedSampler, use it in the reference too, and "
    "keep batch size x accumulation steps x ranks the same."
)
_ONE_MODEL = (
    "Both runs must start from the same weights: set one seed on every rank before the model is "
    "built, or load one checkpoint. If they do, look at how this weight is cut or loaded."
)
_SAME_LABELS = "Shift and mask the labels of the whole batch, and then cut them as the inputs are."
_SAME_DTYPES = "Keep the reference's dtype there or, if the cast is meant, make it in both runs."
_HALVES = {"bfloat16": 2**-7, "float16": 2**-10}  # each one's epsilon
_ONE_NORM = (
    "Take the norm over every gradient of the model, counting each element once: sum the squares "
    "of shards over their ranks, and leave out the copies of what is replicated."
)


def explain(
    first: Finding | None, reference: Recording, parallel: Recording
) -> tuple[Finding | None, list[str]]:
    """The first mismatch as the logs explain it, and notes."""
    wrong, mixed = mispairing(parallel.ranks) or (None, set())
    if first is None:
        notes = [f"{wrong.message} No value shows it."] if wrong else []
        erased = _own_casts(reference, parallel) if parallel.precision == "float64" else {}
        advice = "Float64 cannot show what that costs: run with --precision native too."
        return None, notes + [f"{sentence} {advice}" for sentence in erased.values()]
    if first.role == "input":
        message = f"The two runs read different data. {first.message}"
        return replace(first, message=message, fix=_ONE_BATCH), []
    if first.role == "parameter":
        return replace(first, fix=first.fix if first.cause != "unexplained" else _ONE_MODEL), []
    if wrong is None or wrong.step > first.step:
        for explained in (_labels, _clipping, _rounding):
            first = explained(first, reference, parallel)
        return first, []
    if wrong.step == first.step and mixed and first.name.rpartition("/")[2] not in mixed:
        return first, [wrong.message]
    told = {key: getattr(wrong, key) for key in ("cause", "ranks", "message", "fix", "source")}
    return replace(first, **told, factor=None), []


def _own_casts(reference: Recording, parallel: Recording) -> dict[str, str]:
    """Each half-precision dtype that only the parallel run asks for, and a sentence on it."""
    shared = {event["dtype"] for event in reference.events("cast") + reference.events("tensor")}
    return {
        e["dtype"]: f"The parallel run rounds to {e['dtype']} at {e['source']}, and the reference "
        "never does."
        for e in parallel.events("cast")
        if e["dtype"] in _HALVES and e["dtype"] not in shared
    }


def _rounding(first: Finding, reference: Recording, parallel: Recording) -> Finding:
    """An error with no pattern, if it is as large as such a cast makes it."""
    if parallel.precision == "native" and first.cause == "unexplained":
        for dtype, sentence in _own_casts(reference, parallel).items():
            if first.error < 4 * _HALVES[dtype]:
                message = f"{sentence} The error is of that size."
                return replace(first, cause="narrowed", message=message, fix=_SAME_DTYPES)
    return first


def _labels(first: Finding, reference: Recording, parallel: Recording) -> Finding:
    """A wrong loss or gradient, if the runs' loss functions were given other classes."""
    ours, theirs = (
        [event for event in each.events("labels") if event["step"] == first.step]
        for each in (reference, parallel)
    )
    if first.role == "update" or (first.role == "activation" and "loss" not in first.name):
        return first
    expected, given = _counted(ours), _counted(theirs)
    copies = max(1, round(given.total() / max(1, expected.total())))  # ranks may share a batch
    if not ours or not theirs or given == Counter({k: n * copies for k, n in expected.items()}):
        return first
    message = (
        f"The two runs have different labels: the ranks' losses at {theirs[0]['source']} do not "
        f"get each class as often as the reference's. {first.message}"
    )
    return replace(first, message=message, fix=_SAME_LABELS, source=theirs[0]["source"])


def _counted(events: list[Event]) -> Counter[str]:
    counted: Counter[str] = Counter()
    for event in events:
        counted.update(dict(zip(map(str, event["values"]), event["counts"], strict=False)))
    return counted


def _clipping(first: Finding, reference: Recording, parallel: Recording) -> Finding:
    """A wrong update after right gradients, if the ranks clipped these by another factor."""
    if first.role != "update":
        return first
    ours, our_line = _clipped(reference.ranks[0], first.step)
    theirs = {rank: _clipped(journal, first.step) for rank, journal in parallel.ranks.items()}
    close = 1e-9 if parallel.precision == "float64" else 1e-2
    odd = {r: c for r, c in theirs.items() if not math.isclose(c[0], ours, rel_tol=close)}
    line = next((line for _, line in odd.values() if line), None)
    if not line or not our_line:  # one side may clip where we cannot see, as inside DeepSpeed
        return first
    factors = listing("factor", dict.fromkeys(f"{factor:.6g}" for factor, _ in odd.values()))
    return replace(
        first,
        message=f"The gradients are right until they are clipped: by the {factors} on "
        f"{listing('rank', odd)}, and by {ours:.6g} in the reference.",
        fix=_ONE_NORM,
        source=line,
    )


def _clipped(journal: Journal, step: int) -> tuple[float, str | None]:
    for event in journal.events["tensor"]:
        if event["step"] == step and event.get("clipped_at") and event["clipped"] != 1:
            return event["clipped"], event["clipped_at"]
    lines = (e.get("clipped_at") for e in journal.events["tensor"] if e["step"] == step)
    return 1.0, next(filter(None, lines), None)
