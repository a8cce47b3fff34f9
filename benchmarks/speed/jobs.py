"""The inputs and right answers of the jobs that every stack runs. It imports NumPy alone."""

import time

import numpy as np

RATE = 0.1


def mlp_inputs(inner):
    rng = np.random.default_rng(0)
    shapes = [(16, 64), (64, inner), (inner, 64)]
    return [(rng.standard_normal(s) / np.sqrt(s[0])).astype(np.float32) for s in shapes]


def mlp_gradients(x, up, down):
    """The loss mean((relu(x @ up) @ down)^2) on one device, and its two gradients."""
    hidden = np.maximum(x @ up, 0)
    y = hidden @ down
    dy = 2 * y / y.size
    return (y * y).mean(), x.T @ (dy @ down.T * (hidden > 0)), hidden.T @ dy


def require_close(found, expected):
    for ours, right in zip(found, expected, strict=True):
        if not np.linalg.norm(np.asarray(ours) - right) <= 1e-4 * np.linalg.norm(right):
            raise SystemExit("wrong answer")


def reshard_cases(count, even):
    """(array, source, target) on a 2x2 mesh. A placement is an axis, or None for Replicate."""
    rng = np.random.default_rng(count)
    for _ in range(count):
        ndim = rng.integers(1, 4)
        shape = rng.integers(1, 5, ndim) * 4 if even else rng.integers(1, 17, ndim)
        axes = [None if axis == ndim else int(axis) for axis in rng.integers(0, ndim + 1, 4)]
        yield rng.random(shape, np.float32), axes[:2], axes[2:]


def cases_a_second(round_trip, count, even):
    """Distribute, reshard, gather and compare, in cases for each second of CPU time."""
    cases = list(reshard_cases(count, even))
    start = time.process_time()
    for array, source, target in cases:
        if not np.array_equal(round_trip(array, source, target), array):
            raise SystemExit("wrong answer")
    return count / (time.process_time() - start)


def step_milliseconds(step, weights, seconds=1.0):
    """The median CPU time of `step()`, whose first call must give the one-device weights."""
    x, up, down = mlp_inputs(1024)
    _, d_up, d_down = mlp_gradients(x, up, down)
    step()
    updates = [(np.asarray(new) - old) for new, old in zip(weights(), (up, down), strict=True)]
    for update, gradient in zip(updates, (d_up, d_down), strict=True):
        if not np.linalg.norm(update + RATE * gradient) <= 1e-2 * np.linalg.norm(RATE * gradient):
            raise SystemExit("wrong answer")
    times, deadline = [], time.process_time() + seconds
    while len(times) < 3 or time.process_time() < deadline:
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return 1e3 * float(np.median(times))
