"""Load-balance losses. All are sums over experts of (slots routed) x (probability), rescaled."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from simmesh.comm.blocks import Blocks
from simmesh.layout import Layout
from simmesh.moe.segments import Table, group_sizes, segments_of
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.products import as_rows
from simmesh.tensor.tensor import Tensor


def balance_loss(
    probabilities: Tensor, experts: Tensor, n_group: int, scale: Callable[[int, int], float]
) -> Tensor:
    """The mean over token groups of `scale(tokens, slots) * sum_e(count_e * sum of p_e)`.

    `count_e` is how many of the group's slots `experts` sends to e, and `slots` is their total.
    A group with no slots adds 0.
    """
    ids, n_expert = experts.value, probabilities.shape[-1]
    segments = segments_of(ids.layout, n_group)
    sizes = group_sizes(ids.layout.size // ids.shape[-1], n_group)

    def total(rows: Table, group: int, columns: Table) -> Table:
        return np.broadcast_to(rows.sum(0), rows.shape)

    counts = segments.within_groups(segments.count(ids, n_expert), total).blocks

    def weights(position: int) -> np.ndarray:
        """What each token's probabilities count for. The loss is linear in them."""
        block = np.zeros((*ids.blocks.at(position).shape[:-1], n_expert), dtype)
        for segment, row in zip(segments.at(position), counts.at(position), strict=False):
            if slots := int(row.sum()):
                as_rows(block)[segment.rows] = (
                    row * scale(int(sizes[segment.group]), slots) / n_group
                )
        return block

    dtype = probabilities.dtype if probabilities.dtype.itemsize >= 4 else np.dtype(np.float32)
    layout = Layout(ids.mesh, ids.layout.placements, probabilities.shape)
    weighing = DistArray(layout, dtype, Blocks.build(ids.blocks.spread, weights), False)
    return (probabilities * Tensor(weighing)).sum()
