"""mp.spawn, a data loader with a worker, an LSTM, a running mean, and no optimizer.

python spawned.py PROCESSES
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Tagger(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 9, 2, batch_first=True, dropout=0.3), nn.Linear(9, 1)
        self.register_buffer("mean", torch.zeros(5))
        self.bug = bug

    def forward(self, x):
        centred, mean = x - self.mean, x.mean((0, 1))
        if self.bug != "local_mean":
            dist.all_reduce(mean, dist.ReduceOp.AVG)
        self.mean.lerp_(mean, 0.1)
        return self.head(self.lstm(centred)[0])


def train(rank, world, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    torch.manual_seed(0)
    model = Tagger(os.environ.get("BUG") if world > 1 else None)
    data = TensorDataset(torch.randn(48, 7, 5), torch.randn(48, 7, 1))
    for x, y in DataLoader(data, 12 // world, sampler=DistributedSampler(data), num_workers=1):
        (model(x) - y).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
                parameter -= 0.1 / world * parameter.grad
        model.zero_grad()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        world = int(sys.argv[1])
        torch.multiprocessing.spawn(train, (world, f"{folder}/store"), world)
