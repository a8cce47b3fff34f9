"""Loss functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from simmesh.layout import NO_MESH, Layout, R
from simmesh.tensor.ops.elementwise import exp, log, maximum, where
from simmesh.tensor.ops.indexing import checked_ids
from simmesh.tensor.placing import move
from simmesh.tensor.tensor import Tensor, as_tensor


def mse_loss(prediction: Tensor, label: Any) -> Tensor:
    """The mean of `(prediction - label) ** 2` over all elements."""
    target = as_tensor(label)
    if target.shape != prediction.shape:
        raise ValueError(f"mse_loss needs one shape, but got {prediction} and {target}")
    return ((prediction - _sent_to(prediction, target)) ** 2).mean()


def cross_entropy(logits: Tensor, labels: Any, ignore_index: int = -100) -> Tensor:
    """The mean over the labels that are not `ignore_index`, or 0 if all are.

    `logits` are [..., vocabulary], and `labels` are integers of shape [...]. Logits split along the
    vocabulary stay where they are: three numbers a token are all-reduced.
    """
    vocabulary = logits.shape[-1]
    labels = checked_ids(labels, 0, vocabulary, "labels", ValueError, spare=ignore_index)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(f"cross_entropy needs a label for each row of {logits}, not {labels}")
    labels = _sent_to(logits, labels)
    logits = _reduced(logits.astype(np.float32) if logits.dtype.itemsize < 4 else logits)
    shifted = logits - _reduced(logits.detach().max(-1, keepdims=True))
    is_label = labels[..., None] == np.arange(vocabulary)
    losses = log(exp(shifted).sum(-1)) - _reduced(where(is_label, shifted, 0).sum(-1))
    valid = labels != ignore_index
    return where(valid, losses, 0).sum() / maximum(valid.sum(), 1).astype(logits.dtype)


def _sent_to(output: Tensor, labels: Tensor) -> Tensor:
    """A pipeline's output is on its last stage, and the labels may be on any mesh."""
    if NO_MESH in (labels.value.mesh, output.value.mesh) or labels.value.mesh == output.value.mesh:
        return labels
    rows = [R if p.is_shard(labels.ndim) else p for p in output.value.layout.reduced().placements]
    return move(labels, Layout(output.value.mesh, rows, labels.shape))


def _reduced(x: Tensor) -> Tensor:
    return move(x, x.value.layout.reduced()) if x.value.layout.partials else x
