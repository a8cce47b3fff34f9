"""ProcessMesh: ranks arranged in a grid with named dims."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from simmesh.layout.drawable import Drawable
from simmesh.layout.errors import LayoutError

MAX_RANKS = 65_536

_FORMS = "write name=size for each dim, such as 'dp=2,mp=4', or 'ep=4 [3,1,0,2]' to order the ranks"


class ProcessMesh(Drawable):
    """A grid of distinct ranks. Meshes are equal when shape and ranks are, whatever their names.

    mesh: the ranks, as a nested list or an array.
    dim_names: a name for each dim of the grid; by default d0, d1 and so on.

    A *position* is an index into `ranks`, which lists the grid row by row. Position decides
    which piece of a tensor a rank holds; the rank's number does not.

    >>> mesh = sm.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["dp", "mp"])
    >>> mesh == sm.ProcessMesh.parse("dp=2,mp=3")
    True
    >>> mesh.groups("dp")
    [[0, 3], [1, 4], [2, 5]]
    """

    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    dim_names: tuple[str, ...]

    def __init__(self, mesh: ArrayLike, dim_names: Sequence[str] | None = None) -> None:
        grid = _grid(mesh)
        self._fill(grid.shape, tuple(grid.ravel().tolist()), _names(dim_names, grid.ndim))

    def _fill(self, shape: tuple[int, ...], ranks: tuple[int, ...], names: tuple[str, ...]) -> None:
        self.shape, self.ranks, self.dim_names = shape, ranks, names
        self.ndim, self.size = len(shape), len(ranks)
        self.strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        self._hash = hash((shape, ranks))

    @classmethod
    def parse(cls, text: str) -> ProcessMesh:
        """Read `dp=2,tp=3`: ranks 0 to 5, row by row, unless a list of ranks follows."""
        whole = re.fullmatch(r"([^\[]*)(?:\[([\d,\s]+)\])?\s*", text)
        entries = whole[1].split(",") if whole else [""]
        dims = [re.fullmatch(r"\s*([^\W\d]\w*)\s*=\s*(\d+)\s*", entry) for entry in entries]
        if whole is None or not all(dims):
            raise LayoutError(f"cannot read the mesh {text!r}: {_FORMS}")
        shape = [int(dim[2]) for dim in dims if dim]
        if 0 in shape:
            raise LayoutError(f"the mesh {text!r} has a dim of size 0: sizes start at 1")
        size = _within_limit(math.prod(shape))
        ranks = [int(rank) for rank in re.findall(r"\d+", whole[2])] if whole[2] else range(size)
        if len(ranks) != size:
            raise LayoutError(f"the mesh {text!r} needs {size} ranks but lists {len(ranks)}")
        return cls(np.reshape(ranks, shape), [dim[1] for dim in dims if dim])

    @property
    def mesh(self) -> NDArray[np.int64]:
        """The ranks as an array of the mesh's shape."""
        return np.array(self.ranks, np.int64).reshape(self.shape)

    @property
    def process_ids(self) -> list[int]:
        """Paddle's name for `ranks`."""
        return list(self.ranks)

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each rank's position."""
        return {rank: position for position, rank in enumerate(self.ranks)}

    @cached_property
    def coordinates(self) -> list[tuple[int, ...]]:
        """Each position's index along every dim."""
        return list(product(*map(range, self.shape)))

    def coordinate(self, rank: int) -> tuple[int, ...]:
        """Where `rank` sits along every dim."""
        if rank not in self.positions:
            raise LayoutError(f"rank {rank} is not in the mesh {self}")
        return self.coordinates[self.positions[rank]]

    def dim(self, dim: int | str) -> int:
        """The index of a dim given by name or by index."""
        if isinstance(dim, str):
            if dim in self.dim_names:
                return self.dim_names.index(dim)
        elif isinstance(dim, int | np.integer) and -self.ndim <= dim < self.ndim:
            return int(dim) % self.ndim
        names = ", ".join(self.dim_names)
        raise LayoutError(f"the mesh {self} has no dim {dim!r}: its dims are {names}")

    def get_dim_size(self, dim: int | str) -> int:
        return self.shape[self.dim(dim)]

    def groups(self, dim: int | str) -> list[list[int]]:
        """The sets of ranks that a collective along `dim` joins, each in mesh order."""
        lines = np.moveaxis(self.mesh, self.dim(dim), -1)
        return list(lines.reshape(-1, lines.shape[-1]).tolist())

    def sub_meshes(self, dim: int | str) -> tuple[ProcessMesh, ...]:
        """One mesh for each index along `dim`. Each keeps that dim, at size 1."""
        return _sub_meshes(self, self.dim_names, self.dim(dim))

    def get_mesh_with_dim(self, dim: int | str, index: int) -> ProcessMesh:
        """The sub-mesh at `index` along `dim`."""
        return self[(slice(None),) * self.dim(dim) + (index,)]

    def single(self) -> ProcessMesh:
        """The same dims, each at size 1, on rank 0: where the reference run lives."""
        return ProcessMesh(np.zeros((1,) * self.ndim, int), self.dim_names)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> ProcessMesh:
        """A sub-mesh, cut as an array would be, except that no dim is dropped."""
        keys = key if isinstance(key, tuple) else (key,)
        try:
            self.mesh[keys]
        except IndexError:
            raise LayoutError(f"the index {key!r} is outside the mesh {self}") from None
        kept = tuple(k if isinstance(k, slice) else slice(k, k + 1 or None) for k in keys)
        return ProcessMesh(self.mesh[kept], self.dim_names)

    def __iter__(self) -> Iterator[ProcessMesh]:
        return iter(self.sub_meshes(0))

    def __contains__(self, rank: object) -> bool:
        return rank in self.positions

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcessMesh):
            return NotImplemented
        return self is other or (self.shape == other.shape and self.ranks == other.ranks)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "NO_MESH" if self is NO_MESH else (ProcessMesh, (self.mesh, self.dim_names))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _text(self) -> str:
        dims = ",".join(f"{n}={size}" for n, size in zip(self.dim_names, self.shape, strict=True))
        if self.ranks == tuple(range(self.size)):
            return dims or "no mesh"
        shown = self.ranks if self.size <= 32 else (*self.ranks[:4], "...", self.ranks[-1])
        return f"{dims} [{','.join(map(str, shown))}]"

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"ProcessMesh({self})"


