"""Finding the layers that a plan's key names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, combinations

from simmesh.nn import Layer

PARAMETERS = ("weight", "bias")

# A layer's name, the layer, and the one parameter that is meant, if the key names one.
Match = tuple[str, Layer, list[str] | None]


class LayerIndex:
    """A model's layers, filed under the words of their names.

    A model may have a key for each layer. So a key is tried only on the names that contain the
    rarest word that it spells out, such as the 17 of `layers.17.(up|gate)`.
    """

    def __init__(self, model: Layer) -> None:
        self.layers = model.named_sublayers(include_self=True)
        places = defaultdict(list)
        for place, (name, _) in enumerate(self.layers):
            for word in re.findall(r"\w+", name):
                places[word].append(place)
        # A key's word may be a part of a name's: the "." before it also matches a letter.
        self._having: dict[str, list[list[int]]] = defaultdict(list)
        self._count: dict[str, int] = defaultdict(int)
        for word, found in places.items():
            for part in {word[i:j] for i, j in combinations(range(len(word) + 1), 2)}:
                self._having[part].append(found)
                self._count[part] += len(found)

    def matching(self, key: str) -> list[Match]:
        """The layers whose whole name the regular expression covers, or else their parameter."""
        found: list[Match] = [(n, layer, None) for n, layer in self._named(key) if n or not key]
        stem, _, last = key.rpartition(".")
        if not found and last in PARAMETERS:
            owners = self._named(stem.removesuffix("\\"))
            found = [(n, o, [last]) for n, o in owners if getattr(o, last, None) is not None]
        if not found:
            names = [name for name, _ in self.layers]
            raise ValueError(f"the key {key!r} matches no layer. {nearest(key, names)}")
        return found

    def _named(self, key: str) -> list[tuple[str, Layer]]:
        try:
            pattern = re.compile(key)
        except re.error as error:
            raise ValueError(
                f"the key {key!r} is not a regular expression ({error}). Keys are not globs: "
                "write '.*' for any text"
            ) from None
        places: set[int] = set()
        for words in _spelled_out(key):
            if words:
                places.update(chain(*self._having[min(words, key=self._count.__getitem__)]))
            else:
                places.update(range(len(self.layers)))
        return [self.layers[at] for at in sorted(places) if pattern.fullmatch(self.layers[at][0])]


def _spelled_out(key: str) -> list[list[str]]:
    """For each alternative of a regular expression, words that all of its matches contain."""
    if re.search(r"\(\?[^:=!<]|\\N", key):
        return [[]]  # flags and the like change what a letter means
    key = re.sub(r"\\\w+|\\.|\[\^?\]?(\\.|[^\]])*\]", " ", key)  # escapes and sets
    key = re.sub(r"\w?([?*]|\{[\d,]*\})", " ", key)  # what may be absent
    while "(" in key:
        key = re.sub(r"\([^()]*\)", " ", key)
    return [re.findall(r"\w+", alternative) for alternative in key.split("|")]


def nearest(key: str, names: Sequence[str]) -> str:
    from difflib import get_close_matches

    endings = [name for name in names if name.endswith(f".{key}")]
    close = endings[:3] or get_close_matches(key, list(filter(None, names)), n=3, cutoff=0)
    return f"The nearest names are {', '.join(close)}" if close else "The model has no sublayers"
