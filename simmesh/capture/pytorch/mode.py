"""The one dispatch mode through which every op of a recorded process goes."""

from dataclasses import asdict
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simmesh.capture.frameworks import recomputing
from simmesh.capture.pytorch.collectives import NAMESPACES, describe
from simmesh.capture.pytorch.gradients import GradientTracker
from simmesh.capture.pytorch.promotion import (
    dtype_name,
    narrow_dtype,
    rounds_to,
    run_promoted,
    with_wide_dtypes,
)
from simmesh.capture.session import Session
from simmesh.capture.source import user_line

_LOSSES = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)


class RecordingMode(TorchDispatchMode):  # type: ignore[misc]
    """Promotes ops, logs collectives before they are entered, and follows the gradients."""

    supports_higher_order_operators = True

    def __init__(self, session: Session, tracker: GradientTracker) -> None:
        super().__init__()
        self.session, self.tracker = session, tracker
        self.precision = session.settings.precision
        self._narrow: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and skipping would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if asked := narrow_dtype(func, args, kwargs):
            self.session.casts_to(dtype_name(asked))
        if widens := asked and self.precision != "native":
            args, kwargs = with_wide_dtypes(args, kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            if widens:  # a DTensor must know the dtype that its pieces will have
                with self:
                    return func(*args, **kwargs)
            return NotImplemented  # it comes back as local ops and collectives
        watchdog = self.session.watchdog
        watchdog.ops += 1
        if func.namespace in NAMESPACES:
            return self.communicate(func, args, kwargs)
        # On a GPU, reading a number is where a rank waits for its collectives.
        watchdog.computing = func is not torch.ops.aten._local_scalar_dense.default
        try:
            result = self._compute(func, args, kwargs, asked or torch.float32)
        finally:
            watchdog.computing = False
        if not self.session.weights and _draws(func) and _holds_floats(result):
            self.session.drawn += result.numel()
        if self.tracker.active and not self.session.quiet:
            self.tracker.ran(func, args, result)
        return result

    def communicate(self, func: Any, args: Any, kwargs: Any) -> Any:
        session = self.session
        for call, tensors in (
            () if session.quiet else describe(func, args, kwargs, session.step.number)
        ):
            holds = self.tracker.name(tensors[0]) if len(tensors) == 1 else None
            session.journal.log("collective", **asdict(call) | {"holds": holds})
            for tensor in tensors:
                self.tracker.exchanged(tensor)
        return func(*args, **kwargs)

    def _compute(self, func: Any, args: Any, kwargs: Any, asked: Any) -> Any:
        session = self.session
        if func in _LOSSES and args[0].requires_grad and not recomputing():
            session.scored(args[1], ignored=args[4])
        if session.in_forward and _draws(func):
            session.note(f"The model draws random numbers at {user_line()}, which may differ.")
        if self.precision == "native":
            return func(*args, **kwargs)
        dtype = session.weights and rounds_to(
            func, args, kwargs, session.in_forward or recomputing()
        )
        if dtype and dtype not in self._narrow:
            self._narrow.add(dtype)
            session.journal.log("narrow", dtype=dtype, source=user_line())
        return run_promoted(func, args, kwargs, asked if self.precision == "twin" else None)


def _holds_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_meta


def _draws(func: Any) -> bool:
    """Attention counts as random too, for the sake of its dropout."""
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name()
