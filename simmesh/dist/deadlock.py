"""Say why ranks would wait for ever: where each one is, and who waits for whom."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby

from simmesh.dist.matching import Board, peer_position
from simmesh.dist.steps import Operation, Wait
from simmesh.dist.timeline import Timeline

_MOST_LINES, _MOST_NUMBERS = 12, 8
_SAME_CALLS = "Every rank of a group must make the same collective calls, in the same order."


class DeadlockError(RuntimeError):
    """Ranks would wait for ever, or a group met in calls that do not fit.

    Its `timeline` is a picture of the run, which ends with the waits that cannot end.
    """

    timeline: Timeline


def mismatched(
    name: str, board: Board, timeline: Timeline, what: str, first: Operation, other: Operation
) -> DeadlockError:
    """The error for a group in which `first` and `other` differ in `what`."""
    one, two = (timeline.mesh.ranks[each.position] for each in (first, other))
    fix = _SAME_CALLS if what not in ("shape", "dtype") else f"Give every rank the same {what}."
    cause = f"Ranks {one} and {two} meet in calls that differ in {what}. {fix}"
    headline = f"the calls of {name} on {timeline.mesh} do not fit"
    return _error(headline, board.waits, cause, timeline, [(first, other.position)])


def stuck(name: str, board: Board, timeline: Timeline) -> DeadlockError:
    """The error for a program in which nothing more can meet."""
    ranks, waits = timeline.mesh.ranks, board.waits
    headline = f"no rank of {name} on {timeline.mesh} can go on"
    if not waits:  # all have finished, but left an isend or irecv behind
        headline = f"{name} on {timeline.mesh} ended with a message unfinished"
        left = sorted(board.unmet_messages(), key=lambda operation: operation.key, reverse=True)
        waits = {operation.position: Wait(operation, operation.source) for operation in left}
    blocked = [waits[position].operation for position in sorted(waits)]

    @cache
    def missing(group: range) -> int:
        """A member that has not come to its group's collective: a finished one, if there is one."""
        absent = [position for position in group if position not in board.arrived[group]]
        return min(absent, key=lambda position: position in board.waits)

    awaited = {
        each.position: peer_position(each) if each.is_message else missing(each.group)
        for each in blocked
    }
    for operation in blocked:
        if (absent := awaited[operation.position]) not in board.waits:
            cause = _absence(operation, ranks[operation.position], ranks[absent])
            return _error(headline, waits, cause, timeline, [(operation, absent)])
    cycle = _cycle(awaited, blocked[0].position)
    links = [(waits[position].operation, awaited[position]) for position in cycle]
    cause = _circular([ranks[position] for position in cycle], {each.kind for each, _ in links})
    return _error(headline, waits, cause, timeline, links)


def _cycle(awaited: dict[int, int], position: int) -> list[int]:
    seen: dict[int, int] = {}
    while position not in seen:
        seen[position] = len(seen)
        position = awaited[position]
    return list(seen)[seen[position] :]


def _absence(operation: Operation, waiting: int, absent: int) -> str:
    gone = f"Rank {absent} is absent: it has finished"
    if operation.kind == "send":
        return (
            f"{gone}, so the message from rank {waiting} is never received. "
            "Give each send a recv on its dst, over the same dim."
        )
    if operation.kind == "recv":
        return (
            f"{gone}, so the message to rank {waiting} is never sent. "
            "Give each recv a send on its src, over the same dim."
        )
    fix = _SAME_CALLS
    if operation.backward_of is not None:
        fix = "Every rank must call backward() on what depends on that call, even with no rows."
    return f"{gone}, and rank {waiting} waits for it in {operation.kind}. {fix}"


def _circular(ranks: Sequence[int], kinds: set[str]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]} waits for itself. Give it another peer, or use isend or irecv."
    if kinds == {"send"}:
        fix = "A send waits for its recv: let one rank receive first, or use isend or shift."
    elif kinds == {"recv"}:
        fix = "Each receives before it sends: let one rank send first, or use irecv or shift."
    else:
        fix = "Each is in another call, or over another dim: give them one order on every rank."
    return f"They wait for each other in a cycle: {_listed([*ranks, ranks[0]], ' -> ')}. {fix}"


def _error(
    headline: str,
    waits: dict[int, Wait],
    cause: str,
    timeline: Timeline,
    links: list[tuple[Operation, int]],
) -> DeadlockError:
    rows = _folded(waits, timeline.mesh.ranks)
    if len(rows) > _MOST_LINES:
        named = {position for each, other in links[:4] for position in (each.position, other)}
        rows.sort(key=lambda row: named.isdisjoint(row[0]))
    cells = [(_ranks(timeline.mesh.ranks[at] for at in who), *rest) for who, *rest in rows]
    shown = cells[:_MOST_LINES]
    first, second = (max(len(row[column]) for row in shown) for column in (0, 1))
    lines = [f"  {who:{first}}  {call:{second}}  {where}".rstrip() for who, call, where in shown]
    if hidden := sum(len(row[0]) for row in rows[_MOST_LINES:]):
        lines.append(f"  and {hidden:,} more")
    error = DeadlockError("\n".join([f"{headline}:", *lines, cause]))
    timeline.blocked = {position: wait.operation for position, wait in waits.items()}
    timeline.waits_for = [(each.position, other) for each, other in links]
    error.timeline = timeline
    return error


def _folded(waits: dict[int, Wait], ranks: Sequence[int]) -> list[tuple[list[int], str, str]]:
    """The positions that are in the same call, but for its peer; the call; and its line."""
    alike: dict[tuple[str, str], list[int]] = {}
    for position in range(len(ranks)):
        call, where = "finished", ""
        if wait := waits.get(position):
            call, where = wait.operation.describe("its peer"), wait.operation.source
            where += f", waiting at {wait.source}" * (wait.source != where)
        alike.setdefault((call, where), []).append(position)
    rows = []
    for (call, where), positions in alike.items():
        if "its peer" in call:
            peers = [waits[at].operation.peer for at in sorted(positions, key=ranks.__getitem__)]
            call = call.replace("its peer", _listed(peers if len(set(peers)) > 1 else peers[:1]))
        rows.append((positions, call, where))
    return rows


def _ranks(numbers: Iterable[int]) -> str:
    """`rank 1`, or `ranks 0, 2-7`."""
    ordered, words = sorted(numbers), []
    for _, entries in groupby(enumerate(ordered), lambda entry: entry[1] - entry[0]):
        run = [number for _, number in entries]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 4 else list(map(str, run))
    return f"rank{'s' * (len(ordered) > 1)} {_listed(words)}"


def _listed(items: Sequence[object], separator: str = ", ") -> str:
    if len(items) > _MOST_NUMBERS:
        items = [*items[: _MOST_NUMBERS - 3], "...", *items[-2:]]
    return separator.join(map(str, items))
