"""Layers that hold other layers, which are named by their index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from simmesh.nn.layer import Layer


class LayerList(Layer):
    """A list of `sublayers`, named 0, 1 and so on. It has no `forward` of its own."""

    def __init__(self, sublayers: Iterable[Layer] = ()) -> None:
        self._layers: list[Layer] = []
        self.extend(sublayers)

    def append(self, sublayer: Layer) -> None:
        if not isinstance(sublayer, Layer):
            raise ValueError(f"{type(self).__name__} holds layers, not {sublayer!r}")
        self._layers.append(sublayer)

    def extend(self, sublayers: Iterable[Layer]) -> None:
        for sublayer in sublayers:
            self.append(sublayer)

    def members(self) -> Iterator[tuple[str, Any]]:
        return ((name.removeprefix("_layers."), member) for name, member in super().members())

    def __getitem__(self, index: int | slice) -> Any:
        return self._layers[index]

    def __setitem__(self, index: int, sublayer: Layer) -> None:
        self._layers[index] = sublayer

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class Sequential(LayerList):
    """Calls its `layers` one after another."""

    def __init__(self, *layers: Layer) -> None:
        super().__init__(layers)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
