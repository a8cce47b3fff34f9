"""How a checkpoint's files name and arrange the decoder's tensors, in both directions."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simmesh.layout import Placement, Shape, Shard
from simmesh.models.llama import Llama
from simmesh.tensor.ops.shaping import concatenate, stack
from simmesh.tensor.placing import reshard
from simmesh.tensor.submesh import moe_global_mesh_tensor
from simmesh.tensor.tensor import Tensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_EXPERT = re.compile(r"(.*\.mlp)\.experts\.(\d+)\.(\w+)\.weight")
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Entry(NamedTuple):
    """One tensor of the files. A Linear's weight is [out, in] there, and [in, out] here.

    Fused experts are [expert, out, in], where `gate_up_proj` has the gate's rows and then the up's.
    """

    parts: list[str]  # our names for what it holds, in its order
    shape: Shape
    transposed: bool

    @property
    def fused(self) -> bool:
        return len(self.shape) == 3

    def taken_apart(self, array: np.ndarray) -> list[np.ndarray]:
        pieces = array.reshape(len(self.parts), -1, self.shape[-1]) if self.fused else [array]
        return [piece.T if self.transposed else piece for piece in pieces]


def entries_of(model: Llama, stored: Collection[str], as_mixtral: bool) -> dict[str, Entry]:
    """The tensors that files must have for this model, under the names among `stored` that fit.

    Where none does, the name is the one that transformers would write.
    """
    entries: dict[str, Entry] = {}
    for name, tensor in model.state_dict().items():
        spellings = _spellings(name, as_mixtral)
        if name == EMBEDDING and model.config.tie_word_embeddings:
            found = [spelling for spelling in (EMBEDDING, HEAD) if spelling in stored]
        else:
            found = [spelling for spelling in spellings if spelling in stored][:1]
        transposed = tensor.ndim == 2 and "embed_" not in name
        for spelling in found or spellings[:1]:
            shape = tensor.shape[::-1] if transposed else tensor.shape
            if spelling.endswith("_proj"):
                halves = 2 if spelling.endswith("gate_up_proj") else 1
                shape = (model.config.num_local_experts, halves * shape[0], shape[1])
            entries.setdefault(spelling, Entry([], shape, transposed)).parts.append(name)
    return entries


def _spellings(name: str, as_mixtral: bool) -> list[str]:
    """The names that one of our tensors may have in a file, the usual one first."""
    if name.endswith(".gate.selection_bias"):
        mlp = name.removesuffix(".gate.selection_bias")
        owners = ("gate", "moe_statics", "gate.moe_statics")
        return [f"{mlp}.{owner}.e_score_correction_bias" for owner in owners]
    if name.endswith(".gate.gate.weight"):
        spellings = [name.replace(".gate.gate.", ".gate.")]
        oldest = spellings[0]
    elif expert := _EXPERT.fullmatch(name):
        mlp, index, role = expert.groups()
        spellings = [name, f"{mlp}.experts.{role if role == 'down_proj' else 'gate_up_proj'}"]
        oldest = f"{mlp}.experts.{index}.{_MIXTRAL[role]}.weight"
    else:
        return [name.replace(".shared_expert.", ".shared_experts.")]
    if not as_mixtral:
        return spellings
    both = [oldest, *spellings]
    return [*(spelling.replace(".mlp.", ".block_sparse_moe.") for spelling in both), *both]


def as_stored(entries: Mapping[str, Entry], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors in their order, with each `grad.<parameter>` named and shaped as in the files."""
    homes: dict[str, list[str]] = {}
    for spelling, entry in entries.items():
        for part in entry.parts:
            homes.setdefault(f"grad.{part}", []).append(spelling)
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name not in homes:
            result[name] = tensor
        for spelling in homes.get(name, []):
            entry, key = entries[spelling], f"grad.{spelling}"
            if not entry.fused:
                result[key] = tensor.T if entry.transposed else tensor
            elif key not in result and all(f"grad.{part}" in tensors for part in entry.parts):
                router = tensors[name.partition(".experts.")[0] + ".gate.gate.weight"]
                parts = [tensors[f"grad.{part}"].T for part in entry.parts]
                result[key] = _fused(parts, entry.shape[0], router)
    return result


def _fused(parts: Sequence[Tensor], n_expert: int, router: Tensor) -> Tensor:
    """The experts' matrices as one tensor on the router's mesh, where each rank holds its own."""
    each = len(parts) // n_expert
    by_home: dict[object, list[Tensor]] = {}
    for start in range(0, len(parts), each):
        expert = concatenate(parts[start : start + each])
        by_home.setdefault(expert.process_mesh, []).append(expert)
    stacks, mesh = [stack(experts) for experts in by_home.values()], router.process_mesh
    if mesh is None:
        return stacks[0]
    placements: list[Placement] = [
        Shard(p.dim + 1, each if p.dim == 0 else 1) if isinstance(p, Shard) else p
        for p in parts[0].placements
    ]
    if len(stacks) == 1:
        return reshard(stacks[0], mesh, placements)
    placements[mesh.dim("ep")] = Shard(0)
    return moe_global_mesh_tensor(stacks, mesh, placements, "ep")
