"""Turn off what makes two correct runs differ, or hides them from our hooks."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from simmesh.capture.patching import AfterImport, around
from simmesh.capture.session import COMPILATION_OFF, DROPOUT_OFF
from simmesh.capture.source import distance

_DROPOUTS = ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")


def turn_off_dropout(note: Callable[[str], None]) -> None:
    def without_dropout(run: Any, input: Any, p: float, train: bool) -> Any:
        if p and train:
            note(DROPOUT_OFF)
        return run(input, 0.0, train)

    for owner in (torch, torch._VF):  # every function and layer of torch.nn ends in the second
        around(owner, *_DROPOUTS, *(f"{name}_" for name in _DROPOUTS))(without_dropout)

    @around(functional, "scaled_dot_product_attention")
    def attend(run: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 and args[4]:
            args = (*args[:4], 0.0, *args[5:])
            note(DROPOUT_OFF)
        if kwargs.pop("dropout_p", 0):
            note(DROPOUT_OFF)
        return run(*args, **kwargs)

    @around(torch.nn.RNNBase, "__init__")
    def create(run: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        run(layer, *args, **kwargs)
        if layer.dropout:
            layer.dropout = 0.0
            note(DROPOUT_OFF)


def turn_off_compilation(note: Callable[[str], None], after_import: AfterImport) -> None:
    @around(torch, "compile")
    def compile_nothing(run: Any, *args: Any, **kwargs: Any) -> Any:
        if distance(sys._getframe(2).f_code.co_filename) == 0 or isinstance(
            args[0] if args else None, torch.nn.Module
        ):
            note(COMPILATION_OFF)  # libraries compile helpers that the script may never use
        return run(*args, **kwargs)

    after_import("torch._dynamo", lambda: torch.compiler.set_stance("force_eager"))
    torch.jit._state.disable()
