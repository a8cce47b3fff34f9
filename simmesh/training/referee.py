"""Near-tied router scores flip with the order of a sum, and that is no bug.

So the reference makes its discrete choices from the parallel run's scores, by itself and on one
rank. Those scores are compared with its own like any other output, ahead of the choices: a flip
passes only where the scores agree to within rounding.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from simmesh.moe import NaiveGate, topk
from simmesh.tensor import Tensor
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.nested import dotted
from simmesh.training.run import StepResult


class TieReferee:
    def __init__(self, parallel: StepResult) -> None:
        self.flips = 0
        found: dict[tuple[str, int], list[np.ndarray]] = {}
        for layer, name, scores in parallel.outputs:
            if name == dotted(layer, "scores") and scores.ndim:
                width = scores.shape[-1]
                found.setdefault((layer, width), []).append(scores.numpy().reshape(-1, width))
        # Rows are taken in order, so the runs may cut the batch into different micro-batches.
        self._rows = {key: np.concatenate(tables) for key, tables in found.items()}
        self._taken: Counter[tuple[str, int]] = Counter()

    def __call__(self, layer: str, gate: NaiveGate, scores: Tensor) -> Tensor:
        key, own = (layer, scores.shape[-1]), scores.numpy().reshape(-1, scores.shape[-1])
        start = self._taken[key]
        self._taken[key] += len(own)
        theirs = self._rows.get(key, own[:0])[start : start + len(own)].astype(own.dtype)
        if theirs.shape != own.shape:
            return scores
        differ = (theirs != own).any(axis=1)
        if not differ.any():
            return scores
        if own.shape[1] == gate.tot_expert:
            ours, others = (topk(rows[differ], gate.top_k)[1] for rows in (own, theirs))
            self.flips += int((ours != others).any(axis=1).sum())
        value = DistArray.distribute(theirs.reshape(scores.shape), scores.value.layout)
        return Tensor(value.on_device(scores.value.on_gpu))
