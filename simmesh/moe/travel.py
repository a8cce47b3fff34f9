"""Rows go to their experts' ranks, and come back: a ragged all-to-all each way.

A rank knows only its own counts, as in a real stack. At home its rows are ordered by (owner, local
expert). They arrive ordered by (sender, local expert), and the experts want them by expert.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from simmesh.comm import along, tracing
from simmesh.comm.blocks import Blocks, map_blocks
from simmesh.comm.collectives import take, transposed_rows
from simmesh.comm.device import Array


@dataclass(frozen=True)
class Travel:
    """One routing's counts along a mesh dim. Each rank's block is [member, local expert]."""

    dim: int
    sent: Blocks  # how many rows this rank has for each owner's experts
    received: Blocks  # how many each sender has for this rank's experts
    n_moved: int  # over the whole mesh, the rows that change rank: for the trace

    def scatter(self, rows: Blocks, row_bytes: int) -> Blocks:
        arrived = self._all_to_all("global_scatter", rows, self.sent, self.received, row_bytes)
        return map_blocks(_regroup, arrived, self.received)

    def gather(self, rows: Blocks, row_bytes: int) -> Blocks:
        by_sender = map_blocks(lambda x, counts: _regroup(x, counts.T), rows, self.received)
        return self._all_to_all("global_gather", by_sender, self.received, self.sent, row_bytes)

    def _all_to_all(
        self, name: str, rows: Blocks, going: Blocks, coming: Blocks, row_bytes: int
    ) -> Blocks:
        mesh = rows.spread.mesh
        if mesh.shape[self.dim] == 1:
            return rows
        over = mesh.dim_names[self.dim]
        tracing.record("all_to_all", over, self.n_moved * row_bytes, f"{name}, {self.n_moved} rows")
        totals = (map_blocks(lambda counts: counts.sum(1), each) for each in (going, coming))
        return along.all_to_all_v((name, "over", over, "of", mesh), rows, self.dim, *totals)


def _regroup(rows: Array, counts: np.ndarray) -> Array:
    return rows if 1 in counts.shape else take(rows, 0, transposed_rows(counts))
