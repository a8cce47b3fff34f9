"""FSDP1 with activation checkpointing and its own clipping. --original keeps the parameters."""

import sys

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from toy import BUG, RANK, WORLD, Block, Decoder, batches, cross_entropy, start

start()
model = Decoder()
if WORLD > 1:
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        device_id=torch.device("cpu"),
        mixed_precision=MixedPrecision(torch.bfloat16),
        use_orig_params="--original" in sys.argv,
        ignored_modules=[model.norm] if BUG == "ignored_norm" else None,
    )
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for inputs, labels in batches(RANK, WORLD):
    cross_entropy(model(inputs), labels).backward()
    if WORLD == 1 or BUG == "local_clip":
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    else:
        model.clip_grad_norm_(0.1)
    optimizer.step()
    optimizer.zero_grad()
