"""layout.toml: the mesh of a dump, and what its author says about its tensors."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from simmesh.formats import DumpError
from simmesh.formats.layout_pieces import Form, read_form
from simmesh.formats.limits import parse_toml
from simmesh.formats.precision import precision_of
from simmesh.layout import Placement, ProcessMesh, as_placements

FORMAT = 2  # which added [pieces], [rename_on], and globs and lists in [rename]
_KEYS = ("format", "mesh", "precision", "tolerance", "ignore")
_TABLES = ("placements", "tolerances", "routes", "rename")
_TABLES_OF_TABLES = ("pieces", "rename_on")

Value = TypeVar("Value")
Renames = dict[str, tuple[str, ...]]  # a prefix on the ranks -> the reference's, several if fused


@dataclass(frozen=True)
class LayoutFile:
    """Keys of `placements`, `pieces` and `tolerances`, and what is in `ignore`, may be globs."""

    mesh: ProcessMesh
    path: Path | None = None
    precision: str | None = None
    tolerance: float | None = None
    ignore: tuple[str, ...] = ()
    placements: dict[str, tuple[Placement, ...]] = field(default_factory=dict)
    tolerances: dict[str, float] = field(default_factory=dict)
    routes: dict[str, str] = field(default_factory=dict)  # expert ids -> router scores
    rename: Renames = field(default_factory=dict)
    rename_on: dict[int, Renames] = field(default_factory=dict)  # by rank, and before `rename`
    pieces: dict[str, Form] = field(default_factory=dict)

    def require_matches(self, names: Collection[str]) -> None:
        """A pattern that matches nothing is a typo, and would leave a tensor undeclared."""
        routes = [*self.routes, *self.routes.values()]
        for pattern in [*self.placements, *self.pieces, *self.tolerances, *self.ignore, *routes]:
            if pattern not in names and not any(fnmatchcase(name, pattern) for name in names):
                from difflib import get_close_matches

                near = get_close_matches(pattern, names, 1)
                hint = f"Did you mean {near[0]!r}?" if near else "Correct it or remove it."
                where = f"{self.path}: " if self.path else ""
                raise DumpError(f"{where}the pattern {pattern!r} matches no tensor. {hint}")


def lookup(table: Mapping[str, Value], name: str) -> Value | None:
    """The entry of that name, or else of the longest glob that matches it."""
    if name in table:
        return table[name]
    globs = [pattern for pattern in table if _is_glob(pattern) and fnmatchcase(name, pattern)]
    return table[max(globs, key=lambda glob: len(glob.replace("*", "")))] if globs else None


def _is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def read_layout_file(path: str | os.PathLike[str]) -> LayoutFile:
    path = Path(path)
    if not path.is_file():
        raise DumpError(f"{path}: no such layout file")
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        # splitlines takes every system's line ends; editors and chats add no-break spaces.
        document = parse_toml("\n".join(text.replace("\xa0", " ").splitlines()))
    except ValueError as error:
        raise DumpError(
            f"{path}: not a TOML file in UTF-8: {error}. Lines look like "
            'mesh = "dp=2,tp=3" and, under [placements], "layers.*.out" = "S0,R".'
        ) from None
    try:
        return _interpret(path, {key.strip().lower(): value for key, value in document.items()})
    except ValueError as error:
        raise DumpError(f"{path}: {error}") from None


def _interpret(path: Path, document: dict[str, Any]) -> LayoutFile:
    version = document.get("format", FORMAT)
    if type(version) is not int:
        raise ValueError(f"its format is {version!r}: write a number, as in format = {FORMAT}")
    if version > FORMAT:
        raise ValueError(
            f"it has format {version!r}; this simmesh reads up to {FORMAT}: upgrade it"
        )
    for key in document.keys() - {*_KEYS, *_TABLES, *_TABLES_OF_TABLES}:
        raise ValueError(
            f"unknown key {key!r}. The keys are {', '.join(_KEYS)}, and the tables are "
            f"{', '.join(_TABLES + _TABLES_OF_TABLES)}. Tensors go under [placements]."
        )
    if "mesh" not in document:
        raise ValueError('it has no mesh: put a line like mesh = "dp=2,tp=3" above every [table]')
    mesh = _mesh(document["mesh"])
    tables = {key: dict(_flatten(key, document.get(key, {}))) for key in _TABLES}
    ignore, precision = document.get("ignore", []), document.get("precision")
    return LayoutFile(
        mesh,
        path,
        precision=None if precision is None else precision_of(str(precision).strip()).name,
        tolerance=_tolerance(document["tolerance"]) if "tolerance" in document else None,
        ignore=tuple(map(str, ignore if isinstance(ignore, list) else [ignore])),
        placements={k: _placements(k, v, mesh) for k, v in tables["placements"].items()},
        tolerances={k: _tolerance(v) for k, v in tables["tolerances"].items()},
        routes={k: str(v).strip() for k, v in tables["routes"].items()},
        rename={k: rename_rule(k, v) for k, v in tables["rename"].items()},
        rename_on=_renames_by_rank(document.get("rename_on", {}), mesh),
        pieces={k: _form(k, v, mesh) for k, v in _tables("pieces", document.get("pieces", {}))},
    )


def rename_rule(old: str, new: Any) -> tuple[str, ...]:
    news = tuple(str(each).strip() for each in (new if isinstance(new, list | tuple) else [new]))
    if not news or any(each.count("*") > old.count("*") for each in news):
        raise ValueError(
            f"cannot rename {old!r} to {new!r}: give a name with no more * than it has"
        )
    return news


def _tables(title: str, tables: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        example = '"*.out"' if title == "pieces" else '"2-3"'
        raise ValueError(
            f"{title} has a table for each entry, with a title like [{title}.{example}]"
        )
    return ((key.strip(" "), table) for key, table in tables.items())


def _renames_by_rank(tables: Any, mesh: ProcessMesh) -> dict[int, Renames]:
    found: dict[int, Renames] = {}
    for ranks, table in _tables("rename_on", tables):
        rules = {old: rename_rule(old, new) for old, new in _flatten("rename_on", table)}
        for span in ranks.split(","):
            ends = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", span)
            low, high = (int(ends[1]), int(ends[2] or ends[1])) if ends else (0, -1)
            if low > high or low not in mesh or high not in mesh:
                raise ValueError(
                    f'[rename_on."{ranks}"]: give ranks of {mesh}, like "1" or "0,2-3"'
                )
            for rank in range(low, high + 1):
                found[rank] = found.get(rank, {}) | rules
    return found


def _form(pattern: str, table: dict[str, Any], mesh: ProcessMesh) -> Form:
    table = {key.strip().lower(): value for key, value in table.items()}
    if "placements" not in table:
        raise ValueError(f'[pieces."{pattern}"] has no placements. A name with dots needs quotes.')
    own = _mesh(table["mesh"]) if "mesh" in table else mesh
    if set(own.ranks) != set(mesh.ranks):
        raise ValueError(f"{pattern!r}: its mesh {own} must have the same ranks as {mesh}")
    placements = _placements(pattern, table["placements"], own)
    try:
        return read_form(table, own, placements)
    except ValueError as error:
        raise ValueError(f"{pattern!r}: {error}") from None


def _flatten(title: str, table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted `a.b = 1` as nested tables. We read it as the name "a.b"."""
    if not isinstance(table, dict):
        raise ValueError(f"{title} must be a table: write [{title}] above its entries")
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(title, value, f"{prefix}{key.strip(' ')}.")
        else:
            yield prefix + key.strip(" "), value


