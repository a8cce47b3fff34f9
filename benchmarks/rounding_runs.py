"""Correct training steps with real rounding: a reference, a sharded run and a twin, in PyTorch.

The ranks are emulated in one process. Each sum that a real run would cut is cut here, and its
terms are rounded as they would be before an all-reduce.
"""

import copy
from collections import defaultdict
from functools import partial

import numpy as np
import torch
import transformers
from torch.nn import functional

from simmesh.formats.stored import dtype_named

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The river rose during the night, and by morning the lower fields were under water. Nobody in "
    "the village was surprised. def mean(xs): return sum(xs) / len(xs). In 1905 Einstein showed "
    "that light comes in packets, each with an energy that depends on its frequency alone. To make "
    "the bread, mix flour, water and salt, and let the dough rest for an hour before you fold it."
)
LOSS_SCALE = 256  # keeps fp16 gradients from underflowing


def build(kind, seed, dtype):
    """A model and a batch of token ids."""
    torch.manual_seed(seed)
    if kind == "SmolLM2":
        model = transformers.AutoModelForCausalLM.from_pretrained(TRAINED, dtype=dtype)
        ids = transformers.AutoTokenizer.from_pretrained(TRAINED)(TEXT).input_ids
        return model, torch.tensor(np.roll(ids, -7 * seed)[:36]).view(3, 12)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96}
    sizes |= {"num_attention_heads": 4, "num_hidden_layers": (2, 4, 12)[seed // 4 % 3]}
    sizes |= {"num_key_value_heads": 2, "initializer_range": (0.02, 0.1)[seed // 12 % 2]}
    if kind == "MoE":
        config = transformers.MixtralConfig(num_local_experts=4, **sizes)
    else:
        act = {"SwiGLU": "silu", "ReLU": "relu"}[kind]
        config = transformers.LlamaConfig(hidden_act=act, attention_bias=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return model.to(dtype), torch.randint(96, (6, 12))


def sharded_linear(layer, by_rows, tp, x):
    if by_rows:
        terms = map(functional.linear, x.chunk(tp, -1), layer.weight.chunk(tp, 1))
        out = sum(terms)
        return out if layer.bias is None else out + layer.bias
    weights = layer.weight.chunk(tp)
    biases = [None] * tp if layer.bias is None else layer.bias.chunk(tp)
    return torch.cat(list(map(partial(functional.linear, x), weights, biases)), -1)


def step(model, ids, dp=1, tp=1):
    """Each layer's output, the loss and the gradients, in execution order."""
    model, outputs = copy.deepcopy(model), defaultdict(list)

    def keep(name, layer, inputs, output):
        for n, value in enumerate(output if isinstance(output, tuple) else [output]):
            if isinstance(value, torch.Tensor):
                outputs[f"{name}.out.{n}"].append(value.detach())

    for name, layer in model.named_modules():
        if "experts." not in name and "rotary" not in name:
            layer.register_forward_hook(partial(keep, name))
        if isinstance(layer, torch.nn.Linear) and tp > 1:
            by_rows = name.endswith(("o_proj", "down_proj"))
            layer.forward = partial(sharded_linear, layer, by_rows, tp)
    total = 0
    for part in ids.chunk(dp):
        logits = model(part, use_cache=False).logits[:, :-1].flatten(0, 1)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = functional.cross_entropy(wide, part[:, 1:].flatten()) / dp
        (loss * LOSS_SCALE).backward()
        total += loss.detach()
    tensors = {name: torch.cat(parts) for name, parts in outputs.items()} | {"loss": total}
    tensors |= {f"grad.{name}": p.grad for name, p in reversed(list(model.named_parameters()))}
    return {name: to_numpy(tensor) for name, tensor in tensors.items() if tensor is not None}


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
    return tensor.numpy()


def runs(kind, seed, dtype):
    """(reference, sharded run, twin). The seed also picks the depth and the mesh."""
    model, ids = build(kind, seed, getattr(torch, dtype))
    dp, tp = ((1, 3), (3, 1), (3, 2), (1, 8))[seed % 4]
    reference, sharded = step(model, ids), step(model, ids, dp, tp)
    return reference, sharded, step(model.double() if dtype == "float32" else model.float(), ids)
