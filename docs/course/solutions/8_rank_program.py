"""Every rank takes part in a collective, and an all-gather's mirror image is a reduce-scatter."""

import simmesh as sm
from simmesh import dist


class GatherWeight(sm.PyLayer):
    @staticmethod
    def forward(ctx, piece):
        return dist.all_gather(piece, "dp")

    @staticmethod
    def backward(ctx, grad):
        return dist.reduce_scatter(grad, "dp")  # each rank used the weight, so each has a term


def step(x, piece):
    own_loss = (sm.tanh(x @ GatherWeight.apply(piece)) ** 2).sum()
    own_loss.backward()
    return piece.grad, dist.all_reduce(own_loss.detach(), "dp")
