"""Scenarios that train a language model: the built-in ones, and those made of model folders."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from simmesh import optim
from simmesh.formats import read_tensors
from simmesh.layout import ProcessMesh
from simmesh.models import Llama, LlamaConfig, llama_config
from simmesh.models.losses import (
    CausalLMLoss,
    causal_lm_loss,
    has_router_loss,
    next_token_labels,
    valid_tokens,
)
from simmesh.models.names import as_stored, entries_of
from simmesh.models.pretrained import Checkpoint
from simmesh.models.shrink import shrink
from simmesh.moe import update_selection_biases
from simmesh.nn import RMSNorm
from simmesh.parallel.api import parallelize
from simmesh.parallel.data import shard_dataloader
from simmesh.tensor import Tensor, random
from simmesh.tensor.tensor import as_dtype
from simmesh.training.builds import Builds, Options
from simmesh.training.scenario import Scenario

_LENGTH = 16  # of a random sequence
# A batch may have these too, and they would change the loss of the stack that it is compared with.
_NOT_READ = ("attention_mask", "labels", "position_ids")


def llama(options: Options) -> Builds:
    return _builds(lambda: Llama(_small(options)), options, _read_input_ids(options.inputs))


def mixtral(options: Options) -> Builds:
    config = replace(_small(options), num_local_experts=math.lcm(4, options.size_of("ep")))
    return _builds(lambda: Llama(config), options, _read_input_ids(options.inputs), as_mixtral=True)


def deepseek(options: Options) -> Builds:
    """DeepSeek-V3 as it was trained, with z-loss too. The weights are large enough to matter."""
    config = replace(
        _small(options),
        num_hidden_layers=max(3, options.size_of("pp")),
        num_key_value_heads=None,
        q_lora_rank=24,
        kv_lora_rank=16,
        rope_interleave=True,
        dense_layers=(0,),
        num_local_experts=math.lcm(16, options.size_of("ep")),
        num_experts_per_tok=4,
        moe_intermediate_size=12,
        n_shared_experts=1,
        router={"score": "sigmoid", "scale": 2.5, "n_group": 4, "topk_group": 2}
        | {"selection_bias": True, "bias_update_rate": 0.01, "balance_loss": "sequence"},
        router_aux_loss_coef=0.01,
        router_z_loss_coef=0.001,
    )
    return _builds(lambda: _random_model(config), options, _read_input_ids(options.inputs))


def _small(options: Options) -> LlamaConfig:
    kv_heads = math.lcm(4, options.size_of("mp", "tp"))
    return LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=max(2, options.size_of("pp")),
        num_attention_heads=math.lcm(8, kv_heads),
        num_key_value_heads=kv_heads,
        head_dim=8,
        dtype=options.dtype,
    )


def from_folder(folder: Path, options: Options) -> Builds:
    checkpoint, ids = Checkpoint(folder, options.dtype), _read_input_ids(options.inputs)
    config, as_mixtral = checkpoint.config, checkpoint.as_mixtral
    if checkpoint.has_weights() and not options.shrink:
        stored = checkpoint.stored
        _require_memory(folder, config)
        return _builds(checkpoint.load, options, ids, as_mixtral, stored, checkpoint.notes)
    notes = ["it holds no weights, so they are random, drawn from --seed"]
    if options.shrink:
        config = shrink(config, options.mesh)
        notes = [_shrunk(checkpoint.config, config)]
        if ids is not None and ids.max() >= config.vocab_size:
            ids = np.where(ids < checkpoint.config.vocab_size, ids % config.vocab_size, ids)
            notes.append(f"input_ids are taken modulo {config.vocab_size}, the shrunk vocabulary")
    if checkpoint.file.given.get("quantization_config") is not None:
        notes.append("quantization_config is not applied to random weights")
    _require_memory(folder, config)
    notes += checkpoint.notes
    return _builds(lambda: _random_model(config), options, ids, as_mixtral, notes=notes)


def _shrunk(real: LlamaConfig, small: LlamaConfig) -> str:
    return (
        f"shrunk from {real.num_hidden_layers} layers of width {real.hidden_size} to "
        f"{small.num_hidden_layers} of width {small.hidden_size}, on random weights drawn from "
        "--seed"
    )


def _require_memory(folder: Path, config: LlamaConfig) -> None:
    """Each of the two runs holds weights, gradients and AdamW's two moments."""
    weights = config.count_weights()
    needed = 8 * weights * as_dtype(config.dtype).itemsize
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(
            f"{folder} has {weights:,} weights, and verifying it takes {needed / 1e9:,.0f} GB or "
            f"more, but this machine has {memory / 1e9:,.0f} GB: try the plan with --shrink"
        )


