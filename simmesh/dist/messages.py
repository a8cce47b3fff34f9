"""Messages from one rank to another. Those between two ranks arrive in the order of sending."""

from __future__ import annotations

from typing import Any

from simmesh.dist.arguments import peer_in, unwrap, wrap
from simmesh.dist.rank import Request, source_line, this_rank


class Task:
    """A message under way, from `isend` or `irecv`."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def wait(self) -> Any:
        """Wait until the message has arrived. The receiver gets it, and the sender None."""
        if this_rank("Task.wait") is not self._request.rank:
            raise ValueError("wait() was called by another rank than the one that made the task")
        meeting, received = self._request.outcome(source_line())
        return wrap(received[0], meeting.operations[0].form) if received else None


def send(x: Any, dst: int, dim: str | None = None) -> None:
    """Send `x` to position `dst` along `dim`, and wait until it is received. It has no gradient.

    >>> def relay():
    ...     if sm.dist.get_rank() == 0:
    ...         return sm.dist.send(np.arange(3), 1)
    ...     return sm.dist.recv(0)
    >>> sm.spawn(relay, "pp=2")
    {0: None, 1: array([0, 1, 2])}
    """
    _send("send", x, dst, dim).wait()


def recv(src: int, dim: str | None = None) -> Any:
    """Wait for the next message from position `src` along `dim`, and return it as it was sent."""
    return _recv("recv", src, dim).wait()


def isend(x: Any, dst: int, dim: str | None = None) -> Task:
    """As `send` of `x` to `dst` along `dim`, but return at once, with a task to `wait()` for."""
    return _send("isend", x, dst, dim)


def irecv(src: int, dim: str | None = None) -> Task:
    """As `recv` from `src` along `dim`, but return at once. The task's `wait()` gives the data."""
    return _recv("irecv", src, dim)


def _send(call: str, x: Any, dst: int, dim: str | None) -> Task:
    rank = this_rank(call)
    group, name = rank.group(call, dim)
    peer, (array, form) = peer_in(call, "dst", dst, group, name), unwrap(call, x)
    return Task(rank.post("send", [array], group=group, dim=name, peer=peer, form=form))


def _recv(call: str, src: int, dim: str | None) -> Task:
    rank = this_rank(call)
    group, name = rank.group(call, dim)
    return Task(
        rank.post("recv", group=group, dim=name, peer=peer_in(call, "src", src, group, name))
    )
