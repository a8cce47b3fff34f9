"""What simmesh notes about the tensors of a dump, as JSON in a safetensors file's metadata."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar, get_args

from simmesh.formats.limits import parse_json
from simmesh.formats.stored import Claim, DumpError, Origin, Role, checked_shape, checked_text
from simmesh.layout import as_placements
from simmesh.layout.mesh import MAX_RANKS

FORMAT = 2
_ROLES = get_args(Role)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Notes:
    """Format 1 has `order`, `claims` and `routes`. Format 2 adds the rest."""

    order: Sequence[str] | None = None  # other writers sort the header, and so lose it
    claims: Mapping[str, Claim] = field(default_factory=dict)
    routes: Mapping[str, str] = field(default_factory=dict)
    origins: Mapping[str, Origin] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    complex128: Sequence[str] = ()  # stored as pairs of float64: safetensors has no such dtype
    layout_checksum: int | None = None  # in a file of `write_dump`: its layout file's CRC-32

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self)}, default=_fields)


def _fields(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return {key: item for key, item in asdict(value).items() if item is not None}


def parse_notes(text: Any, size: int) -> Notes:
    """The notes of a file of `size` bytes, once every field is seen to be what it should."""
    part = "notes"
    try:
        notes = parse_json(checked_text(text), size)
        part, version = "format", notes.get("format", FORMAT)
        _require(type(version) is int and version > 0, "a format is a number from 1 on")
        if version > FORMAT:
            raise DumpError(
                f"it has dump format {version} and this simmesh reads up to {FORMAT}: "
                "upgrade simmesh"
            )
        fields = {}
        for part, parse in _PARSERS.items():
            if notes.get(part) is not None:
                fields[part] = parse(notes[part])
        return Notes(**fields)
    except DumpError:
        raise
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise DumpError(
            f"the {part} in its simmesh metadata cannot be read ({error!s:.200}). Record it again."
        ) from None


def checked_claim(claim: Claim) -> Claim:
    """The claim, if its parts fit together. Raises ValueError or TypeError if not."""
    dims, size = len(claim.mesh_shape), math.prod(claim.mesh_shape)
    placements = _texts(claim.placements)
    _require(len(placements) <= 32 and dims in (0, len(placements)), "a placement for each dim")
    as_placements(placements)
    _require(0 < size <= MAX_RANKS, f"a mesh has 1 to {MAX_RANKS:,} ranks")
    if claim.dim_names not in (None, ()):
        names = {name for name in claim.dim_names or () if isinstance(name, str | int)}
        _require(len(names) == len(claim.dim_names or ()) == dims, "a name for each mesh dim")
    if claim.ranks is not None:
        _require(all(map(_is_count, claim.ranks)), "a rank is a number from 0 on")
        _require(len(set(claim.ranks)) == len(claim.ranks) == size, "a rank for each position")
    if claim.norm is not None:
        _require(type(claim.norm) in (int, float) and 0 < claim.norm < 1e3, "a p-norm's p")
    return claim


def _claim(fields: dict[str, Any]) -> Claim:
    tuples: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()
    }
    claim = Claim(**tuples)
    checked_shape(claim.mesh_shape)
    return checked_claim(claim)


def _origin(fields: dict[str, Any]) -> Origin:
    origin = Origin(**fields)
    _require(origin.role in _ROLES, f"a role is one of {', '.join(_ROLES)}")
    _texts([text for text in (origin.of, origin.source) if text is not None])
    _require(_is_count(origin.step), "a step is a number from 0 on")
    _require(origin.start is None or _is_count(origin.start), "a start is a number from 0 on")
    return origin


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _texts(values: object) -> list[str]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"a list was expected, not a {type(values).__name__}")
    return list(map(checked_text, values))


def _table(parse: Callable[[Any], Value]) -> Callable[[Any], dict[str, Value]]:
    return lambda table: {name: parse(value) for name, value in table.items()}


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "order": _texts,
    "claims": _table(_claim),
    "routes": _table(checked_text),
    "origins": _table(_origin),
    "skipped": _table(checked_text),
    "complex128": _texts,
    "layout_checksum": lambda number: number if _is_count(number) else None,
}
