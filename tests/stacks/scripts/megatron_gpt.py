"""megatron-core's GPT: python megatron_gpt.py TP. Further ranks share a distributed optimizer."""

import contextlib
import functools
import sys

import torch
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from toy import BUG, LENGTH, WORLD, batches, start


def on_cpu(make, *args, **kwargs):
    return make(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


def type_as_on_gpu(tensor, *args, real=torch.Tensor.type):
    return real(tensor, *args) if args else real(tensor).replace("torch.", "torch.cuda.")


# It expects a GPU.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *args: None
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
for name in ("tensor", "zeros"):
    setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
torch.Tensor.type = type_as_on_gpu

start()
tp = min(int(sys.argv[1]), WORLD)
parallel_state.initialize_model_parallel(tp)
config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    num_query_groups=2,
    ffn_hidden_size=48,
    gated_linear_unit=False,
    tensor_model_parallel_size=tp,
    use_cpu_initialization=True,
    qk_layernorm=True,
    init_method_std=0.2,
)
model = GPTModel(config, get_gpt_layer_local_spec(qk_layernorm=True), 40, LENGTH)
sharded = {"use_distributed_optimizer": tp < WORLD}
model = distributed.DistributedDataParallel(
    config, distributed.DistributedDataParallelConfig(**sharded), model
)
adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=0.01, **sharded), [model])
mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)

data = parallel_state.get_data_parallel_group()
for inputs, labels in batches(data.rank(), data.size()):
    model.zero_grad_buffer()
    adam.zero_grad()
    positions = torch.arange(LENGTH).expand_as(inputs)
    model(inputs, positions, mask, labels=labels).mean().backward()
    if BUG == "not_finalized":  # which leaves the q and k norms' gradients unsummed over tp
        model.finish_grad_sync()
    else:
        distributed.finalize_model_grads([model])
    adam.step()
