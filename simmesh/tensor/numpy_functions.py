"""NumPy's functions on a Tensor. What they gather is part of the job, so it is traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from simmesh.tensor import context
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import gathered

# Tests compare with these. Like `np.asarray` and `.numpy()`, they only look.
_COMPARISONS = (np.allclose, np.array_equal, np.array_equiv, np.isclose)


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run NumPy's own code, which asks for a tensor as an array if it needs one."""
    with context.scope(None if function in _COMPARISONS else call):
        return function.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]


def as_numpy(value: DistArray) -> np.ndarray:
    return gathered(value) if context.is_inside(call) else value.numpy()
