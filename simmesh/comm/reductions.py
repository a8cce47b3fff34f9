"""How the terms of a Partial are combined: in mesh order, so the bits never vary."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from simmesh.comm.device import Array

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@lru_cache(maxsize=64)
def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


@lru_cache(maxsize=64)
def is_narrow(dtype: np.dtype) -> bool:
    """Floats of 16 bits or fewer are computed in float32 and rounded once, as on a GPU."""
    return is_float(dtype) and dtype.itemsize <= 2


def reduce_terms(terms: Sequence[Array], reduce_type: str) -> Array:
    first = terms[0]
    if len(terms) == 1:
        return first
    if reduce_type == "avg":
        return _average(terms)
    if is_narrow(first.dtype):
        return reduce_terms([t.astype(np.float32) for t in terms], reduce_type).astype(first.dtype)
    combine = _UFUNCS[reduce_type]
    total = combine(first, terms[1])
    for term in terms[2:]:
        total = combine(total, term, out=total) if total.ndim else combine(total, term)
    return total


def _average(terms: Sequence[Array]) -> Array:
    first, parts = terms[0], len(terms)
    if first.dtype.kind in "biu":
        # Quotients and remainders apart, so that the sum cannot overflow.
        wide = [t.astype(np.int64 if t.dtype.kind == "i" else np.uint64) for t in terms]
        carry, rest = divmod(reduce_terms([t % parts for t in wide], "sum"), parts)
        if rest.any():
            raise ValueError(f"the average of these {first.dtype} terms is not whole: use floats")
        return (reduce_terms([t // parts for t in wide], "sum") + carry).astype(first.dtype)
    wide = [t.astype(np.result_type(t.dtype, np.float64)) for t in terms]
    mean = (reduce_terms(wide, "sum") / parts).astype(first.dtype)
    # (v + v + v) / 3 is not always v, and a value made Pavg must come back unchanged.
    return np.where(reduce_terms([t == first for t in terms], "min"), first, mean)


def neutral_term(block: Array, reduce_type: str) -> Array:
    """What the later positions hold when position 0 holds the whole of `block`."""
    return np.zeros_like(block) if reduce_type == "sum" else np.ones_like(block)
