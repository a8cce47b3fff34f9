"""One rank program for `sm.dist`, and the same calls on `torch.distributed` over gloo.

As a script, it is one rank of the gloo job, and pickles what it saw into the given folder.
"""

import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

MESH, SHAPE = "dp=2,tp=2", (4, 6)


def program(dist):
    """Every call over every dim, each feeding the next. Whole numbers make all sums exact."""
    seen = []

    def keep(array):
        seen.append(array)
        return array

    x = np.random.default_rng(dist.get_rank()).integers(-9, 10, SHAPE).astype(np.float64)
    for dim in ("tp", "dp", None):
        me, size = dist.get_rank(dim), dist.get_world_size(dim)
        for op in ("sum", "max", "min", "prod"):
            x = (x + keep(dist.all_reduce(x, dim, op))) % 11 - me
        x = x * me + keep(dist.all_gather(keep(dist.reduce_scatter(x, dim)), dim))
        keep(dist.all_gather(x, dim, axis=1))
        x = x + keep(dist.broadcast(x, size - 1, dim)) - keep(dist.shift(x, dim, by=-1))
        seen += dist.all_to_all([x[: (me + 2 * j) % 3] for j in range(size)], dim)
        dist.barrier(dim)
        if me % 2:
            x = x - keep(dist.recv(me - 1, dim))
        else:
            dist.send(x, me + 1, dim)
        receives = [dist.irecv((me - 1) % size, dim) for _ in range(2)]
        sends = [dist.isend(x * n, (me + 1) % size, dim) for n in (1, 2)]
        x = x + keep(receives[0].wait()) - keep(receives[1].wait())
        for task in sends:
            task.wait()
    return seen


class Gloo:
    """`sm.dist`'s functions, each as the call of PyTorch's that it stands for."""

    def __init__(self, torch):
        self.torch, self.real = torch, torch.distributed
        self.mesh = self.real.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def group(self, dim):
        return self.real.group.WORLD if dim is None else self.mesh.get_group(dim)

    def get_rank(self, dim=None):
        return self.real.get_rank(self.group(dim))

    def get_world_size(self, dim=None):
        return self.real.get_world_size(self.group(dim))

    def all_reduce(self, x, dim, op):
        x, name = self.torch.tensor(x), "PRODUCT" if op == "prod" else op.upper()
        self.real.all_reduce(x, getattr(self.real.ReduceOp, name), self.group(dim))
        return x.numpy()

    def all_gather(self, x, dim, axis=0):
        parts = [self.torch.tensor(x) for _ in range(self.get_world_size(dim))]
        self.real.all_gather(parts, self.torch.tensor(x), self.group(dim))
        return self.torch.cat(parts, axis).numpy()

    def reduce_scatter(self, x, dim):
        parts = list(self.torch.tensor(x).chunk(self.get_world_size(dim)))
        self.real.reduce_scatter(own := parts[0].clone(), parts, group=self.group(dim))
        return own.numpy()

    def broadcast(self, x, src, dim):
        self.real.broadcast(x := self.torch.tensor(x), group=self.group(dim), group_src=src)
        return x.numpy()

    def all_to_all(self, pieces, dim):
        sent = self.torch.tensor(list(map(len, pieces)))
        self.real.all_to_all_single(counts := sent.clone(), sent, group=self.group(dim))
        rows = self.torch.tensor(np.concatenate(pieces))
        arrived = rows.new_empty(counts.sum(), *SHAPE[1:])
        self.real.all_to_all_single(arrived, rows, counts.tolist(), sent.tolist(), self.group(dim))
        return [part.numpy() for part in arrived.split(counts.tolist())]

    def barrier(self, dim):
        self.real.barrier(self.group(dim))

    def isend(self, x, dst, dim):
        return self.real.isend(self.torch.tensor(x), group=self.group(dim), group_dst=dst)

    def irecv(self, src, dim):
        buffer = self.torch.empty(SHAPE, dtype=self.torch.float64)
        task = self.real.irecv(buffer, group=self.group(dim), group_src=src)
        return SimpleNamespace(wait=lambda: task.wait() and buffer.numpy())

    def send(self, x, dst, dim):
        self.real.send(self.torch.tensor(x), group=self.group(dim), group_dst=dst)

    def recv(self, src, dim):
        return self.irecv(src, dim).wait()

    def shift(self, x, dim, by):
        me, size = self.get_rank(dim), self.get_world_size(dim)
        arriving = self.irecv((me - by) % size, dim)
        self.send(x, (me + by) % size, dim)
        return arriving.wait()


if __name__ == "__main__":
    import torch

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=4)
    Path(sys.argv[1], f"{rank}.pickle").write_bytes(pickle.dumps(program(Gloo(torch))))
    torch.distributed.destroy_process_group()
