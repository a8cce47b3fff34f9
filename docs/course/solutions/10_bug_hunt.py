"""Three public bugs, mended. Each is marked."""

import numpy as np

from simmesh import dist


def step(x, weights, record):
    """x and weights are whole: a rank cuts its own."""
    dp, tp = dist.get_rank("dp"), dist.get_rank("tp")
    n_token, x = len(x), np.split(x, 2)[dp]
    scale, down = weights["scale"], np.split(weights["down"], 3)[tp]
    # 1. A fused weight: this rank needs its third of the gate, and its third of up.
    gate_up = np.hstack(np.split(weights["gate_up"], 6, axis=1)[tp::3])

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
    # 2. Every tp rank used scale, so each has a term. To reduce dscaled would send far more.
    grads["scale"] = dist.all_reduce(grads["scale"], "tp")
    for name, grad in grads.items():
        total = dist.all_reduce(grad, "dp")
        record(f"grad.{name}", total)  # 3. The loss is already a mean over all tokens.
