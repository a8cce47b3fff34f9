"""Megatron's tensor-parallel MLP: columns, then rows, between two hand-paired all-reduces."""

import numpy as np

import simmesh as sm

MESH = "tp=4"
draw = np.random.default_rng(0).standard_normal
X, UP, DOWN, BIAS = draw((6, 8)), draw((8, 32)), draw((32, 8)), draw(8)


class CopyToRanks(sm.PyLayer):
    """Megatron's f. Every rank uses x, so each has one term of its gradient."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return sm.dist.all_reduce(grad, "tp")


class SumOverRanks(sm.PyLayer):
    """Megatron's g. Every term of a sum has the gradient of the sum."""

    @staticmethod
    def forward(ctx, term):
        return sm.dist.all_reduce(term, "tp")

    @staticmethod
    def backward(ctx, grad):
        return grad


def own(array, axis):
    return np.split(array, sm.dist.get_world_size("tp"), axis)[sm.dist.get_rank("tp")]


def step():
    given = {"input": X, "up": own(UP, 1), "down": own(DOWN, 0), "bias": BIAS}
    leaves = {name: sm.to_tensor(array, requires_grad=True) for name, array in given.items()}
    x, up, down, bias = leaves.values()

    hidden = sm.silu(CopyToRanks.apply(x) @ up)
    y = SumOverRanks.apply(hidden @ down) + bias
    loss = (y**2).mean()
    loss.backward()

    grads = {f"grad.{name}": leaf.grad for name, leaf in reversed(leaves.items())}
    return given | {"hidden": hidden, "output": y, "loss": loss} | grads


if __name__ == "__main__":
    print(sm.check(sm.spawn(step, "tp=1")[0], sm.spawn(step, MESH), MESH))
