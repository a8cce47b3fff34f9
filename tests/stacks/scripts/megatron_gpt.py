"""megatron-core's GPT: python megatron_gpt.py TP. Further ranks share a distributed optimizer."""

import contextlib
import sys

import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from toy import BUG, LENGTH, WORLD, batches, start

# It expects a GPU.
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *args: None
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()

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
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)

data = parallel_state.get_data_parallel_group()
for inputs, labels in batches(data.rank(), data.size()):
    positions = torch.arange(LENGTH).expand_as(inputs)
    model(inputs, positions, mask, labels=labels).mean().backward()
    for name, parameter in model.named_parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, data)
        if ("q_layernorm" in name or "k_layernorm" in name) and BUG != "qk_norm_unreduced":
            dist.all_reduce(parameter.grad, group=parallel_state.get_tensor_model_parallel_group())
    optimizer.step()
    optimizer.zero_grad()
