"""ZeRO-1 by hand: each rank steps a float32 slice of all the bf16 parameters, laid end to end."""

import torch
import torch.distributed as dist
from toy import BUG, RANK, WORLD, Decoder, batches, cross_entropy, start

start()
model = Decoder().bfloat16()
parameters = list(model.parameters())
sizes = [parameter.numel() for parameter in parameters]


def flat(tensors):
    joined = torch.cat([tensor.detach().float().flatten() for tensor in tensors])
    return torch.nn.functional.pad(joined, (0, -len(joined) % (7 * WORLD)))


master = flat(parameters).chunk(WORLD)[RANK].clone().requires_grad_()
optimizer = torch.optim.AdamW([master], lr=0.01)

for inputs, labels in batches(RANK, WORLD):
    model.zero_grad()
    cross_entropy(model(inputs), labels).backward()
    master.grad = torch.empty_like(master)
    dist.reduce_scatter_tensor(master.grad, flat(p.grad for p in parameters))
    master.grad /= 1 if BUG == "summed" else WORLD
    squares = master.grad.square().sum()
    if BUG != "local_clip":
        dist.all_reduce(squares)
    master.grad *= min(1.0, 0.1 / (squares.sqrt().item() + 1e-6))
    optimizer.step()
    whole = torch.empty(len(master) * WORLD)
    dist.all_gather_into_tensor(whole, master.detach())
    pieces = list(zip(parameters, whole[: sum(sizes)].split(sizes), strict=True))
    for parameter, piece in pieces[: -1 if BUG == "last_not_copied" else None]:
        parameter.data.copy_(piece.view_as(parameter))
