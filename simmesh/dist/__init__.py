"""Rank programs: code that is written for one rank, with explicit collectives.

These calls work inside a function that `sm.spawn` or `sm.local_map` runs. Arrays or tensors go in,
the same kind comes out, and no argument is changed.
"""

from simmesh.dist.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    get_rank,
    get_world_size,
    reduce_scatter,
    shift,
)
from simmesh.dist.messages import irecv, isend, recv, send
from simmesh.dist.timeline import Timeline, mark

__all__ = [
    "Timeline",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "get_rank",
    "get_world_size",
    "irecv",
    "isend",
    "mark",
    "recv",
    "reduce_scatter",
    "send",
    "shift",
]
