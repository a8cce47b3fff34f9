"""Run unmodified Paddle code in float64.

Paddle has no dispatch mode, so the functions that make or cast tensors are wrapped one by one.
What gets past them mostly ends in an error of mixed dtypes, and `run` falls back.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from simmesh.capture.patching import around

_NAMES = ("float16", "bfloat16", "float32")
_NARROW = [getattr(paddle, name) for name in _NAMES]
_MAKERS = (
    *("zeros", "ones", "full", "empty", "zeros_like", "ones_like", "full_like", "empty_like"),
    *("arange", "linspace", "eye", "cast", "create_parameter", "to_tensor"),
)
_DRAWS = ("rand", "randn", "uniform", "normal", "standard_normal")


def widened(value: Any) -> Any:
    """A tensor or an array in float64, if it is of narrower floats."""
    if isinstance(value, paddle.Tensor) and value.dtype in _NARROW:
        return value.astype("float64")
    if isinstance(value, np.ndarray) and value.dtype.name in _NAMES:
        return value.astype("float64")
    return value


def _dtype_name(value: Any) -> str:
    """Empty for an argument that cannot be a dtype."""
    if isinstance(value, type(paddle.float64)):
        return str(value.name).lower()
    if isinstance(value, type):
        return value.__name__
    return str(value) if isinstance(value, str | np.dtype) else ""


def _with_wide_values(run: Any, *args: Any, **kwargs: Any) -> Any:
    return run(*map(widened, args), **{key: widened(value) for key, value in kwargs.items()})


def promote(casts_to: Callable[[str], None]) -> None:
    def wide(value: Any) -> Any:
        if (name := _dtype_name(value)) not in _NAMES:
            return value
        casts_to(name)
        return paddle.float64 if isinstance(value, type(paddle.float64)) else "float64"

    def with_wide_dtypes(run: Any, *args: Any, **kwargs: Any) -> Any:
        return run(*map(wide, args), **{key: wide(value) for key, value in kwargs.items()})

    set_default = paddle.set_default_dtype
    set_default("float64")
    around(paddle, "set_default_dtype")(lambda run, dtype: None)
    around(paddle, *_MAKERS)(with_wide_dtypes)
    around(paddle.Tensor, "astype", "cast", "to")(with_wide_dtypes)
    around(paddle.nn.Layer, "create_parameter", "to", "astype")(with_wide_dtypes)
    around(paddle.nn.functional, "softmax", "log_softmax")(with_wide_dtypes)
    around(paddle, "to_tensor")(_with_wide_values)
    around(paddle.nn.initializer.Assign, "__init__")(_with_wide_values)
    around(paddle.nn.Layer, "__call__")(_with_wide_values)  # a data loader's tensors are narrow

    @around(paddle.Tensor, "set_value")
    def set_value(run: Any, tensor: Any, value: Any) -> Any:
        return run(tensor, widened(value) if tensor.dtype == paddle.float64 else value)

    @around(paddle, *_DRAWS)
    def draw(run: Any, *args: Any, **kwargs: Any) -> Any:
        set_default("float32")  # a twin must draw the same data as its native run
        try:
            return widened(run(*args, **kwargs))
        finally:
            set_default("float64")

    @around(paddle.amp, "auto_cast")
    def auto_cast(run: Any, *args: Any, **kwargs: Any) -> Any:
        return run(enable=False)

    @around(paddle.amp, "decorate")
    def decorate(run: Any, models: Any, optimizers: Any = None, *args: Any, **kwargs: Any) -> Any:
        return run(models, optimizers, level="O1")  # which leaves the weights as they are

    @around(paddle.amp.GradScaler, "__init__")
    def create_scaler(run: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        run(scaler, enable=False)
