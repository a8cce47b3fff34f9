"""The `[pieces]` tables of a layout file: what a stack does to a tensor besides placing it."""

from dataclasses import dataclass, fields
from typing import Any

from simmesh.layout import Placement, ProcessMesh, Shard


@dataclass(frozen=True)
class Part:
    """A fused piece has `groups` along `axis`, each divided in `shares`. Ours is at `index`."""

    shares: tuple[int, ...]
    index: int
    axis: int = 0
    groups: int = 1


@dataclass(frozen=True)
class Form:
    """The keys of one table (docs/check.md). They are undone from the last to the first."""

    mesh: ProcessMesh
    placements: tuple[Placement, ...]
    zigzag: str | None = None
    strided: str | None = None
    flat: bool = False
    padded: bool = False
    micro_batches: int | None = None
    axes: tuple[int, ...] | None = None
    part: Part | None = None


def read_form(table: dict[str, Any], mesh: ProcessMesh, placements: tuple[Placement, ...]) -> Form:
    """`mesh` and `placements` are those of the table, already read."""
    _require_keys(table, Form)
    dims: dict[str, Any] = {key: table.get(key) for key in ("zigzag", "strided")}
    sharded = [n for n, p in zip(mesh.dim_names, placements, strict=True) if isinstance(p, Shard)]
    for key, dim in dims.items():
        if dim is not None and dim not in sharded:
            raise ValueError(f"{key} is {dim!r}, which is no mesh dim that its placements shard")
    flags: dict[str, Any] = {key: table.get(key, False) for key in ("flat", "padded")}
    for key, flag in flags.items():
        if not isinstance(flag, bool):
            raise ValueError(f"{key} is true or false, not {flag!r}")
    plain = all(repr(placement) in ("R", "S0") for placement in placements)
    if flags["flat"] and (not plain or any(dims.values())):
        raise ValueError("flat pieces have only the placements S0 and R, and no other order")
    axis, axes = table.get("micro_batches"), table.get("axes")
    if axis is not None and type(axis) is not int:
        raise ValueError(f"micro_batches is the axis along which they are joined, not {axis!r}")
    if axes is not None and not (_are_whole(axes) and sorted(axes) == list(range(len(axes)))):
        raise ValueError(f"axes is an order of the reference's axes, like [1, 0, 2], not {axes!r}")
    part = _read_part(table["part"]) if "part" in table else None
    order = None if axes is None else tuple(axes)
    return Form(mesh, placements, **dims, **flags, micro_batches=axis, axes=order, part=part)


def _read_part(table: Any) -> Part:
    example = "part looks like { shares = [2, 1, 1], index = 0, axis = 0, groups = 1 }"
    if not isinstance(table, dict) or not {"shares", "index"} <= table.keys():
        raise ValueError(example)
    _require_keys(table, Part)
    numbers = [value for key, value in table.items() if key != "shares"]
    if not _are_whole(table["shares"]) or not _are_whole(numbers):
        raise ValueError(example)
    part = Part(
        tuple(table["shares"]), table["index"], table.get("axis", 0), table.get("groups", 1)
    )
    if min(*part.shares, part.groups, 1) < 1 or not 0 <= part.index < len(part.shares):
        raise ValueError(f"{example}, with counts above 0 and the index of one of the shares")
    return part


def _are_whole(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int for value in values)


def _require_keys(table: dict[str, Any], kind: type) -> None:
    known = [field.name for field in fields(kind)]
    for key in table.keys() - set(known):
        raise ValueError(f"unknown key {key!r}. The keys are {', '.join(known)}")
