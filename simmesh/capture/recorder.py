"""Dump one training step of another stack, for `simmesh check`."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from simmesh.capture.frameworks import current_rank, snapshot, watch_layers
from simmesh.formats.safetensors import write_safetensors
from simmesh.formats.stored import Array, Claim
from simmesh.layout import PlacementsLike, as_placements
from simmesh.tensor.nested import named_leaves

__all__ = ["Recorder"]


class Recorder:
    """Copies tensors as a step runs, in that order, with their placements where they have any.

        recorder = Recorder(model)   # a torch.nn.Module or a paddle.nn.Layer, once it is sharded
        ...                          # forward, backward, and the reduction of the gradients
        recorder.save("dump/ranks/rank{rank}.safetensors", loss=loss)

    That holds the parameters, `<layer>.out` for each layer, `loss`, and `grad.<parameter>`. `only`
    limits what is taken from the model to names that match these globs. Without a model, `add`
    takes JAX, NumPy or any of the above's tensors.
    """

    def __init__(self, model: Any = None, only: str | Iterable[str] = "*") -> None:
        self._model, self._only = model, [only] if isinstance(only, str) else list(only)
        self._values: dict[str, Array | dict[int, Array]] = {}
        self._claims: dict[str, Claim] = {}
        self._routes: dict[str, str] = {}
        self._calls: Counter[str] = Counter()  # by layer, in the order of their first return
        self._hooks = [] if model is None else list(watch_layers(model, self._layer_returned))
        for name, parameter in self._parameters():
            self._add_if_wanted(name, parameter)

    def add(self, name: str, value: Any, placements: PlacementsLike | None = None) -> None:
        """Record a tensor, or nested dicts and lists of them, as it is now.

        Give `placements`, one for each dim of the whole mesh, for a local tensor that is Partial
        or interleaved: those are never inferred.
        """
        claim = (
            None if placements is None else Claim(tuple(map(repr, as_placements(placements))), ())
        )
        taken = [self._take(key, leaf, claim) for key, leaf in named_leaves(value, name)]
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
        path = os.fspath(path)
        files = self._files(path, rank, pending=tensors)
        for name, value in tensors.items():
            self.add(name, value)
        self._finish()
        if not self._values:
            raise ValueError("nothing was recorded: check `only`, or call add(name, tensor)")
        for number, file in files.items():
            values = {
                name: value[number] if isinstance(value, dict) else value
                for name, value in self._values.items()
                if not isinstance(value, dict) or number in value
            }
            claims = {name: claim for name, claim in self._claims.items() if name in values}
            write_safetensors(file, values, claims, self._routes)

    def _files(self, path: str, rank: int | None, pending: Mapping[str, Any]) -> dict[int, str]:
        snapshots = [snapshot(leaf) for _, leaf in named_leaves(pending)]
        values = [*self._values.values(), *(taken[0] for taken in snapshots if taken)]
        devices = sorted({rank for value in values if isinstance(value, dict) for rank in value})
        if "{rank}" not in path:
            if devices:
                raise ValueError(f"the arrays are on several devices: put {{rank}} in {path!r}")
            return {0: path}
        rank = current_rank() if rank is None else rank
        ranks = devices or ([] if rank is None else [rank])
        if not ranks:
            raise ValueError(f"cannot tell this process's rank for {path!r}: pass rank=...")
        return {rank: path.replace("{rank}", str(rank)) for rank in ranks}

    def _finish(self) -> None:
        """Gradients are read last, after any all-reduce, and listed as backward reaches them."""
        for hook in self._hooks:
            hook.remove()
        place = {layer: index for index, layer in enumerate(self._calls)}
        forward = sorted(self._parameters(), key=lambda p: place.get(p[0].rpartition(".")[0], -1))
        for name, parameter in reversed(forward):
            # Megatron and Paddle's mixed precision keep a float32 gradient beside the parameter.
            gradient = getattr(parameter, "main_grad", None)
            self._add_if_wanted(f"grad.{name}", parameter.grad if gradient is None else gradient)
        self._model, self._hooks = None, []

    def _parameters(self) -> list[tuple[str, Any]]:
        return [] if self._model is None else list(self._model.named_parameters())

    def _layer_returned(self, name: str, output: Any) -> None:
        self._calls[name] += 1
        again = "" if self._calls[name] == 1 else f"#{self._calls[name]}"
        self._add_if_wanted(f"{name}.out{again}".removeprefix("."), output)

    def _add_if_wanted(self, name: str, value: Any) -> None:
        for key, leaf in named_leaves(value, name):
            if any(fnmatchcase(key, glob) for glob in self._only):
                self._take(key, leaf)

    def _take(self, name: str, value: Any, claim: Claim | None = None) -> bool:
        taken = snapshot(value)
        if taken is None:
            return False
        if name in self._values:
            raise ValueError(f"{name!r} is already recorded: give each tensor a name of its own")
        self._values[name] = taken[0]
        if known := claim or taken[1]:
            self._claims[name] = known
        return True
