"""Paddle: python paddle_mlp.py dp for DataParallel, or mp for `parallelize`."""

import os
import sys

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

rank, world = dist.get_rank(), dist.get_world_size()
BUG = os.environ.get("BUG") if world > 1 else None


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(12, 18), nn.Linear(18, 12), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.dropout(self.down(paddle.tanh(self.up(x))))


if world > 1:
    dist.init_parallel_env()
paddle.seed(0)
model = nn.Sequential(Block(), Block())
parts = world if sys.argv[1] == "dp" else 1
if parts > 1:
    model = paddle.DataParallel(model)
elif world > 1:
    mesh = dist.ProcessMesh(list(range(world)), dim_names=["mp"])
    dist.auto_parallel.set_mesh(mesh)
    plan = {r"\d\.up": dist.ColWiseParallel(), r"\d\.down": dist.RowWiseParallel()}
    model = dist.parallelize(model, None, mesh, {"mp_config": {"parallelize_plan": plan}})[0]
clip = nn.ClipGradByGlobalNorm(0.5)
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip)

random = np.random.default_rng(0)
for _ in range(4):
    batch = np.split(random.normal(size=(6, 5, 12)).astype("float32"), parts)[rank % parts]
    loss = model(paddle.to_tensor(batch)).square().mean()
    (loss / world if BUG == "divided_by_ranks" else loss).backward()
    optimizer.step()
    optimizer.clear_grad()
