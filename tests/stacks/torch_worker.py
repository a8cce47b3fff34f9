"""One step of a small transformer in PyTorch, on one device and on dp=2,tp=2, right and wrong."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from simmesh.capture.recorder import Recorder

VOCABULARY, WIDTH, HEAD = 30, 32, 8


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(heads.transpose(1, 2).flatten(2))
        return x + checkpoint(self.mlp, self.norm2(x), use_reentrant=False)

    def mlp(self, x):
        return self.down(self.activation(self.up(x)))


def build(dtype, layers=4, activation=functional.gelu, seed=0):
    torch.manual_seed(seed)
    blocks = [Block(activation) for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    return model.to(dtype), torch.randint(VOCABULARY, (4, 12))


def step(model, ids):
    loss = functional.cross_entropy(model(ids).flatten(0, 1).float(), ids.roll(-1, 1).flatten())
    loss.backward()
    return loss.detach()


def gradients(model):
    named = {name: each.grad.clone() for name, each in model.named_parameters()}
    return {"grad": named, "step": 1}


def reference(folder, dtype):
    model, ids = build(dtype)
    recorder = Recorder(model)
    recorder.save(folder / "reference.safetensors", loss=step(model, ids))
    return model


def parallel(folder, dtype, mesh, bug=None):
    model, ids = build(dtype)
    plan = {f"*.{name}": ColwiseParallel() for name in ("q", "k", "v", "up")}
    parallelize_module(
        model, mesh["tp"], plan | {"*.o": RowwiseParallel(), "*.down": RowwiseParallel()}
    )
    fully_shard(model, mesh=mesh["dp"])
    if bug == "summed":
        model.set_gradient_divide_factor(1.0)
        model.set_force_sum_reduction_for_comms(True)
    recorder = Recorder(model)
    loss = step(model, ids.chunk(2)[mesh["dp"].get_local_rank()])
    recorder.add("loss", loss, "Pavg,R")
    recorder.save(folder / "ranks/rank{rank}.safetensors")
    return model


def save_without_recorder(root, single, sharded):
    """The same gradients, as PyTorch itself saves them."""
    rank = dist.get_rank()
    for name in ("pickled", "checkpoint"):
        (root / name / "ranks").mkdir(parents=True, exist_ok=True)
        if rank == 0:
            torch.save(gradients(single), root / name / "reference.pt")
    torch.save(gradients(sharded), root / f"pickled/ranks/dump.{rank}.pt")
    dcp.save(gradients(sharded), checkpoint_id=root / "checkpoint/ranks")


def main(root):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for name in ("bfloat16", "float16", "float32"):
        dtype = getattr(torch, name)
        single, sharded = reference(root / name, dtype), parallel(root / name, dtype, mesh)
    save_without_recorder(root, single, sharded)
    reference(root / "summed", torch.bfloat16)
    parallel(root / "summed", torch.bfloat16, mesh, bug="summed")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
