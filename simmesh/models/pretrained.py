"""Read a Hugging Face folder: its config.json, and its weights if it has any."""

from __future__ import annotations

import math
import os
import re
from functools import cached_property
from pathlib import Path

import numpy as np

from simmesh.comm.reductions import is_float
from simmesh.formats import Stored, read_tensors
from simmesh.models.config_file import read_config, read_json
from simmesh.models.llama import Llama
from simmesh.models.names import EMBEDDING, HEAD, Entry, entries_of
from simmesh.nn.basic import without_first_weights
from simmesh.tensor.distarray import DistArray

_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# A file that is surely meant as weights. Any other tensor file may be a batch or a dump.
_WEIGHTS = re.compile(
    r"(\w+_)?(model|consolidated|weights).*\.(safetensors|bin|pth?|pdparams|h5|msgpack|onnx|npz)"
    r"|.*\.(gguf|distcp)|.*-of-\d+\.safetensors"
)


def load_pretrained(folder: str | os.PathLike[str], dtype: str = "float32") -> Llama:
    """The model of a Hugging Face `folder`, computing in `dtype`.

    docs/models.md lists the families. Whatever is not implemented is refused by name.
    """
    return Checkpoint(Path(folder), dtype).load()


class Checkpoint:
    """A model folder. `notes` says what of it is passed over."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.folder, self.file = folder, read_config(folder / "config.json", dtype)
        self.config, self.as_mixtral = self.file.config, self.file.family.name == "Mixtral"
        self.notes: list[str] = []
        if code := self.file.given.get("auto_map"):
            if not self.file.family.ships_code:
                raise self._refusal("auto_map", code)
            self.notes.append("the model is transformers' own, not the code that auto_map names")
        if unread := self.file.unread:
            self.notes.append(f"as in transformers, these keys have no effect: {', '.join(unread)}")

    def has_weights(self) -> bool:
        names = [path.name for path in self.folder.iterdir()]
        named = self.file.given.get("transformers_weights")
        return bool(named) or any(name in _FILES or _WEIGHTS.fullmatch(name) for name in names)

    def load(self) -> Llama:
        stored = self.stored
        with without_first_weights():
            model = Llama(self.config)
        tensors, entries = model.state_dict(), entries_of(model, stored, self.as_mixtral)
        self._require_fit(entries)
        for name, entry in entries.items():
            pieces = entry.taken_apart(stored[name].load())
            for part, piece in zip(entry.parts, pieces, strict=True):
                array = piece.reshape(tensors[part].shape).astype(tensors[part].dtype, order="C")
                tensors[part].value = DistArray.without_mesh(array)
        return model

    def _refusal(self, key: str, value: object) -> ValueError:
        path = self.folder / "config.json"
        return ValueError(f"{path} has {key}={value!r}, but it is not implemented")

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """The tensors of the files, not yet read."""
        if (quantization := self.file.given.get("quantization_config")) is not None:
            raise self._refusal("quantization_config", quantization)
        found = {k: t for file in self._files() for k, t in read_tensors(file).tensors.items()}
        stored = {name: tensor for name, tensor in found.items() if not self._is_extra(name)}
        if skipped := len(found) - len(stored):
            self.notes.append(
                f"as in transformers, {skipped} tensors of multi-token prediction are left out"
            )
        # Checked before the model is built, since a mistyped size could fill the memory.
        held = sum(math.prod(tensor.shape) for tensor in stored.values())
        if (needed := self.config.count_weights()) > 4 * held + 10**6:
            raise ValueError(
                f"the sizes in {self.folder / 'config.json'} need {needed:,} weights, but its "
                f"files hold only {held:,}"
            )
        return stored

    def _files(self) -> list[Path]:
        named = self.file.given.get("transformers_weights")
        present = [name for name in _FILES if (self.folder / name).is_file()]
        names = [str(named or next(iter(present), _FILES[0]))]
        if names[0].endswith(".json"):
            shards = read_json(self.folder / names[0]).get("weight_map")
            if not isinstance(shards, dict):
                raise ValueError(f"{self.folder / names[0]} must have a weight_map")
            names = sorted(set(map(str, shards.values())))
        for name in names:
            if not (self.folder / name).is_file():
                raise ValueError(f"{self.folder} lacks {name}, which should hold its weights")
        return [self.folder / name for name in names]

    def _is_extra(self, name: str) -> bool:
        """Whether a tensor is of the layers that predict further tokens. They follow the last."""
        first, layer = self.config.num_hidden_layers, re.match(r"model\.layers\.(\d+)\.", name)
        if layer:
            return first <= int(layer[1]) < first + self.file.extra_layers
        return name.startswith("model.mtp_")

    def _require_fit(self, entries: dict[str, Entry]) -> None:
        folder, stored = self.folder, self.stored
        if absent := [name for name in entries if name not in stored]:
            raise ValueError(f"{folder} lacks the tensor {absent[0]} ({len(absent)} are missing)")
        for name, tensor in stored.items():
            if name not in entries:
                if not name.endswith("inv_freq"):
                    raise ValueError(
                        f"{folder} has the tensor {name}, which its config.json has no use for"
                    )
                continue
            shape = entries[name].shape
            shapes = (shape, (1, *shape)) if "moe_statics" in name else (shape,)
            if tensor.shape not in shapes or not is_float(tensor.dtype):
                raise ValueError(
                    f"{name} in {folder} is {tensor.dtype} {tensor.shape}, but config.json needs "
                    f"floats of shape {shape}"
                )
        both = self.config.tie_word_embeddings and EMBEDDING in stored and HEAD in stored
        if both and not np.array_equal(stored[EMBEDDING].load(), stored[HEAD].load()):
            raise ValueError(
                f"{folder} has tie_word_embeddings, but its {HEAD} differs from {EMBEDDING}"
            )
