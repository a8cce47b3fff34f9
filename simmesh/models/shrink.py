"""Cut a real model down to one that a laptop can verify, and that a mesh splits in the same way."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from simmesh.layout import ProcessMesh, as_mesh
from simmesh.models.config import LlamaConfig

# The least that each width is cut down to. They differ, so that a mix-up of two does not fit.
_WIDTHS = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 12,
    "head_dim": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 2,
}
_WINDOW = 6  # short enough to bind on the sequences of `simmesh verify`


def shrink(config: LlamaConfig, mesh: ProcessMesh | str) -> LlamaConfig:
    """`config` with few layers and small widths, for trying a plan on `mesh`.

    Heads, experts, groups and every option stay, and so does each kind of layer. What the mesh
    divides evenly it still does, and what it does not, it still does not.
    """
    mesh = as_mesh(mesh)
    sizes = dict(zip(mesh.dim_names, mesh.shape, strict=True))
    # Only these dims split a width; and a rotated one must stay even.
    modulus = math.lcm(2, *(sizes.get(dim, 1) for dim in ("dp", "mp", "tp")))
    real = replace(config, head_dim=config.head_size)
    widths: dict[str, Any] = {
        name: _congruent(getattr(real, name), least, modulus)
        for name, least in _WIDTHS.items()
        if getattr(real, name)
    }
    kept = _layers_to_keep(config, sizes.get("pp", 1))
    pad, window = config.pad_token_id, config.sliding_window
    return replace(
        config,
        **widths,
        num_hidden_layers=len(kept),
        dense_layers=tuple(n for n, old in enumerate(kept) if old in config.dense_layers),
        full_attention_layers=tuple(n for n, old in enumerate(kept) if not config.window_of(old)),
        sliding_window=window and min(window, _WINDOW),
        pad_token_id=pad and pad % widths["vocab_size"],
    )


def _congruent(size: int, least: int, modulus: int) -> int:
    """The smallest number from `least` up that leaves the same remainder; never above `size`."""
    return min(size, least + (size - least) % modulus)


def _layers_to_keep(config: LlamaConfig, stages: int) -> list[int]:
    """The first layer of each kind, and enough of the last ones to fill the stages."""
    layers = range(config.num_hidden_layers)
    kinds = [(n in config.dense_layers, config.window_of(n)) for n in layers]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    count = _congruent(len(layers), max(len(firsts), stages, 2), stages)
    others = [n for n in reversed(layers) if n not in firsts]
    return sorted([*firsts, *others][:count])
