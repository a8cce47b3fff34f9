"""Find the models of a running script, and name their layers."""

import gc
from typing import Any

from simmesh.capture.layers import named_layers
from simmesh.capture.weights import Weight, weights_of


class Models:
    """Layers are named from the outermost layer that holds them, whether or not that is called."""

    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}
        self._layers: dict[int, tuple[str, Any]] = {}  # holding the layer keeps its id unique
        self._roots = 0

    def name(self, layer: Any) -> str | None:
        return self._layers[id(layer)][0] if id(layer) in self._layers else None

    def meet(self, layer: Any, base: type) -> str | None:
        """The name of a layer that the script calls. A loss or a transform has none."""
        if id(layer) not in self._layers and next(iter(layer.parameters()), None) is not None:
            self._add(_outermost(layer, base))
        return self.name(layer)

    def under(self, layer: Any) -> list[Weight]:
        """The weights of this layer and of those in it."""
        names = {self.name(each) for _, each in named_layers(layer)}
        return [weight for weight in self.weights.values() if weight.layer in names]

    def _add(self, root: Any) -> None:
        layers = named_layers(root)
        weights = weights_of(layers)
        known = {id(handle) for weight in self.weights.values() for handle in weight.handles}
        new = [w for w in weights if w.role == "parameter" and id(w.handles[-1]) not in known]
        self._roots += 1
        if any(weight.name in self.weights for weight in new):  # a second model, or stage
            layers = named_layers(root, f"model{self._roots}")
            weights = weights_of(layers)
        for name, layer in layers:
            self._layers.setdefault(id(layer), (name, layer))
        for weight in weights:
            if not weight.handles or id(weight.handles[-1]) not in known:
                self.weights.setdefault(weight.name, weight)


def _outermost(layer: Any, base: type) -> Any:
    """Layers do not know their parents, so all that are alive are asked for their children."""
    gc.collect()
    parents: dict[int, Any] = {}
    for each in gc.get_objects():
        if issubclass(type(each), base):
            fields = vars(each)
            for child in (fields.get("_modules") or fields.get("_sub_layers") or {}).values():
                parents.setdefault(id(child), each)
    while id(layer) in parents:
        layer = parents.pop(id(layer))
    return layer
