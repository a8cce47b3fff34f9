"""Each process has its own copy of data without a mesh, and the copies must be the same."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from simmesh.comm.device import Array, to_host
from simmesh.comm.processes import world


def require_same_everywhere(what: str, arrays: Sequence[Array]) -> None:
    here = world()
    if not arrays or (here.size == 1 and not here.inside_rank):
        return
    mine = [(array.shape, array.dtype.name, _checksum(array)) for array in arrays]
    everyone = here.allgather((what,), mine)
    for process, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            raise ValueError(
                f"{what} got different data on process 0 and process {process}. Every process "
                "runs the whole script, so seed its random numbers, and draw them on all"
            )


def _checksum(array: Array) -> int:
    host = to_host(array)
    if host.dtype.char in "gG":  # a long double has padding bytes, which hold anything
        host = host.astype(complex)
    return zlib.crc32(np.ascontiguousarray(host).reshape(-1).view(np.uint8).data)
