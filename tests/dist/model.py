"""Random rank programs, and a plain model of what they do. It shares no code with simmesh.

A program gives each position a list of calls. A rank starts with a table of its own, and each call
mixes what it receives into that table, so an array that goes astray shows in all that follows.
"""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.support import REDUCE, chunk

COLLECTIVES = "all_reduce all_gather reduce_scatter all_to_all broadcast shift barrier"


class Call(NamedTuple):
    kind: str
    dim: str | None
    rows: int = 2
    dtype: str = "int64"
    option: object = None  # op, axis, src, dst or by


def members(mesh, position, dim):
    grid = np.arange(mesh.size).reshape(mesh.shape)
    if dim is None:
        return tuple(range(mesh.size))
    at = list(np.unravel_index(position, mesh.shape))
    at[mesh.dim_names.index(dim)] = slice(None)
    return tuple(grid[tuple(at)].tolist())


def start(position):
    return (np.arange(12).reshape(4, 3) * (position + 2) + position) % 7


def given(call, table, size):
    x = table[: call.rows].astype(call.dtype)
    return [x[: j % 3] + j for j in range(size)] if call.kind == "all_to_all" else x


def mixed(table, received):
    flat = np.concatenate([np.ravel(part) for part in received]).astype(np.int64)
    return (table * 3 + (flat * np.arange(1, len(flat) + 1)).sum()) % 7


def run_rank(calls, position, dist):
    """What a rank receives when it makes these calls through `dist`."""
    table, log, tasks = start(position), [], []
    for call in calls:
        x, dim = given(call, table, dist.get_world_size(call.dim)), call.dim
        match call.kind:
            case "all_reduce" | "all_gather" | "reduce_scatter" | "shift":
                got = getattr(dist, call.kind)(x, dim, call.option)
            case "broadcast" | "send":
                got = getattr(dist, call.kind)(x, call.option, dim)
            case "all_to_all":
                got = dist.all_to_all(x, dim)
            case "recv":
                got = dist.recv(call.option, dim)
            case "barrier":
                got = dist.barrier(dim)
            case "isend":
                got = tasks.append(dist.isend(x, call.option, dim))
            case "irecv":
                got = tasks.append(dist.irecv(call.option, dim))
            case "wait":
                got = tasks.pop(0).wait() if tasks else None
        if got is not None:
            log.append(got if isinstance(got, list) else [got])
            table = mixed(table, log[-1])
    return log


def model(mesh, program):
    """Each position's log, or None if the program cannot finish. Ranks are polled in turn."""
    arrivals, channels = {}, {}

    def collective(position, call, group, x, turn):
        met = arrivals.setdefault((group, turn), {})
        met[position] = call, x
        while (
            len(met) < len(group) or len({_signature(c, len(group)) for c, _ in met.values()}) > 1
        ):
            yield False
        return _result(call, [met[member][1] for member in group], group.index(position))

    def wait(kind, channel, turn):
        while min(map(len, channel.values())) <= turn:
            yield False
        return [channel["send"][turn]] if kind == "recv" else None

    def rank(position, log):
        table, tasks, turns = start(position), [], {}
        for call in program[position]:
            group, got = members(mesh, position, call.dim), None
            x, kind = given(call, table, len(group)), call.kind.removeprefix("i")
            if kind in ("send", "recv"):
                ends = (position, group[call.option])[:: 1 if kind == "send" else -1]
                channel = channels.setdefault((group, ends), {"send": [], "recv": []})
                task = wait(kind, channel, len(channel[kind]))
                channel[kind].append(x)
                got = (yield from task) if kind == call.kind else tasks.append(task)
            elif kind == "wait":
                got = (yield from tasks.pop(0)) if tasks else None
            else:
                turns[group] = turns.get(group, 0) + 1
                got = yield from collective(position, call, group, x, turns[group])
            if got is not None:
                log.append(got)
                table = mixed(table, got)

    logs = [[] for _ in program]
    ranks = [rank(position, log) for position, log in enumerate(logs)]
    for _ in range(sum(map(len, program)) + 1):  # every turn ends some call, or none ever will
        done = [next(each, True) for each in ranks]
        if all(done):
            unmet = any(len(c["send"]) != len(c["recv"]) for c in channels.values())
            return None if unmet else logs
    return None


