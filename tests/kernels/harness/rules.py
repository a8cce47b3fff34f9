"""Where CuPy 14 is narrower than NumPy. test_stand_in.py holds these rules to the real one."""

from pathlib import Path

import numpy as np

_LINES = (Path(__file__).parent / "cupy_api.txt").read_text().splitlines()[1:]
API = {name: parameters for name, *parameters in map(str.split, _LINES)}

# Every other function wants its first argument on the device, and no NumPy array anywhere.
FROM_HOST_DATA = {"array", "asarray", "asanyarray"}
WITH_HOST_INDICES = {"take", "take_along_axis", "split", "array_split", "pad", "delete"}
FROM_NOTHING = {"arange", "empty", "eye", "full", "identity", "indices", "linspace", "logspace"}
FROM_NOTHING |= {"ones", "tri", "tril_indices", "triu_indices", "zeros", "einsum"}
ON_METADATA = {"broadcast_shapes", "can_cast", "iscomplexobj", "isscalar", "issubdtype", "ndim"}
ON_METADATA |= {
    "may_share_memory",
    "promote_types",
    "result_type",
    "shape",
    "shares_memory",
    "size",
}

# These take Python integers after their first argument, and a 0-d device array is not one.
_TAKE_SIZES = {"reshape", "split", "array_split", "broadcast_to", "tile", "expand_dims"}
_NO_BFLOAT16 = {"argpartition", "argsort", "cumprod", "cumsum", "einsum", "partition", "sort"}
_UFUNC_METHODS = {
    "reduce": {"add", "multiply"},
    "accumulate": {"add", "multiply"},
    "reduceat": {"add"},
    "at": {"add", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"},
}


def is_bfloat16(value):
    return isinstance(value, np.ndarray) and value.dtype.type.__name__ == "bfloat16"


def check_dtype(array):
    is_numpys = array.dtype.type.__module__ == "numpy" and array.dtype.kind in "biufc"
    if not (is_numpys or is_bfloat16(array)):
        raise ValueError(f"Unsupported dtype {array.dtype}")


def check_call(name, args, kwargs, on_device):
    """Raise unless CuPy takes this call. `on_device` tells which arguments were device arrays."""
    short = name.removeprefix("ndarray.")
    unknown = set(kwargs) - set(kwargs if "*" in API[name] else API[name])
    if unknown := unknown | ({"casting", "subok"} & set(kwargs) if short != "copyto" else set()):
        raise TypeError(f"{name}() got an unexpected keyword argument '{unknown.pop()}'")
    if short not in FROM_NOTHING | FROM_HOST_DATA and args and not on_device[0]:
        raise TypeError(f"{name}() takes a device array, not {type(args[0])}")
    sizes = on_device[:1] if short in ("empty", "zeros", "ones", "full") else []
    if any(on_device[1:] if short in _TAKE_SIZES else sizes):
        raise TypeError("'ndarray' object cannot be interpreted as an integer")
    if short in _NO_BFLOAT16 and any(map(is_bfloat16, args)):
        raise TypeError(f"{name}() does not work on bfloat16")
    for broken, why in [
        (kwargs.get("kind") not in (None, "stable"), "kind can only be None or 'stable'"),
        (short.endswith("_like") and kwargs.get("shape") == (), "CuPy would ignore shape=()"),
        (short == "take_along_axis" and len(args) + len(kwargs) < 3, "axis is required"),
        (short == "lexsort" and isinstance(args[0], list | tuple), "keys must be one array"),
        (short == "isin" and not all(on_device[:2]), "both operands must be device arrays"),
        (short == "item" and len(args) > 1, "takes no arguments"),
    ]:
        if broken:
            raise TypeError(f"{name}(): {why}")


def check_ufunc(ufunc, method, operands, kwargs):
    if method in _UFUNC_METHODS and ufunc.__name__ not in _UFUNC_METHODS[method]:
        raise NotImplementedError(f"`cupy_{ufunc.__name__}.{method}` is not supported yet")
    if unknown := set(kwargs) - {"out", "dtype", "casting", "axis", "keepdims"}:
        raise TypeError(f"Wrong arguments {unknown}")
    if method == "at" and (is_bfloat16(operands[0]) or isinstance(operands[1], list)):
        raise TypeError(f"cupy.{ufunc.__name__}.at takes neither bfloat16 nor a list of indices")


def compute(name, function, args, kwargs):
    """NumPy's result, except where CuPy treats bfloat16 in another way."""
    operands = args[1:] if name == "where" else args
    with np.errstate(all="ignore"):  # a GPU does not warn
        if not any(map(is_bfloat16, operands)):
            return function(*args, **kwargs)
        if name == "matmul" and max(map(np.ndim, args)) > 2 and all(map(is_bfloat16, args)):
            raise TypeError("batched matmul does not work on bfloat16")
        wide = [arg.astype(np.float32) if is_bfloat16(arg) else arg for arg in args]
        if name in ("where", "tril", "triu"):
            return function(*wide, **kwargs)
        sums = name in ("sum", "mean") and kwargs.get("dtype") is None
        if sums or (name == "matmul" and all(map(is_bfloat16, args))):
            return function(*wide, **kwargs).astype(args[0].dtype)
        return function(*args, **kwargs)