def _random_model(config: LlamaConfig) -> Llama:
    """Norms of ones and a selection bias of zeros would hide a slice that is the wrong one."""
    model, draw = Llama(config), random.generator().uniform
    for layer in model.sublayers():
        if isinstance(layer, RMSNorm):
            layer.weight.set_value(draw(0.5, 1.5, layer.weight.shape))
    for gate in model.gates:
        if gate.selection_bias is not None:
            gate.selection_bias.set_value(draw(-1, 1, gate.tot_expert) / gate.tot_expert)
    return model


def _builds(
    make: Callable[[], Llama],
    options: Options,
    ids: np.ndarray | None,
    as_mixtral: bool = False,
    stored: Collection[str] = (),
    notes: Sequence[str] = (),
) -> Builds:
    """The reference is the plain model: no plan, no mesh and no micro-batches.

    `ids` is the one batch, or None for random ones. A dump names gradients as `stored` does.
    """
    shape = (options.micro_batches * options.size_of("dp", "ep"), _LENGTH)

    def plain(_: ProcessMesh) -> Scenario:
        model, draw = make(), random.generator()

        def export(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            renamed = {"logits" if name == "output" else name: t for name, t in tensors.items()}
            return as_stored(entries_of(model, stored, as_mixtral), renamed)

        drawn = (draw.integers(model.config.vocab_size, size=shape) for _ in range(options.steps))
        parts = CausalLMLoss() if has_router_loss(model) else None
        return Scenario(
            model,
            optim.AdamW(1e-3, model.parameters(), grad_clip=optim.ClipGradByGlobalNorm(1.0)),
            ((rows, next_token_labels(rows)) for rows in (drawn if ids is None else [ids])),
            parts.tokens if parts else causal_lm_loss,
            weight=valid_tokens,
            batch_loss=parts.routers if parts else None,
            after_step=update_selection_biases,
            export_all=export,
        )

    def parallel(mesh: ProcessMesh) -> Scenario:
        job = plain(mesh)
        plan = llama_config(job.model, mesh, options.sequence_parallel, options.sharding_level)
        parallelize(job.model, job.optimizer, mesh, plan)
        data_dims = [name for name in mesh.dim_names if name in ("dp", "ep")]
        job.batches = shard_dataloader(job.batches, mesh, shard_dims=data_dims)
        job.micro_batches = options.micro_batches
        return job

    return Builds(parallel, plain, [*notes, *_unused_inputs(options.inputs)])


def _read_input_ids(path: Path | None) -> np.ndarray | None:
    if path is None:
        return None
    tensors = read_tensors(path).tensors
    names = [name for name in tensors if _last_word(name) == "input_ids"]
    if "input_ids" in names:
        names = ["input_ids"]
    elif not names and len(tensors) == 1:
        names = [name for name in tensors if _last_word(name) not in _NOT_READ]
    if len(names) != 1:
        found = (names or list(tensors))[:8]
        raise ValueError(f"{path} must have one tensor named input_ids, but has {found}")
    ids = np.atleast_2d(tensors[names[0]].load())
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or ids.shape[1] < 2 or not len(ids):
        raise ValueError(
            f"input_ids in {path} is {ids.dtype} {ids.shape}, but must be integers of shape "
            "[batch, length], with 2 tokens or more"
        )
    return ids.astype(np.int64)


def _unused_inputs(path: Path | None) -> list[str]:
    names = read_tensors(path).tensors if path else {}
    unused = " or ".join(name for name in names if _last_word(name) in _NOT_READ)
    return [f"of {path}, only input_ids is used, and not {unused}"] if unused else []


def _last_word(name: str) -> str:
    """A tokenizer's output is saved as `data.input_ids`, and so on."""
    return name.rpartition(".")[2]
