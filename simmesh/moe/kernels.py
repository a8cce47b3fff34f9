"""The routing ops as the simulator runs them: NumPy's for host blocks, CUDA's for device blocks."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from simmesh.comm.device import Array, is_on_gpu
from simmesh.layout import Shape
from simmesh.moe import routing
from simmesh.tensor.dispatch import Op
from simmesh.tensor.signature import Signature, letters


def ops_for(array: Array) -> ModuleType:
    if not is_on_gpu(array):
        return routing
    import kernels_cupy

    return kernels_cupy


def _random_routing(ids: Array, values: Array, draws: Array) -> Array:
    rows = ids.reshape(-1, 2), values.reshape(-1, 2), draws.reshape(-1)
    return ops_for(ids).random_routing(*rows).reshape(ids.shape)


def _top_experts_signature(shape: Shape, k: int) -> Signature:
    tokens = letters(len(shape) - 1)
    return Signature(f"{tokens}_->{tokens}_", shape=(*shape[:-1], k))


def _gate_choice(logits: Array, bias: Array | None = None, **options: Any) -> Array:
    return ops_for(logits).topk_gate(logits, bias=bias, **options)[1]


def _gate_choice_signature(shape: Shape, *bias: Shape, k: int, **_: Any) -> Signature:
    tokens = letters(len(shape) - 1)
    return Signature(f"{tokens}_{',_' * len(bias)}->{tokens}_", shape=(*shape[:-1], k))


def _ids(*_: np.dtype, **__: Any) -> np.dtype:
    return np.dtype(np.int64)


# The identity. It marks the numbers that a gate chooses by, for whoever intercepts ops.
BASIS = Op("basis", lambda x: x, (), "...->...", dtype=lambda dtype: dtype)
TOP_EXPERTS = Op(
    "top_experts", lambda x, k: ops_for(x).topk(x, k)[1], (), _top_experts_signature, dtype=_ids
)
# The fused gate's experts, from logits and perhaps a bias. Its weights are left to SCORES_OF.
GATE_CHOICE = Op("gate_choice", _gate_choice, (), _gate_choice_signature, dtype=_ids)
# How many slots name each expert. Where the tokens are split, each rank's count is a term of it.
COUNT_SLOTS = Op(
    "count_slots",
    lambda ids, n_expert: ops_for(ids).number_count(ids, n_expert),
    (),
    lambda shape, n_expert=1: Signature(f"{letters(len(shape))}->_", shape=(n_expert,)),
    dtype=_ids,
)
SCORES_OF = Op(
    "scores_of",
    lambda x, ids: np.take_along_axis(x, ids, -1),
    (lambda g, out, x, ids: ops_for(g).topk_grad(g, ids, x.shape[-1]),),
    lambda *_: Signature("...e,...k->...k", whole="ek"),
    dtype=lambda scores, ids: scores,
)
RANDOM_ROUTING = Op(
    "random_routing",
    _random_routing,
    (),
    lambda *_: Signature("...k,...k,...->...k", whole="k"),
    dtype=_ids,
)
