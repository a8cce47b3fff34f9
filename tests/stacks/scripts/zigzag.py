"""Context parallelism. Each rank has an early and a late stretch of the tokens."""

import torch
import torch.distributed as dist
import toy
from torch.distributed.nn.functional import all_gather
from toy import BUG, LENGTH, RANK, WORLD, Decoder, batches, cross_entropy, start

start()
stretches = torch.arange(LENGTH).chunk(2 * WORLD)
places = [torch.cat([stretches[rank], stretches[-1 - rank]]) for rank in range(WORLD)]


def gathered(x):
    pieces = all_gather(x.contiguous())
    for piece in pieces if BUG != "strided_gradient" else ():
        piece.register_hook(torch.Tensor.contiguous)  # on gloo, the backward pass needs this
    return torch.cat(pieces, 2)


def attend(self, q, k, v):
    keys = torch.arange(LENGTH) if BUG == "mask_in_plain_order" else torch.cat(places)
    if WORLD > 1:
        k, v = gathered(k), gathered(v)
    scores = (q @ k.mT).masked_fill(keys > places[RANK][:, None], -torch.inf)
    return scores.softmax(-1) @ v


toy.Attention.attend = attend
model = Decoder()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for inputs, labels in batches():
    inputs, labels = inputs[:, places[RANK]], labels[:, places[RANK]]
    if BUG == "shifted_after_the_cut":
        labels = inputs.roll(-1, 1)
    cross_entropy(model(inputs), labels).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= WORLD
    optimizer.step()
    optimizer.zero_grad()
