"""Loss functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from simmesh.layout import NO_MESH, Layout, R
from simmesh.nn.layer import Layer
from simmesh.tensor.ops.elementwise import exp, log, maximum, where, widened
from simmesh.tensor.ops.indexing import checked_ids
from simmesh.tensor.placing import move, reduced
from simmesh.tensor.tensor import Tensor, as_tensor


def mse_loss(prediction: Tensor, label: Any, reduction: str = "mean") -> Tensor:
    """`(prediction - label) ** 2`. Its `reduction` over all elements is "mean", "sum" or "none"."""
    _check(reduction)
    output, target = as_tensor(prediction), as_tensor(label)
    if target.shape != output.shape:
        raise ValueError(f"mse_loss needs one shape, but got {output} and {target}")
    squares = (output - _sent_to(output, target)) ** 2
    if reduction == "none":
        return squares
    return squares.mean() if reduction == "mean" else squares.sum()


def cross_entropy(
    logits: Tensor, labels: Any, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log of the probability that softmax gives each label.

    logits: [..., vocabulary]. If they are split along the vocabulary they stay where they are, and
        three numbers a token are all-reduced.
    labels: integers of shape [...] or [..., 1]. One that is `ignore_index` has a loss of 0.
    reduction: "mean" over the labels that are not ignored (0 if all are), "sum", or "none" for a
        loss in the shape of the labels.
    """
    _check(reduction)
    logits = as_tensor(logits)
    vocabulary = logits.shape[-1]
    labels = checked_ids(labels, 0, vocabulary, "labels", ValueError, spare=ignore_index)
    shape = labels.shape
    if shape not in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        raise ValueError(f"cross_entropy needs a label for each row of {logits}, not {labels}")
    labels = _sent_to(logits, labels if labels.ndim < logits.ndim else labels.squeeze(-1))
    logits = reduced(widened(logits))
    shifted = logits - reduced(logits.detach().max(-1, keepdims=True))
    is_label = labels[..., None] == np.arange(vocabulary)
    losses = log(exp(shifted).sum(-1)) - reduced(where(is_label, shifted, 0).sum(-1))
    valid = labels != ignore_index
    losses = where(valid, losses, 0)
    if reduction == "none":
        return losses.reshape(shape)
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / maximum(valid.sum(), 1).astype(logits.dtype)


class MSELoss(Layer):
    """`mse_loss` as a layer, with this `reduction`."""

    def __init__(self, reduction: str = "mean") -> None:
        _check(reduction)
        self.reduction = reduction

    def forward(self, prediction: Tensor, label: Any) -> Tensor:
        return mse_loss(prediction, label, self.reduction)


class CrossEntropyLoss(Layer):
    """`cross_entropy` as a layer, with this `ignore_index` and `reduction`."""

    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        _check(reduction)
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, logits: Tensor, labels: Any) -> Tensor:
        return cross_entropy(logits, labels, self.ignore_index, self.reduction)


def _check(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'the reduction is {reduction!r}, but must be "mean", "sum" or "none"')


def _sent_to(output: Tensor, labels: Tensor) -> Tensor:
    """A pipeline's output is on its last stage, and the labels may be on any mesh."""
    if NO_MESH in (labels.value.mesh, output.value.mesh) or labels.value.mesh == output.value.mesh:
        return labels
    rows = [R if p.is_shard(labels.ndim) else p for p in output.value.layout.reduced().placements]
    return move(labels, Layout(output.value.mesh, rows, labels.shape))
