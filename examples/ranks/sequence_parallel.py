"""Megatron's sequence parallelism: outside the MLP, a rank has only its own tokens."""

import numpy as np

import simmesh as sm

MESH = "tp=4"
draw = np.random.default_rng(0).standard_normal
X, GAIN, UP, DOWN = draw((12, 8)), draw(8), draw((8, 32)), draw((32, 8))


class GatherTokens(sm.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return sm.dist.all_gather(x, "tp")

    @staticmethod
    def backward(ctx, grad):
        return sm.dist.reduce_scatter(grad, "tp")


class ScatterTokens(sm.PyLayer):
    @staticmethod
    def forward(ctx, term):
        return sm.dist.reduce_scatter(term, "tp")

    @staticmethod
    def backward(ctx, grad):
        return sm.dist.all_gather(grad, "tp")


def own(array, axis):
    return np.split(array, sm.dist.get_world_size("tp"), axis)[sm.dist.get_rank("tp")]


def step():
    given = {"input": own(X, 0), "gain": GAIN, "up": own(UP, 1), "down": own(DOWN, 0)}
    leaves = {name: sm.to_tensor(array, requires_grad=True) for name, array in given.items()}
    x, gain, up, down = leaves.values()

    normed = x / sm.sqrt((x**2).mean(-1, keepdims=True)) * gain
    y = x + ScatterTokens.apply(sm.silu(GatherTokens.apply(normed) @ up) @ down)
    own_loss = (y**2).sum() / X.size
    own_loss.backward()
    # The copies of the gain met different tokens, so each has one term of its gradient.
    gain.grad = sm.dist.all_reduce(gain.grad, "tp")

    loss = sm.dist.all_reduce(own_loss.detach(), "tp")
    grads = {f"grad.{name}": leaf.grad for name, leaf in reversed(leaves.items())}
    return given | {"normed": normed, "output": y, "loss": loss} | grads


if __name__ == "__main__":
    print(sm.check(sm.spawn(step, "tp=1")[0], sm.spawn(step, MESH), MESH))
