"""Tensor parallelism for an attention layer in PyTorch, with a bug that real stacks have had.

    simmesh run -n 2 examples/train_tp.py

The first loss is right, and the model learns. With --fixed, so is every gradient.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import parallel as tp


class Attention(nn.Module):
    def __init__(self, width=32, head=8):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.q_norm, self.head = nn.RMSNorm(head), head

    def forward(self, x):
        q, k, v = (w(x).unflatten(-1, (-1, self.head)) for w in (self.q, self.k, self.v))
        q = self.q_norm(q)  # a rank has only some of the heads here
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o(y.transpose(1, 2).flatten(2))


dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
torch.manual_seed(0)
plan = {"[qkv]": tp.ColwiseParallel(), "o": tp.RowwiseParallel()}
if "--fixed" in sys.argv:
    plan["q_norm"] = tp.SequenceParallel(sequence_dim=2, use_local_output=True)
model = tp.parallelize_module(Attention(), mesh, plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)

for step in range(100):
    x = torch.randn(4, 16, 32)
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(step, loss.item())
dist.destroy_process_group()
