"""One step under each of PyTorch's wrappers on 2 ranks, right and with a loss that is halved."""

import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state
from megatron.core.transformer import TransformerConfig
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from simmesh import Recorder


def build():
    torch.manual_seed(0)
    block = nn.Sequential(nn.LayerNorm(9), nn.Linear(9, 11), nn.Tanh())
    return nn.Sequential(nn.Linear(7, 9), block, nn.Linear(11, 5)), torch.randn(6, 7)


def ddp(model):
    model[1] = checkpoint_wrapper(model[1])
    return nn.parallel.DistributedDataParallel(torch.compile(model, fullgraph=True))


def fsdp1(model, **options):
    model[1] = FullyShardedDataParallel(model[1], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def fsdp2(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def zero(model, stage):
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it takes minutes to compile
    config = {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def megatron(model):
    torch.cuda.current_device = lambda: "cpu"
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    sharded = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    return distributed.DistributedDataParallel(config, sharded, model)


WRAPPERS = {
    "ddp": ddp,
    "fsdp1": fsdp1,
    "fsdp1_original": lambda model: fsdp1(model, use_orig_params=True),
    "fsdp2": fsdp2,
    **{f"zero{n}": lambda model, n=n: zero(model, n) for n in (1, 2, 3)},
    "megatron": megatron,
}


def record(path, model, x, factor=1.0):
    recorder = Recorder(model)
    loss = model(x).square().mean()
    getattr(model, "backward", torch.Tensor.backward)(loss * factor)
    getattr(model, "finish_grad_sync", lambda: None)()
    recorder.save(path, loss=loss)


def main(root):
    dist.init_process_group("gloo", os.environ["STORE"], world_size=2, rank=int(os.environ["RANK"]))
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    if dist.get_rank() == 0:
        record(root / "reference.safetensors", *build())
    for name, wrap in WRAPPERS.items():
        for side, factor in (("right", 1.0), ("halved", 0.5)):
            model, x = build()
            path = root / name / side / "rank{rank}.safetensors"
            record(path, wrap(model), x.chunk(2)[dist.get_rank()], factor)
    dist.barrier()
    os._exit(0)  # these stacks can hang in their teardown


if __name__ == "__main__":
    main(Path(sys.argv[1]))
