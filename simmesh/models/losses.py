"""The loss of a language model, as transformers takes it."""

from __future__ import annotations

from typing import Any

import numpy as np

from simmesh.models.llama import Llama
from simmesh.moe.balance import Tally, pooled_balance_loss, sent_to, total
from simmesh.nn import Layer, cross_entropy
from simmesh.tensor.redistribute import gathered
from simmesh.tensor.tensor import Tensor

IGNORED = -100
Batch = tuple[Any, Any]


def next_token_labels(input_ids: np.ndarray) -> np.ndarray:
    """Labels for `input_ids`: position t is scored against token t + 1, and the last not at all."""
    return np.concatenate([input_ids[:, 1:], np.full((len(input_ids), 1), IGNORED)], axis=1)


def valid_tokens(batch: Batch) -> int:
    """How many labels of a `batch` of (input_ids, labels) count. The ranks all-reduce theirs."""
    count = (batch[1] != IGNORED).sum()
    return int(gathered(count.value) if isinstance(count, Tensor) else count)


def causal_lm_loss(model: Layer, batch: Batch) -> Tensor:
    """The mean cross-entropy of `model` on a `batch` of (input_ids, labels), without labels of
    -100; plus the routers' losses, where the model's config gives them a weight."""
    if not has_router_loss(model):
        return _token_loss(model, batch)
    parts = CausalLMLoss()
    return parts.tokens(model, batch) + parts.routers(model)


def has_router_loss(model: Layer) -> bool:
    if not isinstance(model, Llama) or not model.gates:
        return False
    return bool(model.config.router_aux_loss_coef or model.config.router_z_loss_coef)


def _token_loss(model: Layer, batch: Batch) -> Tensor:
    input_ids, labels = batch
    return cross_entropy(model(input_ids), labels, IGNORED)


class CausalLMLoss:
    """`causal_lm_loss` in two parts, for micro-batches of a model with router losses.

    A pooled balance loss is a product of two sums over the whole batch, and so no sum of the
    micro-batches' losses. Give `tokens` as the `loss`, and `routers` as the `batch_loss`.
    """

    _tallies: list[Tally]
    _sums: list[Tensor]  # losses that are means over rows, times their rows
    _rows: int
    _last: Tensor | None

    def __init__(self) -> None:
        self._forget()

    def tokens(self, model: Any, batch: Batch) -> Tensor:
        """The cross-entropy of one micro-batch. What the routers did is kept for `routers`."""
        loss, rows, config = _token_loss(model, batch), len(batch[0]), model.config
        for gate in model.gates:
            if gate.tally is not None:
                self._tallies.append(gate.tally)
            if (balance := gate.get_loss()) is not None:
                self._sums.append(balance * (config.router_aux_loss_coef * rows))
            if (z_loss := gate.get_z_loss()) is not None:
                self._sums.append(z_loss * (config.router_z_loss_coef * rows))
        self._rows, self._last = self._rows + rows, loss.detach()
        return loss

    def routers(self, model: Any) -> Tensor:
        """The routers' weighted losses, over the micro-batches since the last call."""
        terms = [total(self._sums) / self._rows] if self._sums else []
        if self._tallies:
            terms.append(pooled_balance_loss(self._tallies) * model.config.router_aux_loss_coef)
        last = self._last
        if last is None or not terms:
            raise ValueError("there is no router loss: call `tokens` first, on a model with one")
        self._forget()
        return sent_to(last, total(terms)).astype(last.dtype)

    def _forget(self) -> None:
        self._tallies, self._sums, self._rows, self._last = [], [], 0, None
