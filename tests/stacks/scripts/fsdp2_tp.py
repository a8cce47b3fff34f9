"""FSDP2 over tensor and sequence parallelism. --late draws the weights after sharding."""

import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from toy import BUG, RANK, WORLD, Decoder, batches, cross_entropy, start

start()
mesh = init_device_mesh("cpu", (-(-WORLD // 2), min(WORLD, 2)), mesh_dim_names=("dp", "tp"))
torch.manual_seed(int(BUG == "other_seed"))
model = Decoder()
plan = {
    "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "blocks.*.norm?": tp.SequenceParallel(),
    "blocks.*.attention": tp.PrepareModuleInput(
        input_layouts=Shard(1), desired_input_layouts=Replicate()
    ),
    "blocks.*.attention.[qkv]": tp.ColwiseParallel(),
    "blocks.*.attention.o": tp.RowwiseParallel(output_layouts=Shard(1)),
    "blocks.*.up": tp.ColwiseParallel(input_layouts=Shard(1)),
    "blocks.*.down": tp.RowwiseParallel(output_layouts=Shard(1)),
    "norm": tp.SequenceParallel(),
    "head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}
if BUG == "norm_not_in_plan":
    del plan["norm"]
if WORLD > 1:
    tp.parallelize_module(model, mesh["tp"], plan)
for layer in (*model.blocks, model):
    fully_shard(layer, mesh=mesh["dp"])
if "--late" in sys.argv:
    torch.manual_seed(RANK)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter.to_local(), std=0.2)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for inputs, labels in batches(mesh["dp"].get_local_rank(), mesh["dp"].size()):
    cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
