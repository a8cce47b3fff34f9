"""What an MoELayer routed where, as plain arrays that every process has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernels_cupy.checks import DROPPED
from simmesh.comm.device import to_host
from simmesh.comm.transport import look
from simmesh.layout.drawable import Drawable
from simmesh.moe.exchange import Exchange
from simmesh.tensor.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Routing(Drawable):
    """What one call of an MoELayer did. Tokens are numbered in C order over all axes but the last.

    experts: [token, topk], with -1 where the slot was dropped.
    chosen: the same before dropping, where the gate tells.
    weights: [token, topk].
    counts: for each rank, how many slots it sent to each expert.
    expert_ranks: for each expert, the ranks that hold it.
    """

    experts: NDArray[np.int64]
    chosen: NDArray[np.int64]
    weights: np.ndarray
    counts: dict[int, NDArray[np.int64]]
    expert_ranks: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, exchange: Exchange, ids: Tensor, weights: Tensor, chosen: Tensor | None) -> Routing:
        """This is a look, for people: nothing that the job computes depends on it."""
        mesh, shape = exchange.mesh, (-1, exchange.topk)
        experts = ids.numpy().astype(np.int64)
        by_position = look(("a look at the routing",), exchange.counts, range(mesh.size))
        counts = dict(zip(mesh.ranks, map(to_host, by_position), strict=True))
        owners = tuple(sub.ranks for sub in exchange.sub_meshes for _ in range(exchange.n_local))
        before = chosen.numpy() if chosen is not None and (experts == DROPPED).any() else experts
        return cls(
            experts.reshape(shape),
            before.reshape(shape),
            weights.value.numpy().reshape(shape),
            counts,
            owners,
        )

    @property
    def dropped(self) -> NDArray[np.bool_]:
        """[token, topk]: which slots reached no expert."""
        return np.equal(self.experts, DROPPED)

    @property
    def tokens_by_expert(self) -> NDArray[np.int64]:
        return self._histogram(self.experts)

    @property
    def drops_by_expert(self) -> NDArray[np.int64]:
        return self._histogram(self.chosen[self.dropped])

    def _histogram(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.bincount(ids[ids != DROPPED], minlength=len(self.expert_ranks))

    def __repr__(self) -> str:
        return (
            f"Routing({len(self.experts)} tokens, top-{self.experts.shape[1]}, "
            f"tokens by expert {self.tokens_by_expert}, drops by expert {self.drops_by_expert})"
        )
