"""A transformers model under the parallel plan that it ships with.

python pretrained.py MODEL [--experts] [--tokens N]
MODEL is a checkpoint's folder, or a model type such as llama, for a tiny one with random weights.
"""

import argparse
import os
import tempfile

import torch
import transformers
from toy import BUG, WORLD, start
from transformers.distributed import DistributedConfig

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--experts", action="store_true", help="expert parallelism")
parser.add_argument("--tokens", type=int, default=20)
args = parser.parse_args()


def save_tiny(kind, folder):
    usual = transformers.AutoConfig.for_model(kind)
    sizes = {name: value for name, value in TINY.items() if hasattr(usual, name)}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # as if trained: no bias is 0, and no gain 1
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


with tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(0)
    if os.path.isdir(args.model):
        folder = args.model
    else:
        save_tiny(args.model, folder)
    start()
    sizes = {"tp_size": WORLD, "ep_size": WORLD if args.experts else 1}
    config = DistributedConfig(**sizes) if WORLD > 1 else None
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1, foreach=False)

data = torch.Generator().manual_seed(1)
for _ in range(3):
    tokens = torch.randint(3, model.config.vocab_size, (2, args.tokens // 2), generator=data)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    for name, parameter in model.named_parameters():
        if BUG == "averaged" and name.endswith(("down_proj", "down_proj.weight")):
            parameter.grad /= WORLD  # as if the ranks held copies of it
    optimizer.step()
    optimizer.zero_grad()
