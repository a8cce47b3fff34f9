"""Prints cupy_api.txt: the part of NumPy's interface that CuPy has. Needs CuPy, but no GPU."""

import inspect
import re

import cupy
import numpy as np


def parameters(function):
    """The names of the parameters, or a star where they are open or unknown."""
    if inspect.isfunction(function):
        found = inspect.signature(function).parameters.values()
        return ["*"] if any(p.kind is p.VAR_KEYWORD for p in found) else [p.name for p in found]
    # Cython puts the signature in the first line of the docstring.
    match = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?\n", function.__doc__ or "")
    if not match or "kwargs" in match[1]:
        return ["*"]
    return [
        p.split("=")[0].split(":")[0].split()[-1].lstrip("*") or "/" for p in match[1].split(", ")
    ]


if __name__ == "__main__":
    print(f"# From CuPy {cupy.__version__}, by record_cupy_api.py: a name, then its parameters.")
    for prefix, ours, theirs in [
        ("", cupy, np),
        ("linalg.", cupy.linalg, np.linalg),
        ("ndarray.", cupy.ndarray, np.ndarray),
    ]:
        for name in dir(theirs):
            if name.startswith("_") or not hasattr(ours, name):
                continue
            found = getattr(ours, name)
            if not inspect.ismodule(found):
                is_function = callable(found) and not isinstance(found, type | cupy.ufunc)
                print(prefix + name, *(parameters(found) if is_function else []))
