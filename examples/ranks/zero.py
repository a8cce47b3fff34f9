"""ZeRO stage 2 on a flat buffer. A rank's share starts and ends wherever it falls in a weight."""

import numpy as np

import simmesh as sm

MESH = "dp=4"
draw = np.random.default_rng(0).standard_normal
BATCHES, UP, DOWN = draw((2, 8, 5)), draw((5, 7)), draw((7, 2))


def unflatten(flat):
    up, down, _padding = np.split(flat, [UP.size, UP.size + DOWN.size])
    return up.reshape(UP.shape), down.reshape(DOWN.shape)


def step():
    rank, size = sm.dist.get_rank("dp"), sm.dist.get_world_size("dp")

    def flatten(arrays):
        flat = np.concatenate([array.ravel() for array in arrays])
        return np.pad(flat, (0, -len(flat) % size))

    flat, velocity, seen = flatten([UP, DOWN]), 0.0, {}
    for n, batch in enumerate(BATCHES):
        x = np.split(batch, size)[rank]
        up, down = (sm.to_tensor(weight, requires_grad=True) for weight in unflatten(flat))
        own_loss = ((sm.tanh(x @ up) @ down) ** 2).mean()
        own_loss.backward()

        grad = sm.dist.reduce_scatter(flatten([up.grad.numpy(), down.grad.numpy()]), "dp") / size
        norm = np.sqrt(sm.dist.all_reduce((grad**2).sum(), "dp"))
        velocity = 0.9 * velocity + grad / max(norm, 1.0)
        flat = sm.dist.all_gather(np.split(flat, size)[rank] - 0.1 * velocity, "dp")

        seen[f"step{n}.loss"] = sm.dist.all_reduce(own_loss.detach(), "dp", "avg")
        seen[f"step{n}.grad"] = grad
        seen[f"step{n}.up"], seen[f"step{n}.down"] = unflatten(flat)
    return seen


if __name__ == "__main__":
    print(sm.check(sm.spawn(step, "dp=1")[0], sm.spawn(step, MESH), MESH))