def _signature(call, size):
    if call.kind == "barrier":
        return call.kind
    any_length = call.kind == "all_to_all" or (call.kind, call.option) == ("all_gather", 0)
    option = call.option % size if call.kind == "shift" else call.option
    return call.kind, call.dtype, option, None if any_length else call.rows


def _result(call, xs, me):
    match call.kind:
        case "all_reduce":
            return [REDUCE[call.option](xs, axis=0).astype(call.dtype)]
        case "all_gather":
            return [np.concatenate(xs, call.option)]
        case "reduce_scatter":
            total = np.sum(xs, axis=0).astype(call.dtype)
            return [total.take(chunk(range(total.shape[call.option]), len(xs), me), call.option)]
        case "all_to_all":
            return [pieces[me] for pieces in xs]
        case "broadcast":
            return [xs[call.option]]
        case "shift":
            return [xs[(me - call.option) % len(xs)]]


def _size(mesh, dim):
    return len(members(mesh, 0, dim))


@st.composite
def calls(draw, mesh, kinds):
    kind, dim = draw(st.sampled_from(kinds)), draw(st.sampled_from([*mesh.dim_names, None]))
    option = {
        "all_reduce": st.sampled_from(["sum", "max", "min"]),
        "all_gather": st.integers(0, 1),
        "reduce_scatter": st.integers(0, 1),
        "shift": st.integers(-2, 2),
        "all_to_all": st.none(),
        "barrier": st.none(),
    }.get(kind, st.integers(0, _size(mesh, dim) - 1))
    dtype = draw(st.sampled_from(["int64", "float32"]))
    return Call(kind, dim, draw(st.integers(0, 4)), dtype, draw(option))


@st.composite
def programs(draw, mesh):
    """A program that finishes: its calls have one order that every rank keeps to."""
    program = [[] for _ in range(mesh.size)]
    for call in draw(
        st.lists(calls(mesh, [*COLLECTIVES.split(), "send", "isend"]), min_size=2, max_size=8)
    ):
        src = draw(st.integers(0, _size(mesh, call.dim) - 1))
        receive = draw(st.sampled_from(["recv", "irecv"]))
        only = draw(st.none() | st.integers(0, mesh.size - 1))  # one group, or all of them
        for position, own in enumerate(program):
            group = members(mesh, position, call.dim)
            if only is not None and only not in group:
                continue
            if "send" not in call.kind:
                own.append(call)
                continue
            if position == group[src]:
                own.append(call._replace(kind="isend") if src == call.option else call)
            if position == group[call.option]:
                own.append(Call(receive, call.dim, option=src))
    for own in program:
        own += [Call("wait", None) for call in own if call.kind in ("isend", "irecv")]
    return program


@st.composite
def damaged(draw, mesh, program):
    """The program with one call of one rank removed, changed or moved."""
    program = [list(own) for own in program]
    own = draw(st.sampled_from([own for own in program if own]))
    call = own.pop(at := draw(st.integers(0, len(own) - 1)))
    match draw(st.sampled_from(["removed", "moved", "rows", "dtype", "replaced", "redrawn"])):
        case "moved":
            own.insert(draw(st.integers(0, len(own))), call)
        case "rows":
            own.insert(at, call._replace(rows=(call.rows + 1) % 5))
        case "dtype":
            own.insert(at, call._replace(dtype="float64"))
        case "replaced":
            own.insert(at, draw(calls(mesh, [*COLLECTIVES.split(), "send", "recv", "irecv"])))
        case "redrawn":
            other = draw(calls(mesh, [call.kind]))
            own.insert(at, call._replace(dim=other.dim, option=other.option))
    return program
