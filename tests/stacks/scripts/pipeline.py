"""torch.distributed.pipelining. Each stage numbers its layers from 0. --interleaved has two."""

import sys

import torch
from torch.distributed import pipelining
from toy import BUG, RANK, WORLD, Decoder, batches, cross_entropy, start

start()
model = Decoder(depth=4)
if WORLD > 1:
    count = WORLD * (2 if "--interleaved" in sys.argv else 1)
    parts = [[*model.blocks[4 * i // count : 4 * (i + 1) // count]] for i in range(count)]
    parts[0].insert(0, model.embed)
    parts[-1] += [model.norm, model.head]
    if BUG == "layers_swapped":
        parts[-1][:2] = parts[-1][1], parts[-1][0]
    stages = [
        pipelining.PipelineStage(torch.nn.Sequential(*parts[i]), i, count, torch.device("cpu"))
        for i in range(RANK, count, WORLD)
    ]
    options = {"loss_fn": cross_entropy, "scale_grads": BUG != "unscaled"}
    if len(stages) > 1:
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, **options)
    else:
        schedule = pipelining.Schedule1F1B(stages[0], 4, **options)
    parameters = [parameter for stage in stages for parameter in stage.submod.parameters()]
optimizer = torch.optim.SGD(parameters if WORLD > 1 else model.parameters(), lr=0.1)

for inputs, labels in batches():
    if WORLD == 1:
        cross_entropy(model(inputs), labels).backward()
    elif RANK == 0:
        schedule.step(inputs)
    else:
        schedule.step(target=labels if RANK == WORLD - 1 else None)
    optimizer.step()
    optimizer.zero_grad()
