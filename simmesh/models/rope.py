"""Rotary positions, and the scalings that stretch them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from simmesh.tensor.ops.shaping import concatenate, split
from simmesh.tensor.tensor import Tensor

if TYPE_CHECKING:
    from simmesh.models.config import LlamaConfig

Scaling = Mapping[str, Any]

_CONTEXT = "original_max_position_embeddings"
_REQUIRED = {
    "linear": ("factor",),
    "llama3": ("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _CONTEXT),
}
_OPTIONAL = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")


def check_scaling(theta: float, scaling: Scaling | None) -> None:
    if not theta > 0 or (scaling and theta == 1):
        raise ValueError(f"rope_theta is {theta}, but must be above 0, and not 1 if it is scaled")
    if not scaling:
        return
    kind = scaling.get("rope_type")
    if kind not in tuple(_REQUIRED):
        raise ValueError(
            f"the rope scaling has rope_type={kind!r}, but only {', '.join(_REQUIRED)} are "
            "implemented"
        )
    for key in dict.fromkeys([*_REQUIRED[kind], *scaling]):
        value, required = scaling.get(key), key in _REQUIRED[kind]
        if key not in ("rope_type", *_REQUIRED["llama3"], *_OPTIONAL):
            raise ValueError(f"the rope scaling has {key}={value!r}, which is not implemented")
        if key == "rope_type" or (value is None and not required):
            continue
        is_number = isinstance(value, int | float) and 0 <= value < math.inf
        if not is_number or (required and not value):
            raise ValueError(f"{kind} rope scaling needs {key} as a positive number, not {value!r}")
    if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        raise ValueError("llama3 rope scaling needs a high_freq_factor above its low_freq_factor")


class Rope:
    """Turns pairs of features by an angle that grows with the position."""

    def __init__(self, config: LlamaConfig) -> None:
        size, scaling = int(config.head_size * config.partial_rotary_factor), config.rope_scaling
        self.interleave = config.rope_interleave
        self.frequencies = config.rope_theta ** (-np.arange(0, size, 2) / size)
        self.magnitude = 1.0
        if not scaling:
            return
        # Every scaling slows some of the pairs down by its factor, and blends those between.
        slowed: Any = 1.0
        if scaling["rope_type"] == "llama3":
            slowed = _llama3_share(self.frequencies, scaling)
        elif scaling["rope_type"] == "yarn":
            slowed = _yarn_share(size, config.rope_theta, scaling)
            self.magnitude = _yarn_magnitude(scaling)
        self.frequencies *= 1 - slowed + slowed / scaling["factor"]

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [..., position, feature]. Features beyond the last pair stay as they are."""
        size = 2 * len(self.frequencies)
        if size < x.shape[-1]:
            turned, plain = split(x, [size], axis=-1)
            return concatenate([self(turned), plain], axis=-1)
        if self.interleave:  # queries and keys are reordered alike, so their products are the same
            x = concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        angles = np.tile(np.outer(np.arange(x.shape[-2]), self.frequencies), 2)
        cos, sin = ((self.magnitude * turn(angles)).astype(x.dtype) for turn in (np.cos, np.sin))
        first, second = split(x, 2, axis=-1)
        return x * cos + concatenate([-second, first], axis=-1) * sin


def _llama3_share(frequencies: np.ndarray, scaling: Scaling) -> np.ndarray:
    """A pair is slowed if it turns few times within the original context."""
    turns = frequencies * scaling[_CONTEXT] / (2 * math.pi)
    few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return np.asarray(np.clip((many - turns) / (many - few), 0, 1))


def _yarn_share(size: int, theta: float, scaling: Scaling) -> np.ndarray:
    """The same, but the blend is linear in the pair's index."""

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(scaling[_CONTEXT] / (2 * math.pi * times), theta)

    first = pair_that_turns(scaling.get("beta_fast") or 32)
    last = pair_that_turns(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    pairs = np.arange(0, size, 2) / 2
    return np.asarray(np.clip((pairs - first) / ((last - first) or 0.001), 0, 1))


def _yarn_magnitude(scaling: Scaling) -> float:
    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return _sharpening(scaling, scaling["mscale"]) / latent_sharpening(scaling)
    return _sharpening(scaling, 1)


def latent_sharpening(scaling: Scaling | None) -> float:
    """What DeepSeek multiplies all features of queries and keys by, the unrotated ones too."""
    return _sharpening(scaling, scaling.get("mscale_all_dim") or 0) if scaling else 1.0


def _sharpening(scaling: Scaling, strength: float) -> float:
    """YaRN makes up for the flatter attention over a longer context."""
    return 1 + 0.1 * strength * math.log(max(scaling["factor"], 1))
