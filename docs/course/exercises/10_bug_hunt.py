"""Exercise 10. One rank's training step on the mesh dp=2,tp=3, by hand. It has three bugs.

`given.reference_step` is the single-device step, and is right. The grader dumps both runs and
prints the `simmesh check` command for them. Mend the first mismatch, and go round again.
A step may send 7,000 bytes.
"""

import numpy as np

from simmesh import dist


def step(x, weights, record):
    """x and weights are whole: a rank cuts its own."""
    dp, tp = dist.get_rank("dp"), dist.get_rank("tp")
    n_token, x = len(x), np.split(x, 2)[dp]
    scale, down = weights["scale"], np.split(weights["down"], 3)[tp]
    gate_up = np.split(weights["gate_up"], 3, axis=1)[tp]

    projected = (x * scale) @ gate_up
    record("projected", projected)
    gate, up = np.split(projected, 2, axis=1)
    hidden = np.tanh(gate) * up
    y = dist.all_reduce(hidden @ down, "tp")
    record("y", y)
    loss = dist.all_reduce((y**2).sum() / n_token, "dp")
    record("loss", loss)

    dy = 2 * y / n_token
    dhidden = dy @ down.T
    dprojected = np.hstack([dhidden * up / np.cosh(gate) ** 2, dhidden * np.tanh(gate)])
    dscaled = dprojected @ gate_up.T
    grads = {
        "down": hidden.T @ dy,
        "gate_up": (x * scale).T @ dprojected,
        "scale": (dscaled * x).sum(0),
    }
    for name, grad in grads.items():
        total = dist.all_reduce(grad, "dp")
        record(f"grad.{name}", total / 2)
