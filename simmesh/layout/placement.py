"""Placements say what one mesh dim does to a tensor: split it, copy it, or hold terms of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from numbers import Integral
from typing import NamedTuple

from simmesh.layout.errors import LayoutError

REDUCE_TYPES = ("sum", "avg", "max", "min", "prod")

# How a mesh dim cuts an axis: a split factor, or the length of each position's piece.
Cut = int | tuple[int, ...]


class ReduceType(StrEnum):
    """Paddle's names for a Partial's reduce types. On booleans, any is max and all is min."""

    kRedSum, kRedAvg, kRedProd = "sum", "avg", "prod"
    kRedMax = kRedAny = "max"
    kRedMin = kRedAll = "min"


class Split(NamedTuple):
    """One mesh dim's cut of an axis."""

    mesh_dim: int
    cut: Cut


class Placement:
    """The base of Replicate, Shard and Partial. Its repr is the notation."""

    def is_replicated(self) -> bool:
        return isinstance(self, Replicate)

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)


@dataclass(frozen=True, repr=False)
class Replicate(Placement):
    """`R`: every position holds the same data."""

    def __repr__(self) -> str:
        return "R"


@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """`S0`: each position holds a piece of axis `dim`.

    `split_factor=2` (`S0/2`) first cuts the axis in two, and gives a position its piece of each
    half. `shard_order` (`S0@1`) orders the mesh dims that split one axis; the lowest cuts first.

    >>> sm.shard_tensor(np.arange(5), "x=2", [sm.Shard(0)]).locals()
    {0: array([0, 1, 2]), 1: array([3, 4])}
    >>> sm.shard_tensor(np.arange(4), "x=2", [sm.Shard(0, split_factor=2)]).locals()
    {0: array([0, 2]), 1: array([1, 3])}
    """

    dim: int
    split_factor: int = 1
    shard_order: int | None = None

    def __post_init__(self) -> None:
        order = 0 if self.shard_order is None else self.shard_order
        for field, value in (
            ("dim", self.dim),
            ("split_factor", self.split_factor),
            ("shard_order", order),
        ):
            if type(value) is not int:
                if isinstance(value, bool) or not isinstance(value, Integral):
                    raise LayoutError(f"Shard's {field} must be an integer, not {value!r}")
                object.__setattr__(self, field, int(value))
        if self.split_factor < 1 or order < 0:
            raise LayoutError(
                f"Shard's split_factor must be at least 1 and its shard_order at least 0, "
                f"not {self.split_factor} and {self.shard_order}"
            )

    @property
    def cut(self) -> Cut:
        return self.split_factor

    def get_dim(self) -> int:
        return self.dim

    def __repr__(self) -> str:
        factor = f"/{self.split_factor}" if self.split_factor > 1 else ""
        order = "" if self.shard_order is None else f"@{self.shard_order}"
        return f"S{self.dim}{factor}{order}"


@dataclass(frozen=True, repr=False)
class Ragged(Shard):
    """`S0[3+0+5]`: a Shard with given piece lengths. Routed tokens reach an expert this way."""

    lengths: tuple[int, ...] = ()

    @property
    def cut(self) -> Cut:
        return self.lengths

    def __repr__(self) -> str:
        return f"{super().__repr__()}[{'+'.join(map(str, self.lengths))}]"


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """`P`: the positions hold terms of the tensor, whose reduction is still to be done.

    `reduce_type` is "sum", "avg", "max", "min" or "prod". Several Partials nest like brackets: the
    last mesh dim is reduced first.

    >>> sm.dtensor_from_local({0: [1, 5], 1: [4, 2]}, "x=2", [sm.Partial("max")]).numpy()
    array([4, 5])
    """

    reduce_type: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_type not in REDUCE_TYPES:
            known = ", ".join(REDUCE_TYPES)
            raise LayoutError(f"unknown reduce type {self.reduce_type!r}: use one of {known}")
        object.__setattr__(self, "reduce_type", str(self.reduce_type))

    def __repr__(self) -> str:
        return "P" if self.reduce_type == "sum" else f"P{self.reduce_type}"


R = Replicate()
P = Partial()


def shard(axis: int, cut: Cut, order: int | None = None) -> Shard:
    """The placement that makes `cut` in `axis`."""
    return Shard(axis, cut, order) if isinstance(cut, int) else Ragged(axis, 1, order, cut)
