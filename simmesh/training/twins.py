"""The reference's twins: its passes once more, with other rounding or with none."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from simmesh.comm.reductions import is_float
from simmesh.tensor import Tensor
from simmesh.tensor.context import Interceptor
from simmesh.tensor.dispatch import Op
from simmesh.tensor.ops.elementwise import CAST
from simmesh.tensor.ops.products import BATCHED_MATMUL, EINSUM, MATMUL
from simmesh.tensor.ops.reducing import SUM
from simmesh.tensor.tensor import derive
from simmesh.training.run import Run
from simmesh.training.snapshot import Snapshot
from simmesh.training.watching import Passes

FLOAT64 = np.dtype(np.float64)
_SUMS = (SUM, MATMUL, BATCHED_MATMUL, EINSUM)


@dataclass(frozen=True)
class Recast:
    """An interceptor under which every op computes in one dtype, whatever the model casts to."""

    dtype: np.dtype

    def __call__(self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
        if op is CAST and is_float(settings["dtype"]):
            return operands[0].astype(self.dtype)
        return op(*(x.astype(self.dtype) if is_float(x.dtype) else x for x in operands), **settings)


@dataclass(frozen=True)
class Jitter:
    """An interceptor that moves each result and its gradient at random, by up to `size` of it.

    The reference's own rounding is one draw of the noise. In a small tensor, or one whose terms
    cancel, that draw may be near zero by luck. This makes others.
    """

    size: float
    draw: int

    def __call__(self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
        if op in _SUMS:  # ranks round their terms, which may be far larger than the sum
            operands = tuple(map(self._jittered, operands))
        return self._jittered(op(*operands, **settings))

    def _jittered(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x
        return derive([x.in_use().map(self._moved)], [x], lambda g: [g.map(self._moved)])[0]

    def _moved(self, x: np.ndarray) -> np.ndarray:
        # Seeded by the values, so that all processes that hold them move them alike.
        generator = np.random.default_rng([self.draw, zlib.crc32(x.tobytes())])
        return np.asarray(x * generator.uniform(1 - self.size, 1 + self.size, x.shape), x.dtype)


def twin_passes(
    run: Run, batch: Any, start: Snapshot, dtype: np.dtype, *interceptors: Interceptor
) -> Passes | None:
    """The passes from `start` in `dtype`, or None if the model cannot run so. Nothing changes."""
    end = run.snapshot()
    start.restore()
    for tensor in [*run.parameters.values(), *run.buffers().values()]:
        if is_float(tensor.dtype):
            tensor.value = tensor.value.astype(dtype)
    with np.errstate(all="ignore"):
        twin = run.passes(batch, *interceptors, Recast(dtype))
    start.restore()
    end.restore()
    return None if twin.error else twin
