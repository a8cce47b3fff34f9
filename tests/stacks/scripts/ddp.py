"""DDP around a compiled model, with micro-batches, loss scaling, clipping and an evaluation."""

import contextlib

import torch
from toy import BUG, RANK, WORLD, Decoder, batches, cross_entropy, start

start()
model = Decoder()
model.head.weight = model.embed.weight
if BUG == "untied":
    model.head.weight = torch.nn.Parameter(model.embed.weight.detach().clone())
model = torch.nn.parallel.DistributedDataParallel(torch.compile(model, fullgraph=True))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (1.001 if BUG == "rate" else 1))
scaler = torch.amp.GradScaler("cpu")

for inputs, labels in batches(0 if BUG == "same_data" else RANK, WORLD):
    with torch.no_grad():
        model(inputs)
    pieces = list(zip(inputs.split(2), labels.split(2), strict=True))
    for number, (x, y) in enumerate(pieces, 1):
        syncs = number == len(pieces) and BUG != "never_syncs"
        with contextlib.nullcontext() if syncs else model.no_sync():
            with torch.autocast("cpu", torch.bfloat16):
                loss = cross_entropy(model(x), y) / len(pieces)
            scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