# Where a value without a mesh lives: a grid of no dims, whose one position every process holds.
NO_MESH = ProcessMesh.__new__(ProcessMesh)
NO_MESH._fill((), (0,), ())


def as_mesh(mesh: ProcessMesh | str) -> ProcessMesh:
    """A mesh, or its notation, as a mesh."""
    if isinstance(mesh, ProcessMesh):
        return mesh
    if isinstance(mesh, str):
        return ProcessMesh.parse(mesh)
    raise LayoutError(f"expected a ProcessMesh or text such as 'dp=2,mp=2', not {mesh!r}")


@lru_cache(maxsize=128)
def _sub_meshes(mesh: ProcessMesh, names: tuple[str, ...], dim: int) -> tuple[ProcessMesh, ...]:
    return tuple(ProcessMesh(part, names) for part in np.split(mesh.mesh, mesh.shape[dim], dim))


def _within_limit(size: int) -> int:
    if size > MAX_RANKS:
        raise LayoutError(f"a mesh of {size:,} ranks is past the limit of {MAX_RANKS:,}")
    return size


def _grid(mesh: Any) -> NDArray[np.integer]:
    if isinstance(mesh, str):
        raise LayoutError(f"to read a mesh from text, call ProcessMesh.parse({mesh!r})")
    if isinstance(mesh, range):
        _within_limit(len(mesh))
    try:
        grid = np.asarray(mesh)
    except ValueError:
        raise LayoutError(f"the rows of a mesh must have one length, unlike {mesh}") from None
    if grid.ndim == 0 or _within_limit(grid.size) == 0 or grid.dtype.kind not in "iu":
        raise LayoutError(f"a mesh is a nested list of ranks, such as [[0, 1], [2, 3]], not {mesh}")
    if grid.min() < 0:
        raise LayoutError(f"rank {grid.min()} is negative: ranks start at 0")
    rank, times = Counter(grid.ravel().tolist()).most_common(1)[0]
    if times > 1:
        raise LayoutError(f"duplicate rank {rank} in the mesh {mesh}: list each rank once")
    return grid


def _names(dim_names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    if dim_names is None:
        return tuple(f"d{dim}" for dim in range(ndim))
    names = (dim_names,) if isinstance(dim_names, str) else tuple(dim_names)
    if len(names) != ndim or len(set(names)) != ndim or not all(isinstance(n, str) for n in names):
        raise LayoutError(f"a {ndim}-D mesh needs {ndim} distinct dim names, not {list(names)}")
    return names
