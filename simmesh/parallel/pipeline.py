"""Pipeline stages: consecutive layers live on one sub-mesh, and activations are sent onwards."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from simmesh.layout import ProcessMesh
from simmesh.nn import Layer
from simmesh.nn.layer import frames
from simmesh.parallel.plan import layout_on, map_tensors, matching, moved_to, nearest, put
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
    dim = mesh.dim("pp")
    stages, cuts = mesh.sub_meshes(dim), _cuts(model, split_spec, mesh.shape[dim])
    keys = [global_spec] if isinstance(global_spec, str) else global_spec
    everywhere = {name for key in keys for name, _, _ in matching(model, key)}
    homes: dict[Tensor, ProcessMesh] = {}
    stage = 0
    for name, layer in _units("", model, {*cuts, *everywhere}):
        points = cuts.get(name, []) if len(stages) > 1 else []
        stage += SplitPoint.BEGINNING in points
        if name not in everywhere:
            _settle_on(stages[stage], dim, layer, homes)
        stage += SplitPoint.END in points


def _cuts(model: Layer, spec: SplitSpec, n_stage: int) -> dict[str, list[SplitPoint]]:
    cuts: dict[str, list[SplitPoint]] = {}
    if isinstance(spec, Mapping):
        for key, point in spec.items():
            if not isinstance(point, SplitPoint):
                raise ValueError(f"split_spec[{key!r}] is {point!r}, not an sm.SplitPoint")
            for name, _, _ in matching(model, key):
                cuts.setdefault(name, []).append(point)
        # On one rank the same spec must do, so there its cuts are left unmade.
        if n_stage not in (1, found := sum(map(len, cuts.values())) + 1):
            raise ValueError(f"split_spec makes {found} stages, but the mesh has pp={n_stage}")
        return cuts
    names, blocks = [name for name, _ in model.named_sublayers()], []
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
    blocks.sort(key=names.index)
    cuts = {name: [] for name in blocks}
    for stage in range(1, n_stage):
        cuts[blocks[stage * each + min(stage, extra) - 1]].append(SplitPoint.END)
    return cuts


def _units(name: str, layer: Layer, named: set[str]) -> Iterator[tuple[str, Layer]]:
    """The largest layers that lie within one stage."""
    spans = not name or any(other.startswith(f"{name}.") for other in named)
    if spans or (name not in named and not _is_callable(layer)):
        for key, child in layer.named_children():
            yield from _units(dotted(name, key), child, named)
    else:
        yield name, layer


def _is_callable(layer: Layer) -> bool:
    return type(layer).forward is not Layer.forward


def _settle_on(stage: ProcessMesh, dim: int, unit: Layer, homes: dict[Tensor, ProcessMesh]) -> None:
    def arrive(x: Tensor) -> Tensor:
        if x.process_mesh is None or x.process_mesh == stage:
            return x
        return move(x, moved_to(x.layout_in_use or x.value.layout, stage, dim))

    def receive(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return map_tensors(arrive, (args, kwargs))

    def borrow(name: str, layer: Layer, args: tuple[Any, ...]) -> None:
        """A tied weight lives on the first stage that uses it. Its gradient is sent back there."""
        weight = getattr(layer, name)
        frames[-1].on_exit.append(partial(setattr, layer, name, weight))
        setattr(layer, name, arrive(weight))

    for _, layer in _units("unit", unit, set()):
        layer.register_forward_pre_hook(receive, with_kwargs=True)
    for layer in unit.sublayers(include_self=True):
        for name, tensor in layer.own_tensors():
            if not tensor.requires_grad and tensor.process_mesh is None:
                continue  # a constant works on any mesh
            if homes.setdefault(tensor, stage) == stage:
                put(tensor, moved_to(layout_on(tensor, stage), stage, dim))
            else:
                layer.register_forward_pre_hook(partial(borrow, name))
