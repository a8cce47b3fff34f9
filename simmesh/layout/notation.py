"""Placements as text: `S0,R`. One notation serves reprs, errors, files and the command line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from simmesh.layout.errors import LayoutError
from simmesh.layout.placement import Partial, Placement, R, Shard

PlacementsLike = str | Placement | Sequence[Placement | str]

FORMS = (
    "write one entry for each mesh dim: R, S<axis> (S0/2 with a split factor, S0@1 with a shard "
    "order), P, Pavg, Pmax, Pmin or Pprod; for example 'S0,R'"
)

_SHARD = re.compile(r"s(-?\d+)(?:/(\d+))?(?:@(\d+))?")
_SHARD_CALL = re.compile(
    r"s(?:hard)?\((?:dim=)?(-?\d+)(?:,(?:split_factor=)?(\d+))?(?:,(?:shard_order=)?(\d+))?\)"
)
_PARTIAL = re.compile(r"p(?:artial)?(?:\((?:reduce_type=)?['\"]?(\w*)['\"]?\)|(\w*))")


class Placements(tuple[Placement, ...]):
    """A tuple of placements that prints in the notation, and equals a list of the same."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return format_placements(self)


def format_placements(placements: Iterable[Placement]) -> str:
    return ",".join(map(repr, placements))


def as_placements(placements: PlacementsLike) -> tuple[Placement, ...]:
    """Placements from objects, from the notation, or from a list that mixes the two."""
    if isinstance(placements, str):
        return _parse(placements)
    if isinstance(placements, Placement):
        return (placements,)
    if not isinstance(placements, list | tuple):
        raise LayoutError(f"{placements!r} is not a list of placements: {FORMS}")
    return tuple([p if isinstance(p, Placement) else _parse_entry(p) for p in placements])


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Placement, ...]:
    bare = text.strip().removeprefix("[").removesuffix("]")
    # A comma inside Shard(0, split_factor=2) does not end the entry. The bound keeps time linear.
    return tuple(_parse_entry(entry) for entry in re.split(r",(?![^()]{0,100}\))", bare))


def _parse_entry(entry: object) -> Placement:
    text = "".join(entry.lower().split()) if isinstance(entry, str) else ""
    if text in ("r", "replicate", "replicate()"):
        return R
    if found := _SHARD.fullmatch(text) or _SHARD_CALL.fullmatch(text):
        axis, factor, order = found.groups()
        return Shard(int(axis), int(factor or 1), None if order is None else int(order))
    if found := _PARTIAL.fullmatch(text):
        try:
            return Partial(found[1] or found[2] or "sum")
        except LayoutError:
            pass
    raise LayoutError(f"cannot read the placement {entry!r}: {FORMS}")
