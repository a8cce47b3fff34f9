"""Dump one training step of another stack, for `simmesh check`."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from simmesh.capture.frameworks import (
    Unsupported,
    current_rank,
    is_a,
    is_tensor,
    needs_gradient,
    recomputing,
    snapshot,
)
from simmesh.capture.layers import inputs_of, is_layer, leaves, named_layers
from simmesh.capture.source import user_line
from simmesh.capture.weights import Weight, weights_of
from simmesh.formats.recording import difference, numbered
from simmesh.formats.safetensors import write_safetensors
from simmesh.formats.stored import Array, Claim, Origin
from simmesh.layout import PlacementsLike, as_placements
from simmesh.tensor.nested import dotted

__all__ = ["Recorder"]

_YIELDING = ("input", "buffer")  # what the user adds under the same name takes their place


class Recorder:
    """Copies tensors as a step runs, in that order, with their placements where they have any.

    model: a torch.nn.Module or a paddle.nn.Layer, once it is sharded and wrapped. Its parameters,
        buffers and `input.*` are recorded, `<layer>.out` for each layer, and at `save` each
        `grad.<parameter>` and `update.<buffer>`. Without a model, `add` takes tensors of PyTorch,
        Paddle, JAX or NumPy.
    only: limits what is taken from the model to names that match these globs.

    >>> x = np.arange(6.0).reshape(2, 3)
    >>> sm.Recorder().save("reference.safetensors", x=x)
    >>> for rank in range(2):
    ...     recorder = sm.Recorder()
    ...     recorder.add("x", x[rank : rank + 1])
    ...     recorder.save("ranks/rank{rank}.safetensors", rank)
    >>> sm.check("reference.safetensors", "ranks", "dp=2").ok
    True
    """

    def __init__(self, model: Any = None, only: str | Iterable[str] = "*") -> None:
        self._only = [only] if isinstance(only, str) else list(only)
        self._values: dict[str, Array | dict[int, Array]] = {}
        self._claims: dict[str, Claim] = {}
        self._origins: dict[str, Origin] = {}
        self._routes: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._calls: Counter[str] = Counter()  # by layer, in the order of their first return
        self._sources: dict[str, str | None] = {}  # where each layer is first called
        self._weights: list[Weight] = []
        self._backward_ran = False
        self._watching = ExitStack()
        if model is not None:
            self._watch(model)

    def add(self, name: str, value: Any, placements: PlacementsLike | None = None) -> None:
        """Record a tensor, or nested dicts, lists and dataclasses of them, as it is now.

        Give `placements`, one for each dim of the whole mesh, for a local tensor that is Partial
        or interleaved: those are never inferred.
        """
        claim = (
            None if placements is None else Claim(tuple(map(repr, as_placements(placements))), ())
        )
        taken = [self._take(key, leaf, claim=claim) for key, leaf in leaves(value, name)]
        if not any(taken) and not hasattr(value, "shape"):
            raise ValueError(f"cannot record {name!r}: {type(value).__name__} holds no tensor")

    def add_routing(self, name: str, ids: Any, scores: Any) -> None:
        """Record a router's scores and its top-k ids, so that a flipped tie is told from a bug."""
        self.add(f"{name}.scores", scores)
        self.add(f"{name}.ids", ids)
        self._routes[f"{name}.ids"] = f"{name}.scores"

    def save(self, path: str | os.PathLike[str], rank: int | None = None, **tensors: Any) -> None:
        """Add these tensors and the model's gradients, stop watching, and write the file.

        `{rank}` in the path stands for `rank`, by default this process's. JAX's sharded arrays go
        into one file for each of this process's devices.
        """
        numbers = self._device_numbers(tensors)
        files = self._files(os.fspath(path), rank, numbers)
        for name, value in tensors.items():
            self.add(name, value)
        if "loss" in tensors and "loss" in self._values and "loss" not in self._claims:
            self._origins["loss"] = Origin("loss", source=user_line())
        self._finish()
        if not self._values:
            raise ValueError("nothing was recorded: check `only`, or call add(name, tensor)")
        claims = {
            name: replace(claim, ranks=tuple(numbers[device] for device in claim.ranks or ()))
            if isinstance(self._values[name], dict) and claim.ranks
            else claim
            for name, claim in self._claims.items()
        }
        for device, file in files.items():
            values = {
                name: value[device] if isinstance(value, dict) else value
                for name, value in self._values.items()
                if not isinstance(value, dict) or device in value
            }
            own = {name: claim for name, claim in claims.items() if name in values}
            write_safetensors(file, values, own, self._routes, self._origins, self._skipped)

    def _watch(self, model: Any) -> None:
        if not is_layer(model):
            raise ValueError(
                f"cannot hook into a {type(model).__name__}: give a torch.nn.Module or a "
                "paddle.nn.Layer, or give no model and call add(name, array)"
            )
        layers = named_layers(model)
        outermost = dict(reversed(layers))  # a wrapper speaks for the layer in it
        if is_a(model, "torch.nn", "Module"):
            hooks = [model.register_forward_pre_hook(self._called, prepend=True, with_kwargs=True)]
            for name, layer in outermost.items():
                hooks.append(layer.register_forward_hook(partial(self._returned, name)))
            if "torch._dynamo" in sys.modules:  # our hooks would break a compiled model's graph
                self._watching.enter_context(
                    sys.modules["torch"].compiler.set_stance("force_eager")
                )
        else:
            hooks = [model.register_forward_pre_hook(self._called, with_kwargs=True)]
            for name, layer in outermost.items():
                hooks.append(layer.register_forward_post_hook(partial(self._returned, name)))
        for hook in hooks:
            self._watching.callback(hook.remove)
        self._weights = weights_of(layers)
        for weight in self._weights:
            self._take_if_wanted(weight.name, weight.value(), Origin(weight.role))

    def _called(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not recomputing():
            stem, origin = numbered("input", self._calls[""] + 1), Origin("input")
            for key, tensor in inputs_of(args, kwargs):
                self._take_if_wanted(f"{stem}.{key}", tensor, replace(origin, source=user_line()))

    def _returned(self, name: str, layer: Any, inputs: Any, output: Any) -> None:
        if recomputing():
            return
        self._calls[name] += 1
        origin = Origin("activation", source=user_line())
        self._sources.setdefault(name, origin.source)
        for key, leaf in leaves(output, numbered(dotted(name, "out"), self._calls[name])):
            self._take_if_wanted(key, leaf, origin)
            if is_tensor(leaf) and needs_gradient(leaf) and not leaf.is_leaf:
                leaf.register_hook(self._reached)

    def _reached(self, gradient: Any) -> None:
        self._backward_ran = True

    def _finish(self) -> None:
        """Gradients are read last, after any all-reduce, and listed as backward reaches them."""
        self._watching.close()
        place = {layer: index for index, layer in enumerate(self._calls)}
        forward = sorted(self._weights, key=lambda weight: place.get(weight.layer, -1))
        wanted = [w for w in forward if w.role == "parameter" and self._wanted(f"grad.{w.name}")]
        found = False
        for weight in reversed(wanted):
            if gradient := weight.gradient():
                origin = Origin("gradient", weight.name, 0, self._sources.get(weight.layer))
                self._take(f"grad.{weight.name}", gradient[0], replace(origin, start=gradient[1]))
                found = True
        if self._backward_ran and wanted and not found and self._has_no_gradient():
            raise ValueError(
                "a backward pass ran, but no parameter has a gradient now. Call save() before "
                "optimizer.zero_grad(), and before DeepSpeed's engine.step()"
            )
        for weight in forward:
            if origin_now := self._origins.get(weight.name):
                source = self._sources.get(weight.layer)
                self._origins[weight.name] = replace(origin_now, source=source)
            if weight.role == "buffer":
                self._take_update(weight)
        self._weights = []

    def _has_no_gradient(self) -> bool:
        """Though some parameter needs one. `only` may have asked for frozen ones alone."""
        trained = [w for w in self._weights if any(map(needs_gradient, w.handles))]
        return bool(trained) and not any(weight.gradient() for weight in trained)

    def _take_update(self, buffer: Weight) -> None:
        name, before = f"update.{buffer.name}", self._values.get(buffer.name)
        origin = Origin("update", buffer.name, 0, self._sources.get(buffer.layer))
        if before is not None:
            self._take_if_wanted(name, buffer.value(), origin)
            if (after := self._values.get(name)) is not None:
                assert not isinstance(before, dict) and not isinstance(after, dict)
                self._values[name] = difference(after, before)

    def _device_numbers(self, pending: dict[str, Any]) -> dict[int, int]:
        """A rank for each JAX device: its place in a mesh that has them all, or else by its id."""
        held = [(self._values[name], claim) for name, claim in self._claims.items()]
        meshes = [claim.ranks for value, claim in held if isinstance(value, dict) and claim.ranks]
        for _, leaf in leaves(pending):
            mesh = getattr(leaf.sharding, "mesh", None) if is_a(leaf, "jax", "Array") else None
            if mesh is not None and mesh.size > 1:
                meshes.append(tuple(device.id for device in mesh.devices.flat))
        devices = sorted({device for mesh in meshes for device in mesh})
        order = next((mesh for mesh in meshes if len(mesh) == len(devices)), devices)
        return {device: rank for rank, device in enumerate(order)}

    def _files(self, path: str, rank: int | None, numbers: dict[int, int]) -> dict[int, str]:
        if "{rank}" not in path:
            if numbers:
                raise ValueError(f"the arrays are on several devices: put {{rank}} in {path!r}")
            return {0: path}
        if numbers:
            own = {device.id for device in sys.modules["jax"].local_devices()}
            return {d: path.replace("{rank}", str(n)) for d, n in numbers.items() if d in own}
        rank = current_rank() if rank is None else rank
        if rank is None:
            raise ValueError(f"cannot tell this process's rank for {path!r}: pass rank=...")
        return {rank: path.replace("{rank}", str(rank))}

    def _wanted(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self._only)

    def _take_if_wanted(self, name: str, value: Any, origin: Origin) -> None:
        if self._wanted(name):
            self._take(name, value, origin)

    def _take(
        self, name: str, value: Any, origin: Origin | None = None, claim: Claim | None = None
    ) -> bool:
        try:
            taken = snapshot(value)
        except Unsupported as reason:
            self._skipped[name] = str(reason)
            return True
        if taken is None:
            return False
        if origin is None and name in self._origins and self._origins[name].role in _YIELDING:
            del self._values[name], self._origins[name]
            self._claims.pop(name, None)
        if name in self._values:
            if origin and origin.role in _YIELDING:
                return True
            raise ValueError(f"{name!r} is already recorded: give each tensor a name of its own")
        self._values[name] = taken[0]
        if known := claim or taken[1]:
            self._claims[name] = known
        if origin:
            self._origins[name] = origin
        return True
