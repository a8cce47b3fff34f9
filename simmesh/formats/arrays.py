"""NumPy's and JAX's arrays, in each of the ways that they are pickled."""

import re
from typing import Any

import numpy as np

from simmesh.formats.dtypes import file_dtype, unknown_dtype
from simmesh.formats.spans import dense
from simmesh.formats.stored import Skipped, Stored, checked_shape
from simmesh.formats.unpickle import Inert, span_of


def pickled_array(node: Any) -> Any:
    """The array that `node` stands for, or the objects in such an array. Otherwise `node`."""
    match node:
        case Inert(name="numpy._reconstruct"):
            shape, described, fortran, data = node.state[-4:]
        case Inert(name="jax._reconstruct_array"):
            shape, described, fortran, data = node.args[2][-4:]
        case Inert(name="numpy._frombuffer", args=(data, described, shape, "K", axes)):
            return _transposed(_array(data, described, shape, False), checked_shape(axes))
        case Inert(name="numpy._frombuffer"):
            data, described, shape, order = node.args[:4]
            fortran = order == "F"
        case Inert(name="numpy.scalar"):
            (described, data), shape, fortran = node.args, (), False
        case Inert(name="numpy._mareconstruct"):
            return Skipped("a masked array: save its .filled()")
        case _:
            return node
    return _array(data, described, shape, fortran)


def _array(data: Any, described: Inert, shape: Any, fortran: bool) -> Any:
    code, dtype = described.args[0], None
    if isinstance(code, Inert):
        dtype = file_dtype(code.name.removeprefix("ml_dtypes."))
    elif code.startswith("O"):  # as `np.save` makes of a dict or of None
        return data if shape else data[0]
    elif code.startswith(("S", "U")):  # a note beside the tensors
        return None
    elif re.fullmatch(r"[biufc]\d\d?", code):
        dtype = np.dtype(code).newbyteorder(described.state[1])
    if not isinstance(dtype, np.dtype):
        return dtype or unknown_dtype(code)
    return dense(span_of(data), checked_shape(shape), dtype, bool(fortran))


def _transposed(array: Stored | Skipped | None, axes: tuple[int, ...]) -> Stored | Skipped | None:
    """Protocol 5 keeps the order in memory, and says how to get the axes back."""
    if not isinstance(array, Stored):
        return array
    if sorted(axes) != list(range(len(array.shape))):
        raise ValueError("these are not the array's axes")
    shape = tuple(array.shape[axis] for axis in axes)
    return Stored(shape, array.dtype, lambda: array.load().transpose(axes))
