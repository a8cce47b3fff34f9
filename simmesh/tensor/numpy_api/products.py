"""einsum, and the products that are a case of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from simmesh.tensor.numpy_api.protocol import implements
from simmesh.tensor.numpy_api.selection import diagonal
from simmesh.tensor.numpy_api.views import moveaxis
from simmesh.tensor.ops.products import EINSUM, matmul
from simmesh.tensor.ops.shaping import expand_dims
from simmesh.tensor.tensor import Tensor, as_dtype, as_tensor


@implements(np.einsum)
def einsum(
    *operands: Any,
    out: None = None,
    dtype: DTypeLike | None = None,
    order: str = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Tensor:
    text, *given = operands if isinstance(operands[0], str) else _as_text(operands)
    tensors = list(map(as_tensor, given))
    np.einsum(text, *(np.ones((1,) * x.ndim) for x in tensors))  # NumPy checks the subscripts
    terms, result = _spelled_out(text.replace(" ", ""), [x.ndim for x in tensors])
    wanted = as_dtype(
        reduce(np.promote_types, (x.dtype for x in tensors)) if dtype is None else dtype
    )
    if refused := [x for x in tensors if not np.can_cast(x.dtype, wanted, casting)]:
        raise TypeError(f"cannot cast {refused[0]} to {wanted} under the rule {casting!r}")
    pairs = list(zip(terms, tensors, strict=True))
    long = {letter for term, x in pairs for letter, n in zip(term, x.shape, strict=True) if n != 1}
    plain = [_plain(term, x.astype(wanted), long) for term, x in pairs]
    subscripts = f"{','.join(term for term, _ in plain)}->{result}"
    return EINSUM(*(x for _, x in plain), subscripts=subscripts)


def _as_text(operands: Sequence[Any]) -> list[Any]:
    """From the form `einsum(x, [0, 1], y, [1, 2], [0, 2])`."""

    def term(axes: Sequence[Any]) -> str:
        return "".join("..." if n is ... else (ascii_uppercase + ascii_lowercase)[n] for n in axes)

    result = f"->{term(operands[-1])}" if len(operands) % 2 else ""
    return [",".join(map(term, operands[1::2])) + result, *operands[:-1:2]]


def _spelled_out(text: str, ndims: list[int]) -> tuple[list[str], str]:
    """The operands' terms and the result's, with a letter for every axis."""
    left, arrow, result = text.partition("->")
    if not arrow:  # the result has the letters that occur once, in order
        result = "..." + "".join(
            sorted(c for c, n in Counter(left).items() if c.isalpha() and n == 1)
        )
    terms = left.split(",")
    counts = [ndim - len(term.replace("...", "")) for term, ndim in zip(terms, ndims, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in text)[: max(counts)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, counts, strict=True)]
    return terms, result.replace("...", spare)


def _plain(term: str, x: Tensor, long: set[str]) -> tuple[str, Tensor]:
    """An operand with no letter twice, and no axis that is broadcast to a `long` one."""
    for letter in term:
        while term.count(letter) > 1:
            first, last = term.index(letter), term.rindex(letter)
            if x.shape[first] != x.shape[last]:
                raise ValueError(f"the axes {letter} of {x} differ in length: it has no diagonal")
            x = diagonal(x, 0, first, last)
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + letter
    broadcast = [axis for axis, letter in enumerate(term) if x.shape[axis] == 1 and letter in long]
    kept = "".join(letter for axis, letter in enumerate(term) if axis not in broadcast)
    return kept, x.squeeze(broadcast) if broadcast else x


@implements(np.tensordot)
def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    pair: Any = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(pair[0], a.ndim), normalize_axis_tuple(pair[1], b.ndim)
    if [a.shape[n] for n in left] != [b.shape[n] for n in right]:
        raise ValueError(f"the axes {left} of {a} are not as long as the axes {right} of {b}")
    own = [left[right.index(n)] if n in right else a.ndim + n for n in range(b.ndim)]
    kept = [n for n in (*range(a.ndim), *own) if n not in left]
    return einsum(a, range(a.ndim), b, own, kept)


@implements(np.matmul, np.linalg.matmul)
def matmul_(x1: Tensor, x2: Tensor) -> Tensor:
    return matmul(x1, x2)


@implements(np.dot)
def dot(a: Tensor, b: Tensor, out: None = None) -> Tensor:
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


@implements(np.inner)
def inner(a: Tensor, b: Tensor) -> Tensor:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer)
def outer(a: Tensor, b: Tensor, out: None = None) -> Tensor:
    return expand_dims(a.ravel(), 1) * b.ravel()


@implements(np.vdot)
def vdot(a: Tensor, b: Tensor) -> Tensor:
    if a.shape != b.shape:
        a, b = a.ravel(), b.ravel()
    return tensordot(a.conj(), b, a.ndim)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Tensor, x2: Tensor, *, axis: int = -1) -> Tensor:
    if x1.shape[axis] != x2.shape[axis]:
        raise ValueError(f"{x1} and {x2} differ in length along axis {axis}")
    return einsum("...k,...k", moveaxis(x1.conj(), axis, -1), moveaxis(x2, axis, -1))
