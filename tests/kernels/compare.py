"""Runs an op through the kernels and holds it to the NumPy reference."""

import ml_dtypes
import numpy as np

import kernels_cupy
from simmesh.moe import routing

LAYOUTS = ["dense", "strided", "offset"]


def on_device(cupy, value, layout="dense"):
    """Arrays and lists on the device: dense, with gaps, or one element past an aligned address."""
    if not isinstance(value, np.ndarray | list):
        return value
    value = np.asarray(value)
    if layout == "strided":
        return cupy.asarray(np.stack([value, value], axis=-1))[..., 0]
    if layout == "offset":
        return cupy.asarray(np.insert(value.ravel(), 0, 0))[1:].reshape(value.shape)
    return cupy.asarray(value)


def all_on_device(cupy, args, layout="dense"):
    return {name: on_device(cupy, value, layout) for name, value in args.items()}


def assert_equals_reference(cupy, op, args, layout="dense"):
    """The results have the reference's bits, and the inputs are unchanged."""
    device_args = all_on_device(cupy, args, layout)
    actual, expected = getattr(kernels_cupy, op)(**device_args), getattr(routing, op)(**args)
    if op == "combine_grad":
        _assert_close_dots(actual[1].get(), expected[1], **args)
        actual, expected = actual[0], expected[0]
    for ours, theirs in zip(_several(actual), _several(expected), strict=True):
        assert_same_bits(ours.get(), theirs)
    for name, value in args.items():
        if isinstance(value, np.ndarray):
            assert_same_bits(device_args[name].get(), value)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual.astype(float), expected.astype(float))
        raise AssertionError("equal values with different bits")


def _several(result):
    return result if isinstance(result, tuple) else (result,)


def _assert_close_dots(actual, expected, grad, rows, pos, weights):
    """The weights' gradient is a dot product, which a warp sums in another order than NumPy."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    terms = routing.combine_grad(
        abs(grad.astype(float)), abs(rows.astype(float)), pos, weights.astype(float)
    )[1]
    summed = np.finfo(np.float64 if rows.dtype == np.float64 else np.float32)
    stored, depth = ml_dtypes.finfo(weights.dtype), rows.shape[1] / 32 + 32
    bound = terms * (depth * float(summed.eps) + float(stored.eps)) + float(
        stored.smallest_subnormal
    )
    assert (abs(actual.astype(float) - expected.astype(float)) <= bound).all()
