"""Gradient clipping by the norm of all gradients together."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from simmesh.layout import NO_MESH, Layout, ProcessMesh
from simmesh.optim.optimizers import Pairs
from simmesh.tensor.ops.elementwise import maximum, sqrt
from simmesh.tensor.placing import move
from simmesh.tensor.tensor import Tensor


class ClipGradByGlobalNorm:
    """Scale every gradient by `clip_norm / max(clip_norm, norm)`.

    Each parameter counts once, whatever mesh it is on and however often it is replicated. One
    whose `need_clip` is False is neither counted nor scaled. `norm` is that of the last step.
    """

    def __init__(self, clip_norm: float) -> None:
        if not 0 < clip_norm < np.inf:
            raise ValueError(f"clip_norm is {clip_norm}, but must be a number above 0")
        self.clip_norm = float(clip_norm)
        self.norm: Tensor | None = None

    def __call__(self, params_grads: Pairs) -> Pairs:
        grads = [grad for parameter, grad in params_grads if parameter.need_clip]
        if not grads:
            return params_grads
        self.norm = global_norm(grads)
        scale = self.clip_norm / maximum(self.norm, self.clip_norm)
        scales = {
            mesh: _copy_to(mesh, scale) for mesh in dict.fromkeys(g.value.mesh for g in grads)
        }
        return [
            (p, g * scales[g.value.mesh].astype(g.dtype) if p.need_clip else g)
            for p, g in params_grads
        ]


def global_norm(grads: Iterable[Tensor]) -> Tensor:
    """The L2 norm of the tensors together, in float64, on the first one's mesh."""
    # Squares that await the same reduction are added first, so that they share one all-reduce.
    sums: dict[Layout, Tensor] = {}
    for grad in grads:
        square = sum_of_squares(grad)
        layout = square.value.layout
        sums[layout] = sums[layout] + square if layout in sums else square
    home = next((layout.mesh for layout in sums if layout.mesh is not NO_MESH), NO_MESH)
    first, *others = (_copy_to(home, square) for square in sums.values())
    return sqrt(sum(others, first))


def sum_of_squares(grad: Tensor) -> Tensor:
    """Partial where the gradient is split, and Replicate where it is copied: so it counts once."""
    return (grad.astype(np.float64) ** 2).sum()


def _copy_to(mesh: ProcessMesh, scalar: Tensor) -> Tensor:
    return move(scalar, Layout.replicated(mesh, ()))
