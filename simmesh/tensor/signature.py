"""Signatures: an op's axes in einsum's notation, from which its shape and rules follow."""

from __future__ import annotations

from dataclasses import dataclass
from string import ascii_letters

import numpy as np

from simmesh.layout import Shape

# The factor of each axis. An axis without one is never split: it is broadcast, or must be whole.
Axes = tuple[str | None, ...]


@dataclass(frozen=True)
class Signature:
    """`mk,kn->mn`. A letter is a factor: axes that share one are split alike.

    `...` stands for axes that broadcast as in NumPy, and `_` for an axis that must stay whole.
    A factor that the result lacks is summed over. `whole` lists factors that may not be split.
    `shape` is the result's, where the operands' lengths do not give it. `recut` says that a
    factor with one split factor comes out with another.
    """

    text: str
    whole: str = ""
    shape: Shape | None = None
    recut: tuple[int, int] | None = None


@dataclass(frozen=True)
class Factors:
    """A signature applied to the operands' shapes."""

    signature: Signature
    operands: tuple[Axes, ...]
    result: Axes
    shapes: tuple[Shape, ...]
    shape: Shape
    broadcast: tuple[bool, ...]  # which operands are stretched, so that their gradient is summed

    @property
    def splittable(self) -> list[str]:
        found = dict.fromkeys(factor for axes in self.operands for factor in axes if factor)
        return [factor for factor in found if factor not in self.signature.whole]

    def length_in(self, factor: str) -> int:
        pairs = zip(self.operands, self.shapes, strict=True)
        return next(shape[axes.index(factor)] for axes, shape in pairs if factor in axes)


def letters(ndim: int, replace: dict[int, str] | None = None) -> str:
    """A factor for each of `ndim` axes, but for those in `replace`."""
    return "".join((replace or {}).get(axis, ascii_letters[axis]) for axis in range(ndim))


def along(shape: Shape, axis: int, **_: object) -> Signature:
    """That of an op which keeps the shape, and needs one axis whole."""
    return Signature("{0}->{0}".format(letters(len(shape))), whole=ascii_letters[axis])


def resolve(signature: Signature, shapes: tuple[Shape, ...]) -> Factors:
    """Name every axis's factor, check the lengths, and find the result's shape."""
    left, right = signature.text.split("->")
    terms = left.split(",")
    batches = [_batch(term, shape) for term, shape in zip(terms, shapes, strict=True)]
    try:
        batch = np.broadcast_shapes(*(b for b in batches if b is not None))
    except ValueError:
        raise ValueError("the shapes do not broadcast") from None
    lengths = {f"#{n}": length for n, length in enumerate(batch)}
    operands = tuple(_axes(term, own, batch) for term, own in zip(terms, batches, strict=True))
    for axes, shape in zip(operands, shapes, strict=True):
        for factor, length in zip(axes, shape, strict=True):
            if factor and lengths.setdefault(factor, length) != length:
                raise ValueError(
                    f"in {signature.text}, {factor} is both {lengths[factor]} and {length} long"
                )
    result = _axes(right, batch, batch)
    derived = tuple(lengths[factor] if factor else 1 for factor in result)
    broadcast = tuple(own is not None and own != batch for own in batches)
    shape = derived if signature.shape is None else signature.shape
    return Factors(signature, operands, result, shapes, shape, broadcast)


def _batch(term: str, shape: Shape) -> Shape | None:
    """The lengths that `...` stands for, or None if the term has none."""
    before, dots, after = term.partition("...")
    named = len(before) + len(after)
    if len(shape) < named or (len(shape) > named and not dots):
        raise ValueError(f"an operand of shape {shape} cannot be {term}")
    return shape[len(before) : len(shape) - len(after)] if dots else None


def _axes(term: str, own: Shape | None, batch: Shape) -> Axes:
    before, dots, after = term.partition("...")
    aligned = enumerate(own, len(batch) - len(own)) if dots and own else ()
    middle = [f"#{n}" if length == batch[n] else "_" for n, length in aligned]
    return tuple(None if factor == "_" else factor for factor in (*before, *middle, *after))
