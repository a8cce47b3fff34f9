"""The reference's tensors by shape and by place, for a diagnosis that looks for a second one."""

import math
from bisect import bisect
from collections.abc import Iterator, Mapping

import numpy as np

from simmesh.compare.measure import probes
from simmesh.compare.roles import stem
from simmesh.formats.precision import is_exact
from simmesh.formats.stored import Array, Shape, headers

_GLIMPSE = 256  # values by which a tensor is screened
_NEIGHBOURS = 16  # of each shape, so many on either side are tried


def glimpse_at(shape: Shape) -> tuple[Array, ...]:
    return np.unravel_index(probes(math.prod(shape), _GLIMPSE), shape)


class Catalogue:
    """A look-up takes no longer in a large dump than in a small one."""

    def __init__(self, references: Mapping[str, Array]) -> None:
        self._references, self._names = references, list(references)
        self._places = {name: place for place, name in enumerate(self._names)}
        self._by_shape: dict[Shape, list[int]] = {}
        self._by_stem: dict[tuple[str, Shape], list[str]] = {}
        for name, header in headers(references).items():
            if not is_exact(header.dtype):
                self._by_shape.setdefault(header.shape, []).append(self._places[name])
                self._by_stem.setdefault((stem(name), header.shape), []).append(name)
        self._glimpses: dict[tuple[str, Shape], Array] = {}

    def shapes_within(self, shape: Shape) -> Iterator[Shape]:
        """The shapes that broadcast to this one."""
        for other in self._by_shape:
            pairs = zip(other[::-1], shape[::-1], strict=False)
            if len(other) <= len(shape) and all(a in (1, n) for a, n in pairs):
                yield other

    def near(self, name: str, shape: Shape) -> list[str]:
        """Others of this shape: the same parameter's, then those nearest in the run."""
        here, places = self._places.get(name, len(self._names)), self._by_shape[shape]
        middle = bisect(places, here)
        close = places[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]
        names = [self._names[place] for place in sorted(close, key=lambda at: abs(at - here))]
        kin = self._by_stem.get((stem(name), shape), [])
        return [other for other in dict.fromkeys([*kin, *names]) if other != name]

    def glimpse(self, name: str, shape: Shape) -> Array:
        """A few values of a tensor that is broadcast to `shape`. It is read only once."""
        if (name, shape) not in self._glimpses:
            values = np.broadcast_to(self._references[name], shape)[glimpse_at(shape)]
            self._glimpses[name, shape] = values.astype(np.promote_types(values.dtype, np.float32))
        return self._glimpses[name, shape]