def _mesh(value: Any) -> ProcessMesh:
    if isinstance(value, dict):
        value = [f"{name}={size}" for name, size in value.items()]
    return ProcessMesh.parse(",".join(map(str, value)) if isinstance(value, list) else str(value))


def _placements(pattern: str, value: Any, mesh: ProcessMesh) -> tuple[Placement, ...]:
    try:
        placements = as_placements(value)
    except ValueError as error:
        raise ValueError(f"{pattern!r}: {error}") from None
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"{pattern!r} has {len(placements)} placement(s), but the mesh {mesh} has {mesh.ndim} "
            "dim(s): give one for each, with R where nothing is split"
        )
    return placements


def _tolerance(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e300:
        raise ValueError(f"{value!r} is not a tolerance: give a relative error, like 1e-3")
    return float(value)


def format_layout_file(mesh: ProcessMesh, placements: Mapping[str, str]) -> str:
    dims = ",".join(f"{n}={size}" for n, size in zip(mesh.dim_names, mesh.shape, strict=True))
    ranks = "" if mesh.ranks == tuple(range(mesh.size)) else f" {list(mesh.ranks)}"
    # It needs nothing of the later formats, so an older simmesh can read it too.
    lines = ["format = 1", f"mesh = {_quoted(dims + ranks)}", "", "[placements]"]
    lines += [f"{_quoted(name)} = {_quoted(text)}" for name, text in placements.items()]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    """A TOML string in ASCII. JSON's escapes are TOML's, but for surrogate pairs and DEL."""
    escaped = (json.dumps(c)[1:-1] if c < "\x7f" else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(escaped)}"'
