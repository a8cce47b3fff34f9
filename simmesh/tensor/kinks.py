"""A ReLU's kink turns the rounding of its input into a whole term of the gradient.

These two hooks let sm.verify tell that from a bug.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from simmesh.tensor.distarray import DistArray

listeners: list[list[DistArray]] = []
straight = False


@contextmanager
def listening(inputs: list[DistArray]) -> Iterator[None]:
    """Append the input of every ReLU in the block to `inputs`."""
    listeners.append(inputs)
    try:
        yield
    finally:
        listeners.pop()


@contextmanager
def straightened() -> Iterator[None]:
    """In a backward pass in the block, every ReLU has a slope of 1/2 on both sides."""
    global straight
    outer, straight = straight, True
    try:
        yield
    finally:
        straight = outer
