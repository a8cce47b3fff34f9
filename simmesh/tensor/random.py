"""Random numbers that depend on a seed and a global index alone, never on the mesh."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from simmesh.tensor import context
from simmesh.tensor.ops.elementwise import where
from simmesh.tensor.tensor import Tensor, as_tensor


def seed(value: int) -> None:
    """Restart the draws of first weights, dropout masks and gates' noise from the seed `value`."""
    if not isinstance(value, int | np.integer) or value < 0:
        raise ValueError(f"a seed is an integer of 0 or more, not {value!r}")
    go_on_from(context.Stream(int(value)))


def go_on_from(other: context.Stream) -> None:
    """Make the stream's next draws those of another."""
    stream = context.current().stream
    stream.seed, stream.draws = other.seed, other.draws


def forked() -> context.Stream:
    """A copy of the stream, which will make the same draws."""
    return replace(context.current().stream)


def generator() -> np.random.Generator:
    """The next generator of the stream."""
    stream = context.current().stream
    stream.draws += 1
    return np.random.default_rng([stream.seed, stream.draws])


def dropout(x: Any, p: float, seed: int | None = None) -> Tensor:
    """Zero each element of `x` with probability `p`, and scale the others by 1 / (1 - p).

    The mask is the same under every layout. Without a `seed`, it is `sm.seed`'s next draw.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability p is {p}, but must lie in [0, 1]")
    tensor = as_tensor(x)
    if p == 0:
        return tensor
    draws = (generator() if seed is None else np.random.default_rng(seed)).random(tensor.shape)
    with context.scope(dropout):  # so that `verify` can tell a random mask from any other
        return where(draws >= p, tensor / (float(1 - p) or 1.0), 0)
