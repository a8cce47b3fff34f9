"""Pair the ranks' collectives from their logs, and say which calls do not pair.

The ranks of a group must make the same calls in the same order. So must the two ends of a channel,
in which a send pairs with a recv.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from simmesh.compare.finding import Finding, listing
from simmesh.formats.recording import Collective, Journal

Journals = Mapping[int, Journal]
_SAME_SIZE = {"all_reduce", "reduce_scatter", "reduce", "broadcast", "send", "recv"}
_CAUSE = "collective_mismatch"
_SAME_CALLS = (
    "Every rank of a group must make the same calls in the same order. Look for a collective, or "
    "a new group, under a condition on the rank or on its data."
)


@dataclass(frozen=True)
class Meeting:
    """The n-th call in a group or channel: of each rank that has got so far."""

    members: tuple[int, ...]
    calls: dict[int, Collective]
    last: bool  # some rank has made no later call there

    @property
    def absent(self) -> list[int]:
        return [rank for rank in self.members if rank not in self.calls]

    @property
    def step(self) -> int:
        return min(call.step for call in self.calls.values())

    def kind(self, call: Collective) -> object:
        """What the calls must agree on. Some backends gather pieces of different sizes."""
        sized = call.op in _SAME_SIZE or (call.op == "all_gather" and self.last)
        size = (call.bytes, call.dtype) if sized else None
        return size if call.op in ("send", "recv") else (call.op, call.peer, size)

    @property
    def clashes(self) -> bool:
        return len({self.kind(call) for call in self.calls.values()}) > 1

    @property
    def slipped(self) -> bool:
        """The calls fit, but by chance: they are from different lines of different steps."""
        calls = [call for call in self.calls.values() if call.peer is None]
        return len({call.step for call in calls}) > 1 and len({call.source for call in calls}) > 1


def meetings(journals: Journals) -> Iterator[list[Meeting]]:
    """Those of each group and channel, in order."""
    logs: dict[tuple[str, tuple[int, ...], bool], dict[int, list[Collective]]] = defaultdict(dict)
    # A recv from any rank cannot be paired from the logs, and so neither can the sends to it.
    open_ends = {
        rank
        for rank, journal in journals.items()
        for call in journal.collectives
        if call.op == "recv" and call.peer is None
    }
    for rank, journal in journals.items():
        for call in journal.collectives:
            if call.op not in ("send", "recv"):
                logs[call.group, call.members, False].setdefault(rank, []).append(call)
            elif call.peer is not None:
                ends = (rank, call.peer) if call.op == "send" else (call.peer, rank)
                if ends[1] not in open_ends:
                    logs[call.group, ends, True].setdefault(rank, []).append(call)
    for (_, members, _), calls in logs.items():
        here = tuple(sorted(rank for rank in members if rank in journals))
        shortest = min(len(calls.get(rank, ())) for rank in here)
        yield [
            Meeting(
                here, {r: log[n] for r, log in calls.items() if n < len(log)}, n + 1 >= shortest
            )
            for n in range(max(map(len, calls.values())))
        ]


def _unpaired(journals: Journals) -> list[Meeting]:
    """In each group, the first meeting that cannot take place, or has not."""
    firsts = (next((m for m in each if m.clashes or m.absent), None) for each in meetings(journals))
    return [meeting for meeting in firsts if meeting]


def deadlocked(journals: Journals) -> bool:
    """Whether some ranks wait for ever, however long the others are given."""
    waiting = {rank for rank, journal in journals.items() if journal.state.doing == "waiting"}
    if not waiting:
        return False
    gone = {rank for rank, j in journals.items() if j.state.doing in ("exited", "stopped")}
    unpaired = _unpaired(journals)
    while True:
        hopeless = [m for m in unpaired if m.clashes or (waiting | gone) & set(m.absent)]
        # A rank with several calls under way may be waiting for one that can still complete.
        hoping = {rank for m in unpaired if m not in hopeless for rank in m.calls}
        stuck = waiting & {rank for meeting in hopeless for rank in meeting.calls} - hoping
        if stuck == waiting:
            return bool(stuck)
        waiting = stuck


def stalled(journals: Journals) -> bool:
    """Whether every rank of the job sleeps in a wait or is gone, so that none can wake another."""
    states = [journal.state for journal in journals.values()]
    live = [state for state in states if state.doing not in ("exited", "stopped")]
    everyone = all(journal.world == len(journals) for journal in journals.values())
    return everyone and bool(live) and all(state.asleep for state in live)


def outpaced(journals: Journals) -> list[int]:
    """Ranks that kept up with every call of one that we stopped, and yet lack their steps."""
    stopped = [j for j in journals.values() if j.state.doing == "stopped" and j.collectives]
    if not any(j.collectives[-1].step >= (j.steps or 0) for j in stopped):
        return []
    if any(meeting.slipped for each in meetings(journals) for meeting in each):
        return []
    held = {r for m in _unpaired(journals) for r in m.calls if journals[r].state.doing == "stopped"}
    return [] if held else [rank for rank, journal in journals.items() if journal.steps is None]


def hang(journals: Journals, failed: bool = False) -> Finding | None:
    """Why a job that did not finish could not. None if its collectives are not to blame.

    failed: a process ended in an error, and others may have waited for that one.
    """

    def doing(rank: int) -> str:
        return journals[rank].state.doing

    if outpaced(journals):
        return None
    unpaired = _unpaired(journals)
    crashed = failed or any(doing(rank) == "failed" for rank in journals)
    blamed = [
        meeting
        for meeting in unpaired
        if meeting.clashes
        or all(doing(rank) == "exited" for rank in meeting.absent)
        or (not crashed and any(doing(rank) == "waiting" for rank in meeting.calls))
    ]
    if not blamed:
        return _stall(journals) if stalled(journals) and not crashed else None
    # Ranks may wait only because others are held up, by a clash or by one that is elsewhere.
    first = min(
        blamed, key=lambda m: (m.step, not m.clashes, all(doing(r) == "waiting" for r in m.absent))
    )
    earlier = next(
        (m for each in meetings(journals) for m in each if m.slipped and m.step <= first.step), None
    )
    return _finding(earlier or first, journals)


def _stall(journals: Journals) -> Finding:
    """The ranks wait in something that is not logged, as for a new group or inside Paddle."""
    places = {
        rank: f"waiting at {j.state.source}" if j.state.asleep else _whereabouts(j)
        for rank, j in journals.items()
    }
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, place in places.items():
        sides[place].append(rank)
    waiting = [journal for journal in journals.values() if journal.state.asleep]
    return Finding(
        "wait",
        False,
        cause=_CAUSE,
        ranks=tuple(_fewer(places) if len(sides) > 1 else places),
        message="No rank can go on. "
        + " ".join(f"{_ranks(ranks)}: {place}." for place, ranks in sides.items()),
        fix=_SAME_CALLS,
        step=min(journal.step for journal in waiting),
        source=waiting[0].state.source,
    )


def _finding(meeting: Meeting, journals: Journals) -> Finding:
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, call in sorted(meeting.calls.items()):
        sides[_spell(call)].append(rank)
    sentences = [f"{_ranks(ranks)} entered {what}." for what, ranks in sides.items()]
    elsewhere: dict[str, list[int]] = defaultdict(list)
    for rank in meeting.absent:
        elsewhere[_whereabouts(journals[rank])].append(rank)
    sentences += [f"{_ranks(ranks)} never came, {where}." for where, ranks in elsewhere.items()]
    odd = _odd_ones(meeting)
    call = meeting.calls[min(meeting.calls, key=lambda rank: rank in odd)]
    return Finding(
        call.op,
        False,
        cause=_CAUSE,
        ranks=tuple(odd),
        message=f"In the group of {listing('rank', meeting.members)}: " + " ".join(sentences),
        fix=_SAME_CALLS,
        step=meeting.step,
        source=call.source,
    )


def _odd_ones(meeting: Meeting) -> list[int]:
    """Those that never came, or ran ahead, or are the fewer. Failing that, all."""
    if not meeting.clashes and not meeting.slipped:
        return meeting.absent
    ahead = [rank for rank, call in meeting.calls.items() if call.step > meeting.step]
    return sorted(ahead) or _fewer({rank: meeting.kind(c) for rank, c in meeting.calls.items()})


def _fewer(choices: Mapping[int, object]) -> list[int]:
    (usual, most), (_, runner_up) = Counter(choices.values()).most_common(2)
    return sorted(rank for rank, choice in choices.items() if choice != usual or most == runner_up)


def _ranks(ranks: list[int]) -> str:
    return listing("Rank", ranks)


def _spell(call: Collective) -> str:
    what = f" of {call.holds or f'{call.dtype} {list(call.shape)}'}" if call.dtype else ""
    link = "from" if call.op in ("recv", "broadcast", "scatter") else "to"
    peer = "" if call.peer is None else f" {link} rank {call.peer}"
    return f"{call.op}{what}{peer} at {call.source or 'an unknown line'} in step {call.step}"


def _whereabouts(journal: Journal) -> str:
    state = journal.state
    if state.doing == "exited":
        return "having ended the script"
    if state.doing == "waiting":
        call = journal.collectives[-1] if journal.collectives else None
        if call is None or call.source != state.source:
            return f"waiting at {state.source}"
        return f"waiting in {_spell(call)} among {listing('rank', call.members)}"
    if state.doing == "stopped":
        return "having gone on to later steps"
    return f"last seen at {state.source}" if state.source else "still at work"


def mispairing(journals: Journals) -> tuple[Finding, set[str]] | None:
    """In a job that ran on, the first calls that paired and should not have.

    With it come the gradients that were mixed up, where the log knows them.
    """
    found = []
    for each in meetings(journals):
        met = [meeting for meeting in each if not meeting.absent]
        if wrong := next((m for m in met if m.clashes or m.slipped), None):
            found.append((_finding(wrong, journals), set[str]()))
        for _, step in itertools.groupby(met, key=lambda meeting: meeting.step):
            found += filter(None, [_swap(list(step))])
    return min(found, key=lambda each: each[0].step, default=None)


def _swap(step: list[Meeting]) -> tuple[Finding, set[str]] | None:
    """The ranks made the same calls in this step, but not in the same order."""
    ranks = step[0].members
    calls = {rank: [meeting.calls[rank] for meeting in step] for rank in ranks}
    for mark in ("holds", "source"):
        orders = {rank: tuple(getattr(call, mark) for call in calls[rank]) for rank in ranks}
        sets = {frozenset(Counter(order).items()) for order in orders.values()}
        if len(set(orders.values())) == 1 or len(sets) > 1:
            continue
        odd = _fewer(orders)
        one = odd[-1]
        other = next(rank for rank in ranks if orders[rank] != orders[one])
        places = [n for n in range(len(step)) if orders[one][n] != orders[other][n]]
        ours, theirs = calls[one][places[0]], calls[other][places[0]]
        finding = Finding(
            theirs.holds or theirs.op,
            False,
            cause=_CAUSE,
            ranks=tuple(odd),
            message=f"The ranks make the same {len(places)} calls in different orders, so the "
            f"wrong ones pair: rank {one}'s {_spell(ours)} meets rank {other}'s {_spell(theirs)}.",
            fix="Go through the tensors in the same order on every rank: not that of a set, nor "
            "that in which gradients arrive.",
            step=theirs.step,
            source=ours.source,
        )
        return finding, {name for n in places if (name := calls[one][n].holds)}
    return None
