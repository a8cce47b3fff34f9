"""A pipeline on the 1F1B schedule: after a warm-up, one forward pass and one backward by turns."""

from collections import deque

import numpy as np

import simmesh as sm

MESH = "pp=3"
draw = np.random.default_rng(0).standard_normal
BATCHES, WEIGHTS = draw((4, 2, 8)), draw((6, 8, 8)) / 3


def step():
    stage, stages = sm.dist.get_rank("pp"), sm.dist.get_world_size("pp")
    is_first, is_last = stage == 0, stage == stages - 1
    layers = np.split(np.arange(len(WEIGHTS)), stages)[stage]
    weights = {f"layers.{n}.weight": sm.to_tensor(WEIGHTS[n], requires_grad=True) for n in layers}
    in_flight, losses, sends = deque(), [], []

    def forward(n):
        received = BATCHES[n] if is_first else sm.dist.recv(stage - 1, "pp")
        sm.dist.mark(f"F{n}")
        y = x = sm.to_tensor(received, requires_grad=True)
        for weight in weights.values():
            y = sm.tanh(y @ weight)
        if is_last:
            losses.append(y := (y**2).mean() / len(BATCHES))
        else:
            sends.append(sm.dist.isend(y.detach(), stage + 1, "pp"))
        in_flight.append((x, y))

    def backward(n):
        x, y = in_flight.popleft()
        grad = None if is_last else sm.dist.recv(stage + 1, "pp")
        sm.dist.mark(f"B{n}", ticks=2)
        y.backward(grad)
        if not is_first:
            sends.append(sm.dist.isend(x.grad, stage - 1, "pp"))

    warm_up = stages - 1 - stage
    for n in range(len(BATCHES) + warm_up):
        if n < len(BATCHES):
            forward(n)
        if n >= warm_up:
            backward(n - warm_up)
    for task in sends:
        task.wait()

    grads = {f"grad.{name}": weight.grad for name, weight in reversed(weights.items())}
    return weights | ({"loss": sum(losses)} if is_last else {}) | grads


if __name__ == "__main__":
    results = sm.spawn(step, MESH)
    print(results.timeline)
    print(sm.check(sm.spawn(step, "pp=1")[0], results, MESH))
