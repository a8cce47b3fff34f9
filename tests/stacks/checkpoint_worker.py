"""One of two ranks that save checkpoints with PyTorch, DeepSpeed, Megatron and the Trainer.

Beside each folder NAME, NAME.npz has the whole tensors that it should hold.
"""

import argparse
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard as Piece
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

OUT, RANK = Path(), int(os.environ["RANK"])


def expect(name, tensors):
    if RANK == 0:
        np.savez(OUT / name, **{key: value.detach().numpy() for key, value in tensors.items()})


def distributed_checkpoints():
    mesh = init_device_mesh("cpu", (2,))
    whole = {"rows": torch.randn(5, 3), "columns": torch.randn(2, 4), "copy": torch.randn(3)}
    whole["short"] = torch.randn(1, 2)
    placements = {"rows": Shard(0), "columns": Shard(1), "copy": Replicate(), "short": Shard(0)}
    state = {name: distribute_tensor(whole[name], mesh, [p]) for name, p in placements.items()}
    pair = {"pair": (torch.ones(2), torch.zeros(1))}
    variants = {
        "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
        "threads": {"thread_count": 2},
        "file_each": {"single_file_per_rank": False},
        "no_collectives": {},
    }
    for name, options in variants.items():
        writer = dcp.FileSystemWriter(OUT / f"dcp_{name}", **options)
        extra = {} if name == "safetensors" else pair
        dcp.save(state | extra, storage_writer=writer, use_collectives=name != "no_collectives")
        expect(f"dcp_{name}", whole | {f"pair.{n}": t for n, t in enumerate(extra.get("pair", ()))})
    shards = {"save_distributed": True}
    joined = shards | {"enable_consolidation": True}
    for name, options in {"hf_shards": shards, "hf_joined": joined, "hf_whole": {}}.items():
        writer = dcp.HuggingFaceStorageWriter(str(OUT / f"dcp_{name}"), **options)
        if options or RANK == 0:
            dcp.save(state if options else whole, storage_writer=writer, no_dist=not options)
        expect(f"dcp_{name}", whole)
    writer = dcp.FileSystemWriter(OUT / "dcp_idle_rank", single_file_per_rank=False)
    dcp.save({"copy": whole["copy"]}, storage_writer=writer)
    expect("dcp_idle_rank", {"copy": whole["copy"]})


def dtensors():
    whole, mesh = torch.arange(12.0).reshape(4, 3), init_device_mesh("cpu", (2,))
    backwards, stage = (DeviceMesh("cpu", ranks, mesh_dim_names=("tp",)) for ranks in ([1, 0], [1]))
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    state = {
        "norm": torch.linalg.vector_norm(rows),
        "backwards": distribute_tensor(whole, backwards, [Shard(0)], src_data_rank=None),
        "stage": distribute_tensor(whole, stage, [Shard(0)]),
    }
    (OUT / "dtensors").mkdir(exist_ok=True)
    torch.save(state, OUT / "dtensors" / f"rank{RANK}.pt")
    own = Piece(whole[2 * RANK :][:2], ShardMetadata([2 * RANK, 0], [2, 3], f"rank:{RANK}/cpu"))
    (OUT / "sharded_tensors").mkdir(exist_ok=True)
    state = {"w": init_from_local_shards([own], *whole.shape)}
    torch.save(state, OUT / "sharded_tensors" / f"rank{RANK}.pt")
    expect("sharded_tensors", {"w": whole})
    # Without collectives, each rank writes its own copy of a replica.
    dcp.save({"w": whole + RANK}, checkpoint_id=OUT / "dcp_copies_differ", use_collectives=False)


def deepspeed_checkpoints():
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it compiles C++ for a minute
    for stage in (0, 2, 3):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
        config["zero_optimization"] |= {"reduce_bucket_size": 64, "allgather_bucket_size": 64}
        optimizer = torch.optim.Adam(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(torch.full((2, 3), RANK + 1.0)).square().mean())
        engine.step()
        engine.save_checkpoint(OUT / f"deepspeed_{stage}")
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            expect(f"deepspeed_{stage}", {f"module.{k}": v for k, v in model.named_parameters()})


def megatron_checkpoints():
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    torch.manual_seed(0)
    layer = ColumnParallelLinear(4, 6, config=config, init_method=config.init_method, bias=False)
    pieces = [torch.empty_like(layer.weight) for _ in range(2)]
    dist.all_gather(pieces, layer.weight.detach())
    # What Megatron-LM's training loop, which is not in the package, puts beside the model.
    args = argparse.Namespace(rank=RANK, model_type=ModelType.encoder_or_decoder, config=config)
    config.init_method = config.output_layer_init_method = config.embedding_init_method = None
    generators = {"random": random.getstate(), "np": np.random.RandomState(0).get_state()}
    rest = {"args": args, "iteration": 10, "checkpoint_version": 3.0}
    for name in ("megatron_torch", "megatron_dist"):
        (OUT / name / "iter_0000010").mkdir(parents=True, exist_ok=True)
        (OUT / name / "latest_checkpointed_iteration.txt").write_text("10")
    folder = OUT / "megatron_torch" / "iter_0000010" / f"mp_rank_{RANK:02}"
    folder.mkdir()
    state = {"model": layer.state_dict(), "rng_state": [generators]}
    torch.save(rest | state, folder / "model_optim_rng.pt")
    expect("megatron_torch", {"model.weight": torch.cat(pieces)})

    torch.cuda.synchronize = lambda: None  # its writer takes a GPU for granted
    torch.cuda.current_device = lambda: "cpu"
    groups = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": layer.sharded_state_dict("fc.", metadata=groups), "iteration": 10}
    args.rank = 0
    dist_checkpointing.save(rest | state, str(OUT / "megatron_dist" / "iter_0000010"))
    expect("megatron_dist", {"fc.weight": torch.cat(pieces)})


def trainer_checkpoint():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    arguments = TrainingArguments(
        OUT / "trainer", max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(4)]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.accelerator.save_state(OUT / "accelerate")
    expect("trainer", model.state_dict())
    expect("accelerate", model.state_dict())


if __name__ == "__main__":
    os.environ |= {"LOCAL_RANK": str(RANK), "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1"}
    dist.init_process_group("gloo", init_method=os.environ["STORE"], rank=RANK, world_size=2)
    torch.manual_seed(0)
    os.chdir(sys.argv[1])  # some of the files note their own path
    distributed_checkpoints()
    dtensors()
    trainer_checkpoint()
    megatron_checkpoints()
    deepspeed_checkpoints()
    dist.barrier()
    dist.destroy_process_group()
