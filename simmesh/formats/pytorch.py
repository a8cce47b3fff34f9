"""`torch.save` files: one pickle, and the raw storages that its tensors view."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from simmesh.formats.arrays import pickled_array
from simmesh.formats.containers import named_entries
from simmesh.formats.dtensor import local_piece
from simmesh.formats.dtypes import BFLOAT16_BITS, file_dtype
from simmesh.formats.limits import Budget
from simmesh.formats.spans import Member, Span
from simmesh.formats.stored import (
    Array,
    DumpError,
    Entries,
    Skipped,
    Stored,
    checked_shape,
    checked_text,
    in_memory,
)
from simmesh.formats.unpickle import PERSISTENT, Inert, attributes, span_of, unpickle

# The first of the pickles in a file of the format from before PyTorch 1.6.
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_AROUND_A_TENSOR = {
    "torch._rebuild_parameter",
    "torch._rebuild_parameter_with_state",
    "torch._rebuild_device_tensor_from_numpy",  # from XLA and other devices
    "torch._rebuild_device_tensor_from_cpu_tensor",
}
_UNREAD = {
    "torch._rebuild_sparse_tensor": "a sparse tensor: save its .to_dense()",
    "torch._rebuild_sparse_csr_tensor": "a sparse tensor: save its .to_dense()",
    "torch._rebuild_qtensor": "a quantized tensor: save its .dequantize()",
    "torch._rebuild_nested_tensor": "a nested tensor: save its .unbind()",
    "torch._rebuild_njt": "a nested tensor: save its .unbind()",
    "torch._rebuild_meta_tensor_no_storage": "a tensor on the meta device, which has no values",
    "torch._rebuild_wrapper_subclass": "a subclass of Tensor that holds no plain one",
    **dict.fromkeys((PERSISTENT, "torch._load_from_bytes"), "a storage without its tensor"),
}
_BIG_ENDIAN = "it was saved on a big-endian machine: save it as safetensors"


def read_torch(files: Mapping[str, Member], budget: Budget, name: str = "") -> Entries:
    """The entries in the `files` of a zip archive. What was saved is called `name`."""
    pickled = min((file for file in files if file.endswith("/data.pkl")), key=len)
    folder = pickled.removesuffix("data.pkl")
    if folder + "byteorder" in files and files[folder + "byteorder"].unpack().head(3) == b"big":
        raise DumpError(_BIG_ENDIAN)
    storages = {file.removeprefix(folder + "data/"): member for file, member in files.items()}
    root = unpickle(files[pickled].unpack(), budget).root
    return named_entries(root, TorchTensors(storages, budget), budget, name)


def read_legacy(span: Span, budget: Budget) -> tuple[Any, dict[str, Span]]:
    """What was saved, and its storages. Those follow five pickles, each after its length."""
    pickles = []
    for _ in range(5):
        pickles.append(unpickle(span, budget))
        span = pickles[-1].rest
    _, _, system, saved, keys = pickles
    if not system.root["little_endian"]:
        raise DumpError(_BIG_ENDIAN)
    kinds = {checked_text(pid[2]): pid[1] for pid in saved.persistent_ids if pid[0] == "storage"}
    spans = {}
    budget.spend_entries(len(keys.root))
    for key in keys.root:
        kind = kinds[checked_text(key)]
        dtype = _storage_dtype(kind)
        quantized_width = 4 if kind.name == "torch.QInt32Storage" else 1
        width = quantized_width if isinstance(dtype, Skipped) else dtype.itemsize
        length = int.from_bytes(span.part(0, 8).read(), "little") * width
        spans[key], span = span.part(8, length), span.part(8 + length)
    return saved.root, spans


def _storage_dtype(kind: Inert) -> np.dtype[Any] | Skipped:
    name = kind.name.removeprefix("torch.").removesuffix("Storage")
    return file_dtype(_STORAGES.get(name, name))


class TorchTensors:
    """Converts the calls that would rebuild a tensor from one of the `storages`."""

    def __init__(self, storages: Mapping[str, Span | Member], budget: Budget) -> None:
        self.storages, self.budget = storages, budget
        self.meshes: dict[int, Any] = {}

    def __call__(self, node: Any) -> Any:
        if not isinstance(node, Inert) or node.args is None:
            return node
        match node.name:
            case "torch._rebuild_tensor" | "torch._rebuild_tensor_v2":
                return self._view(node.args[:4], None, *node.args[6:7])
            case "torch._rebuild_tensor_v3":
                return self._view(node.args[:4], *node.args[6:8])
            case name if name in _AROUND_A_TENSOR:
                return self(node.args[0])
            case "torch._rebuild_from_type_v2":
                return self._subclass(*node.args)
            case "torch.Size":
                return node.args[0]
            case "torch.device" | "torch.TorchVersion" | "torch._get_layout":
                return None
        match node.args:
            case (tuple() as fields, dict() as more) if node.name.startswith("torch.") and not more:
                return fields  # one of torch.return_types, as from topk
        return Skipped(_UNREAD[node.name]) if node.name in _UNREAD else pickled_array(node)

    def _subclass(self, rebuild: Inert, kind: Inert, args: Any, state: Any) -> Any:
        fields = attributes(state)
        if "_local_tensor" in fields:
            return local_piece(self(fields["_local_tensor"]), fields["_spec"], self, self.meshes)
        if kind.name == "torch.ShardedTensor":  # of FSDP 1; the state starts with its own shards
            shards = [shard.attributes["tensor"] for shard in state[0]]
            return shards[0] if len(shards) == 1 else shards
        if rebuild.name != "torch._rebuild_wrapper_subclass":
            return self(Inert(rebuild.name, args))
        if "elem" not in fields:
            wrapper = Inert(kind.name, ())  # its inner tensors are found like any object's
            wrapper.state = state
            return wrapper
        inner = self(fields["elem"])
        if isinstance(inner, Stored) and fields.get("completed") is False:
            doubt = "It was saved while its collective may have been pending: save its .wait()."
            return replace(inner, doubt=doubt)
        return inner

    def _storage(self, storage: Inert) -> tuple[Span | Member, Inert]:
        storages = self.storages
        if storage.name == "torch._load_from_bytes":  # plain `pickle` puts a whole file inside
            storage, storages = read_legacy(span_of(storage.args[0]), self.budget)
        if storage.name != PERSISTENT:
            raise TypeError("this is no storage")
        _, kind, key, *_ = storage.args
        if checked_text(key) not in storages:
            raise DumpError(f"it is damaged: its storage {key[:40]!r} is missing. Write it again.")
        return storages[key], kind

    def _view(self, place: Any, named: Inert | None, flags: Any = None) -> Stored | Skipped:
        """A strided view of a storage, of the `named` dtype or else of the storage's own."""
        storage, offset, shape, strides = place
        data, kind = self._storage(storage)
        dtype = _storage_dtype(named or kind)
        if isinstance(dtype, Skipped):
            return dtype
        shape, (offset, *strides) = checked_shape(shape), checked_shape([offset, *strides[:32]])
        if 0 in shape:
            return in_memory(np.empty(shape, dtype))
        width = dtype.itemsize
        length = width * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
        if (end := offset * width + length) > data.length:
            raise DumpError(f"a tensor claims {end} bytes of a storage that holds {data.length}")
        # PyTorch conjugates and negates lazily, with a flag.
        conjugate, negate = (bool((flags or {}).get(flag)) for flag in ("conj", "neg"))

        def load() -> Array:
            flat = data.part(offset * width, length).items(dtype)
            if negate:
                flat = flat.view(np.uint16) ^ 0x8000 if dtype == BFLOAT16_BITS else -flat
            flat = flat.conj() if conjugate else flat
            return np.ndarray(shape, dtype, flat, strides=[step * width for step in strides])

        return Stored(shape, dtype, load)
