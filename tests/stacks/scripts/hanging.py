"""Data parallelism by hand, in which BUG makes the ranks' collectives fall out of step."""

import time

import torch
import torch.distributed as dist
from toy import BUG, RANK, WORLD, Decoder, batches, cross_entropy, start

start()
model = Decoder(depth=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
parameters = list(model.parameters())
if BUG == "swapped" and RANK == 1:
    parameters[3:5] = parameters[4], parameters[3]

for step, (inputs, labels) in enumerate(batches(RANK, WORLD)):
    if step == 1 and RANK == WORLD - 1:
        if BUG == "leaves_early":
            break
        if BUG == "slow":  # which is no bug
            time.sleep(8)
        if BUG == "crash":
            time.sleep(3)
            print(1 / 0)
    if BUG == "group_on_one_rank" and RANK == 0:
        dist.new_group([0, 1])
    if BUG == "barrier_on_one_rank" and RANK == 0:
        dist.barrier()
    if BUG == "both_receive" and RANK < 2:
        dist.recv(torch.zeros(3), 1 - RANK)
    cross_entropy(model(inputs), labels).backward()
    for parameter in parameters:
        if BUG == "narrow_wire":
            parameter.grad = parameter.grad.bfloat16().float()
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    if BUG != "one_rank_steps" or RANK == 0:
        optimizer.step()
    optimizer.zero_grad()
