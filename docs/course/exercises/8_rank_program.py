"""Exercise 8. One rank's step of ZeRO stage 3 on the mesh dp=4, by hand. It has two bugs.

A rank is given its own rows of the batch, and its own rows of the (16, 8) weight. It must return
the gradient of those rows of the weight. Rank 0 must also return the loss of the whole batch, to
log it. A step may send 3,100 bytes.
"""

import simmesh as sm
from simmesh import dist


class GatherWeight(sm.PyLayer):
    @staticmethod
    def forward(ctx, piece):
        return dist.all_gather(piece, "dp")

    @staticmethod
    def backward(ctx, grad):
        return sm.split(grad, dist.get_world_size("dp"))[dist.get_rank("dp")]


def step(x, piece):
    own_loss = (sm.tanh(x @ GatherWeight.apply(piece)) ** 2).sum()
    own_loss.backward()
    loss = None
    if dist.get_rank("dp") == 0:
        loss = dist.all_reduce(own_loss.detach(), "dp")
    return piece.grad, loss
