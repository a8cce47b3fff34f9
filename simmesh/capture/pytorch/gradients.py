"""Follow what a script does to its gradients between the backward pass and the optimizer."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from simmesh.capture.frameworks import local
from simmesh.capture.source import user_line
from simmesh.capture.weights import Weight

_NORMS = {"linalg_vector_norm", "norm", "pow", "dot", "vdot", "sqrt", "rsqrt", "linalg_powsum"}


@dataclass(frozen=True)
class _Scaling:
    elements: range  # of the storage
    factor: float


class GradientTracker:
    """Knows which gradient a buffer was filled from, and by how much it has been clipped.

    Clipping, by whatever code, is to scale a gradient after a norm was taken.
    """

    def __init__(self) -> None:
        self.active = self._norm_taken = False
        self.clipped_at: str | None = None
        self._names: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()
        self._scalings: weakref.WeakKeyDictionary[Any, list[_Scaling]] = weakref.WeakKeyDictionary()

    def start(self, weights: Iterable[Weight]) -> None:
        """A backward pass has ended."""
        self._names.clear()
        self._scalings.clear()
        for weight in weights:
            for handle in weight.handles[-1:]:
                main = getattr(handle, "main_grad", None)
                self._name(local(handle.grad if main is None else main), f"grad.{weight.name}")
        self.active, self._norm_taken, self.clipped_at = True, False, None

    def stop(self) -> None:
        self.active = False

    def name(self, tensor: Any) -> str | None:
        if not (self.active and _is_plain(tensor)):
            return None
        return self._names.get(tensor.untyped_storage(), {}).get(tensor.storage_offset())

    def factor(self, tensor: Any) -> float:
        if not _is_plain(tensor):
            return 1.0
        scalings = self._scalings.get(tensor.untyped_storage(), [])
        return math.prod(s.factor for s in scalings if tensor.storage_offset() in s.elements)

    def exchanged(self, tensor: Any) -> None:
        """What was scaled before a collective was weighted, and not clipped."""
        if self.active and _is_plain(tensor):
            self._scale(tensor, 1 / self.factor(tensor))

    def ran(self, func: Any, args: Any, result: Any) -> None:
        op = func.overloadpacket.__name__.removeprefix("_foreach_")
        self._norm_taken |= op in _NORMS or (op == "mul" and args[0] is args[1])
        if func.is_view or not args:
            return
        sources = args[1:] if op == "copy_" else args
        names = {name for each in sources if (name := self.name(each))}
        self._name(result, names.pop() if len(names) == 1 else None)
        if not self._norm_taken:
            return
        if op in ("copy_", "_to_copy", "clone") and _is_plain(result):
            self._scale(result, self.factor(sources[0]) / self.factor(result))
        elif op in ("mul", "mul_", "div", "div_") and (factor := _irregular(args[1])):
            factor = 1 / factor if op.startswith("div") else factor
            self.clipped_at = user_line()
            targets = _listed(args[0] if op.endswith("_") else result)
            for source, target in zip(_listed(args[0]), targets, strict=True):
                self._scale(target, factor if target is source else factor * self.factor(source))

    def _name(self, tensor: Any, name: str | None) -> None:
        if _is_plain(tensor):
            names = self._names.setdefault(tensor.untyped_storage(), {})
            names.pop(tensor.storage_offset(), None)
            if name:
                names[tensor.storage_offset()] = name

    def _scale(self, tensor: Any, factor: float) -> None:
        if _is_plain(tensor) and factor != 1:
            elements = range(tensor.storage_offset(), tensor.storage_offset() + tensor.numel())
            scalings = self._scalings.setdefault(tensor.untyped_storage(), [])
            scalings.append(_Scaling(elements, factor))


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _irregular(value: Any) -> float | None:
    """The number, if it can have come from a norm. A count of ranks or of batches has not."""
    if _is_plain(value) and value.numel() == 1 and value.is_floating_point() and not value.is_meta:
        return number if 0 < (number := value.item()) < math.inf else None
    if isinstance(value, float) and 0 < value < math.inf:
        count = max(value, 1 / value)
        return None if math.isclose(count, round(count), rel_tol=1e-12) else value
    return None
