"""Which NumPy functions have a form for tensors, and how a call finds it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from simmesh.layout import LayoutError
from simmesh.tensor import context
from simmesh.tensor.numpy_api.gathering import (
    Function,
    WritableTensor,
    by_gathering,
    on_arrays,
    tensors_in,
)
from simmesh.tensor.tensor import NotNumbers, Tensor, as_tensor

AnyFunction = TypeVar("AnyFunction", bound=Function)

FORMS: dict[Function, Function] = {}
_VIEWS: set[Function] = set()

# Tests compare with these. Like `np.asarray` and `.numpy()`, they only look.
_COMPARISONS = {np.allclose, np.array_equal, np.array_equiv}
# These read nothing but shapes and dtypes.
_QUESTIONS = {np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.common_type}
_QUESTIONS |= {np.iscomplexobj, np.isrealobj, np.tril_indices_from, np.triu_indices_from}


def implements(*functions: Function, is_view: bool = False) -> Callable[[AnyFunction], AnyFunction]:
    """Declare the form for tensors of NumPy's `functions`. `is_view` is what NumPy would return.

    It takes their arguments, and those that it annotates as Tensor arrive as tensors. A call that
    does not fit it, or has an `out`, or for which it returns NotImplemented, is left to NumPy.
    """

    def register(form: AnyFunction) -> AnyFunction:
        FORMS.update(dict.fromkeys(functions, form))
        _VIEWS.update(functions if is_view else ())
        return form

    return register


def call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, where some argument is a tensor."""
    own_code = getattr(function, "__wrapped__", function)  # which does not come back here
    if function in _COMPARISONS:
        return on_arrays(own_code, Tensor.numpy, args, kwargs)
    if function in _QUESTIONS:
        return on_arrays(own_code, _stand_in, args, kwargs)
    try:
        result = _by_form(FORMS[function], args, kwargs) if function in FORMS else NotImplemented
    except NotNumbers:
        result = NotImplemented
    except LayoutError:
        if not _are_apart(tensors_in((args, kwargs))):
            raise
        result = NotImplemented
    if result is NotImplemented:
        return by_gathering(own_code, args, kwargs)
    is_new = isinstance(result, Tensor) and result.ndim and function not in _VIEWS
    return WritableTensor(result.in_use()) if is_new and not result.requires_grad else result


def _by_form(form: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    signature = _signature(form)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    if bound.arguments.get("out") is not None:
        return NotImplemented
    for name, value in bound.arguments.items():
        if signature.parameters[name].annotation == "Tensor":
            bound.arguments[name] = as_tensor(value)
    return form(*bound.args, **bound.kwargs)


_signature = cache(inspect.signature)


def _are_apart(tensors: list[Tensor]) -> bool:
    """Whether they lie on several meshes, as the gradients of a pipeline do, and only as values."""
    on_tape = context.current().grad_enabled and any(x.requires_grad for x in tensors)
    return len({x.process_mesh for x in tensors if x.process_mesh}) > 1 and not on_tape


def _stand_in(x: Tensor) -> np.ndarray:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)
