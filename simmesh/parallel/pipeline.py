"""Pipeline stages: consecutive layers live on one sub-mesh, and activations are sent onwards."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from simmesh.layout import ProcessMesh
from simmesh.nn import Layer
from simmesh.parallel.keys import LayerIndex, nearest
from simmesh.parallel.plan import layout_on, map_tensors, moved_to, put
from simmesh.tensor import context
from simmesh.tensor.dispatch import Op
from simmesh.tensor.nested import dotted
from simmesh.tensor.placing import move
from simmesh.tensor.tensor import Tensor


class SplitPoint(enum.Enum):
    """Whether a new stage starts before the named layer, or after it."""

    BEGINNING = 0
    END = 1


SplitSpec = str | Sequence[str] | Mapping[str, SplitPoint]


def split_into_stages(
    model: Layer, mesh: ProcessMesh, split_spec: SplitSpec, global_spec: str | Sequence[str] = ()
) -> None:
    """Give each layer a stage, in the order of the model's attributes."""
    dim, layers = mesh.dim("pp"), LayerIndex(model)
    stages, cuts = mesh.sub_meshes(dim), _cuts(layers, split_spec, mesh.shape[dim])
    keys = [global_spec] if isinstance(global_spec, str) else global_spec
    everywhere = {name for key in keys for name, _, _ in layers.matching(key)}
    pipeline, stage = _Pipeline(mesh, dim), 0
    model.register_forward_pre_hook(pipeline.enter)
    named = {*cuts, *everywhere}
    spanning = {"", *(name[: dot.start()] for name in named for dot in re.finditer(r"\.", name))}
    for name, layer in _units("", model, named, spanning):
        points = cuts.get(name, []) if len(stages) > 1 else []
        stage += SplitPoint.BEGINNING in points
        if name not in everywhere:
            pipeline.settle(layer, stages[stage])
        stage += SplitPoint.END in points


def _cuts(layers: LayerIndex, spec: SplitSpec, n_stage: int) -> dict[str, list[SplitPoint]]:
    cuts: dict[str, list[SplitPoint]] = {}
    if isinstance(spec, Mapping):
        for key, point in spec.items():
            if not isinstance(point, SplitPoint):
                raise ValueError(f"split_spec[{key!r}] is {point!r}, not an sm.SplitPoint")
            for name, _, _ in layers.matching(key):
                cuts.setdefault(name, []).append(point)
        # On one rank the same spec must do, so there its cuts are left unmade.
        if n_stage not in (1, found := sum(map(len, cuts.values())) + 1):
            raise ValueError(f"split_spec makes {found} stages, but the mesh has pp={n_stage}")
        return cuts
    names, blocks = [name for name, _ in layers.layers[1:]], []
    for prefix in [spec] if isinstance(spec, str) else spec:
        pattern = re.escape(dotted(prefix, "")) + r"\d+"
        numbered = [name for name in names if re.fullmatch(pattern, name)]
        if not numbered:
            raise ValueError(
                f"split_spec {prefix!r} has no numbered layers. {nearest(prefix, names)}"
            )
        blocks += numbered
    if len(blocks) < n_stage:
        raise ValueError(
            f"{len(blocks)} layers cannot fill pp={n_stage}: use pp={len(blocks)} or less"
        )
    each, extra = divmod(len(blocks), n_stage)
    blocks.sort(key={name: place for place, name in enumerate(names)}.__getitem__)
    cuts = {name: [] for name in blocks}
    for stage in range(1, n_stage):
        cuts[blocks[stage * each + min(stage, extra) - 1]].append(SplitPoint.END)
    return cuts


def _units(
    name: str, layer: Layer, named: set[str], spanning: set[str]
) -> Iterator[tuple[str, Layer]]:
    """The largest layers that lie within one stage. Those in `spanning` hold a `named` one."""
    if name in spanning or (name not in named and not _is_callable(layer)):
        for key, child in layer.named_children():
            yield from _units(dotted(name, key), child, named, spanning)
    else:
        yield name, layer


def _is_callable(layer: Layer) -> bool:
    return type(layer).forward is not Layer.forward


class _Pipeline:
    def __init__(self, mesh: ProcessMesh, dim: int) -> None:
        self.dim, self.settled = dim, set[Tensor]()
        # The whole mesh comes before every stage, since each has a copy of what is on it.
        self.order = {mesh: -1} | {stage: n for n, stage in enumerate(mesh.sub_meshes(dim))}

    def settle(self, unit: Layer, stage: ProcessMesh) -> None:
        """Put a layer on a stage. A tied weight stays on the first stage that has it."""

        def receive(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.enter(layer, args)
            return map_tensors(partial(self.send, stage), (args, kwargs))

        for _, layer in _units("unit", unit, set(), set()):
            layer.register_forward_pre_hook(receive, with_kwargs=True)
        for tensor in unit.named_tensors().values():
            # A constant without a mesh works on any.
            if tensor not in self.settled and (tensor.is_parameter or tensor.process_mesh):
                self.settled.add(tensor)
                put(tensor, moved_to(layout_on(tensor, stage), stage, self.dim))

    def send(self, stage: ProcessMesh, x: Tensor) -> Tensor:
        if x.process_mesh is None or x.process_mesh == stage:
            return x
        return move(x, moved_to(x.layout, stage, self.dim))

    def enter(self, layer: Layer, args: tuple[Any, ...]) -> None:
        context.intercept(self.meet)

    def meet(self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
        """An op runs on its latest operand's stage: so a residual or a tied weight is sent on."""
        meshes = {x.process_mesh for x in operands if x.process_mesh}
        if len(meshes) > 1 and meshes <= self.order.keys():
            stage = max(meshes, key=self.order.__getitem__)
            operands = tuple(self.send(stage, x) for x in operands)
        return op(*operands, **settings)
