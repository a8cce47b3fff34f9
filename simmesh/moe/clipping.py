"""Paddle's gradient clip for models with experts."""

from __future__ import annotations

from collections.abc import Callable

from simmesh.optim import ClipGradByGlobalNorm
from simmesh.tensor import Tensor


class ClipGradForMOEByGlobalNorm(ClipGradByGlobalNorm):
    """Clip to `clip_norm`, where norm^2 = the dense gradients' squares, once, plus every expert's.

    Paddle must be told which parameters are experts and over which group. Here each gradient's
    layout says so. `is_expert_param_func`, `moe_group` and `group_name` are accepted only so that
    Paddle's calls carry over.
    """

    def __init__(
        self,
        clip_norm: float,
        is_expert_param_func: Callable[[Tensor], bool] | None = None,
        moe_group: object = None,
        group_name: str = "default_moe_group",
    ) -> None:
        super().__init__(clip_norm)
