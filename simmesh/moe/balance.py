"""A gate's losses. A balance loss is a sum over experts of slots x probability, rescaled."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simmesh.comm.blocks import Blocks
from simmesh.layout import Layout
from simmesh.moe.kernels import COUNT_SLOTS
from simmesh.moe.segments import Table, group_sizes, segments_of
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.elementwise import exp, log
from simmesh.tensor.ops.products import as_rows
from simmesh.tensor.placing import move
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


class Tally(NamedTuple):
    """What one call of a gate adds to a balance loss that pools several."""

    tokens: int
    slots: Tensor  # [expert]: how many tokens have it among their top k
    probabilities: Tensor  # [expert]: summed over the tokens

    @classmethod
    def of(cls, probabilities: Tensor, experts: Tensor) -> Tally:
        *tokens, n_expert = probabilities.shape
        return cls(
            math.prod(tokens),
            COUNT_SLOTS(experts, n_expert=n_expert),
            _widened(probabilities).sum(range(len(tokens))),
        )


def pooled_balance_loss(tallies: Sequence[Tally]) -> Tensor:
    """The balance loss of all the tokens of `tallies` as one group, as transformers takes it.

    That is `T * sum_e(slots_e / tokens * mean p_e)` for T experts, which is topk times the loss of
    a "global" gate. The tallies may be of several layers, pipeline stages and micro-batches.
    """
    if not tallies or None in tallies:
        raise ValueError('give the tallies of gates that have run, with balance_loss="pooled"')
    tokens = max(sum(tally.tokens for tally in tallies), 1)
    slots = total([tally.slots for tally in tallies])
    probabilities = total([tally.probabilities for tally in tallies])
    return (slots.astype(probabilities.dtype) * probabilities).sum() * (len(slots) / tokens**2)


def total(terms: Sequence[Tensor]) -> Tensor:
    """The sum, on the last term's mesh: the others may lie on earlier pipeline stages."""
    result = terms[0]
    for term in terms[1:]:
        result = sent_to(term, result) + term
    return result


def sent_to(other: Tensor, x: Tensor) -> Tensor:
    """`x`, where it can meet `other`."""
    mesh = other.process_mesh
    if mesh is None or x.process_mesh in (None, mesh):
        return x
    return move(x, Layout.replicated(mesh, x.shape))


def z_loss(logits: Tensor) -> Tensor:
    """The mean over tokens of logsumexp(logits)^2, which keeps the logits small."""
    logits = _widened(logits)
    peak = logits.detach().max(-1, keepdims=True)
    logsumexp = log(exp(logits - peak).sum(-1, keepdims=True)) + peak
    return (logsumexp**2).sum() / max(logsumexp.size, 1)


def _widened(x: Tensor) -> Tensor:
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x
