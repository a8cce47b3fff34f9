"""Outcomes decide, and intermediates locate.

A tensor that is only arranged otherwise, is a rank's own, or has no counterpart is in doubt. It is
cleared if something that was computed after it matches, or if all the gradients of its step do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from simmesh.compare.finding import Finding
from simmesh.compare.roles import OUTCOMES, stem

# Causes that an earlier tensor may well be behind. The others tell their own story.
_VAGUE = {
    "unexplained",
    "replicas_differ",
    "rows_permuted",
    "shard_order",
    "misplaced",
    "shape",
    "missing",
}


class Doubt(Enum):
    ARRANGED = auto()  # found by value
    REORDERED = auto()  # the same, and against an earlier order: what keeps its order is no proof
    STRAY = auto()  # on other ranks than the tokens around it, which only the gradients clear
    OWN = auto()  # a rank's own term or statistic
    UNEVEN = (
        auto()
    )  # the same, though no sum shows it: a match beside it, in its layer, is no proof
    ABSENT = auto()  # not compared


_DIFFERENT = (Doubt.OWN, Doubt.UNEVEN, Doubt.ABSENT)


@dataclass
class Entry:
    """A tensor's `finding` if all goes well, and how to get its `mismatch` if it does not.

    innocent: it is what correct stacks do, so it is never what a later error came from.
    computed: it is no weight or input, so its match says something about what came before.
    single: it is one number, which the order of the tokens may leave as it is.
    follows: the tensors whose arrangement it was measured under.
    """

    finding: Finding
    mismatch: Callable[[], Finding] | None = None
    doubt: Doubt | None = None
    note: str = ""
    computed: bool = True
    innocent: bool = False
    single: bool = False
    follows: frozenset[str] = field(default_factory=frozenset)


@dataclass(frozen=True)
class _Ahead:
    """What lies between a place in the run and the next `failure`."""

    failure: Entry | None = None
    values: bool = False  # a computed tensor has the right values
    order: bool = False  # and has them where they are expected
    outcomes: bool = False  # all gradients of a step are right


def decide(entries: Sequence[Entry]) -> list[Finding]:
    """The findings, with a mismatch for each doubt that nothing clears and that explains one."""
    ahead, uses = _look_ahead(entries), _first_uses(entries)
    at_fault = [e.computed and _is_to_blame(e, ahead[n + 1]) for n, e in enumerate(entries)]
    troubles = (n for n, entry in enumerate(entries) if at_fault[n] or not entry.finding.ok)
    trouble = next(troubles, len(entries))
    findings, blamed = [], set[str]()
    for place, entry in enumerate(entries):
        layer = name = entry.finding.name
        while layer and layer not in uses:
            layer = layer.rpartition(".")[0]
        used = max(uses.get(layer, 0), place + 1)
        # A weight is not to blame for what went wrong before it was used.
        if not entry.computed and not place < trouble < used:
            at_fault[place] = _is_to_blame(entry, ahead[used])
        if at_fault[place] or entry.follows & blamed:
            blamed.add(name)
        findings.append(entry.mismatch() if entry.mismatch and name in blamed else entry.finding)
    return findings


def _is_to_blame(entry: Entry, ahead: _Ahead) -> bool:
    doubt, name = entry.doubt, entry.finding.name
    if doubt is None or entry.finding.role in OUTCOMES:
        return doubt is not None
    cleared = ahead.order if doubt in (Doubt.ARRANGED, Doubt.REORDERED) else ahead.values
    if ahead.outcomes or ahead.failure is None:
        return not (ahead.outcomes or cleared or doubt is Doubt.STRAY)
    failure = ahead.failure.finding
    # A wrong weight or input did not come from anything.
    vague = failure.cause in _VAGUE and ahead.failure.computed and not entry.innocent
    vague |= doubt is Doubt.OWN and not entry.single and failure.cause == "addend_missing"
    if doubt is Doubt.STRAY:
        return vague and failure.role not in OUTCOMES
    if doubt is Doubt.UNEVEN:
        layer = "".join(f"{part}." for part in stem(name).partition(".out")[0].split(".")[:-1])
        cleared &= not (layer and stem(failure.name).startswith(layer))
    return not cleared and (vague or (doubt is Doubt.REORDERED and name in ahead.failure.follows))


def _look_ahead(entries: Sequence[Entry]) -> list[_Ahead]:
    """For each place, and for the end."""
    reordered = {entry.finding.name for entry in entries if entry.doubt is Doubt.REORDERED}
    spoiled = {
        (entry.finding.step, entry.finding.role)
        for entry in entries
        if entry.doubt in (Doubt.ARRANGED, Doubt.REORDERED) or not entry.finding.ok
    }
    found = [now := _Ahead()]
    for entry in reversed(entries):
        finding = entry.finding
        if not finding.ok:
            now = _Ahead(entry)
        elif finding.role in OUTCOMES:
            sound = spoiled.isdisjoint([(finding.step, "gradient"), (finding.step, finding.role)])
            if sound and finding.matches:
                now = _Ahead(now.failure, now.values, now.order, True)
        elif entry.computed and (entry.innocent or entry.doubt not in _DIFFERENT):
            usual = entry.doubt is None or (entry.doubt is Doubt.ARRANGED and entry.innocent)
            placed = usual and not entry.single and not entry.follows & reordered
            now = _Ahead(now.failure, True, now.order or placed, now.outcomes)
        found.append(now)
    return found[::-1]


def _first_uses(entries: Sequence[Entry]) -> dict[str, int]:
    """Where each layer first has an output. What comes earlier says nothing about its weights."""
    uses: dict[str, int] = {}
    for place, entry in enumerate(entries):
        layer = entry.finding.name if entry.computed else ""
        while layer := layer.rpartition(".")[0]:
            uses.setdefault(layer, place)
    return uses
