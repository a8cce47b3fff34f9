"""Read a pickle without running it.

Nothing that a pickle names is imported. A name on the allow-list becomes an inert `Inert`, which
only remembers its arguments, and any other name is refused.
"""

import pickle
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from simmesh.formats.stored import DumpError

TORCH_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_FP8 = "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
_PLACEMENTS = "Shard Replicate Partial _Partial _StridedShard DTensorSpec TensorMeta"
_ALLOWED = {
    "builtins": "tuple set frozenset bytes bytearray complex list dict int float",
    "_codecs": "encode",
    "argparse": "Namespace",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    "numpy": "ndarray dtype",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "ml_dtypes": f"bfloat16 {_FP8}",
    "torch": " ".join([*TORCH_STORAGES, *TORCH_STORAGES.values()])
    + f" {_FP8} uint16 uint32 uint64 Size Tensor device",
    "torch.torch_version": "TorchVersion",
    "torch.storage": "UntypedStorage",
    "torch.serialization": "_get_layout",
    "torch.nn.parameter": "Parameter",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter "
    "_rebuild_parameter_with_state _rebuild_wrapper_subclass",
    "torch.distributed.tensor": "DTensor",
    "torch.distributed.tensor._api": "DTensor",
    "torch.distributed.tensor.api": "DTensor",
    "torch.distributed.tensor.placement_types": _PLACEMENTS,
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta ShardOrderEntry",
    "torch.distributed.tensor._ops._math_ops": "_NormPartial",
    "torch.distributed.device_mesh": "DeviceMesh",
    "torch.distributed._mesh_layout": "_MeshLayout _FlatLayout",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING",
}
_OLD_MODULES = {
    "__builtin__": "builtins",
    "numpy.core": "numpy._core",
    "torch.distributed._tensor": "torch.distributed.tensor",
}


class Inert:
    """A call that the pickle asked for and did not get. Each allowed name has a subclass."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:
        call = super().__new__(cls)
        call.args = args
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state


@dataclass(frozen=True)
class Span:
    """Bytes that were left in the file."""

    path: Path
    offset: int
    length: int


def _refuse(what: str) -> DumpError:
    return DumpError(
        f"its pickle asks for {what}, which is not on the allow-list, so nothing was run: "
        "save plain tensors in dicts and lists"
    )


def _paddle_eval(*args: Any) -> Any:
    """Paddle pickles a raw DenseTensor as `eval("data", {"data": array})`."""
    match args:
        case ("data", {"data": Inert() as array}):
            return ("", array)
    raise _refuse("builtins.eval")


def _stand_in(module: str, name: str) -> Any:
    for old, new in _OLD_MODULES.items():
        if module.startswith(old):
            module = new + module.removeprefix(old)
    # Fresh functions and classes, so that a pickle which sets attributes on one changes nothing.
    if module == "collections" and name in ("OrderedDict", "defaultdict"):
        return lambda *_: OrderedDict()
    if module == "torch.return_types" and name in ("topk", "max", "min", "sort"):
        return lambda fields, *_: tuple(fields)
    if (module, name) == ("builtins", "eval"):
        return lambda *args: _paddle_eval(*args)
    if name not in _ALLOWED.get(module, "").split():
        raise _refuse(f"{module}.{name}")
    return type(name, (Inert,), {"name": name})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(module, name)

    def persistent_load(self, storage: Any) -> Any:
        return storage


def unpickle(file: IO[bytes]) -> Any:
    """The pickle's structure, with `Inert`s for its objects."""
    return _Unpickler(file).load()


class _SkippingUnpickler(pickle._Unpickler):
    """The standard library's Python unpickler, taught to step over long byte strings."""

    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    append: Any

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        super().__init__(file)
        self.path, self.file, self.size = path, file, path.stat().st_size

    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(module, name)

    def skip(self, length_bytes: int) -> None:
        length = int.from_bytes(self.file.read(length_bytes), "little")
        start = self.file.tell()
        if start + length > self.size:
            raise DumpError(
                f"it is truncated: an array ends at byte {start + length} of {self.size}"
            )
        self.append(Span(self.path, start, length))
        self.file.seek(length, 1)


_steps: dict[int, Any] = _SkippingUnpickler.dispatch
_steps[pickle.FRAME[0]] = lambda self: self.file.read(8)  # a frame would read ahead
_steps[pickle.BINBYTES[0]] = lambda self: self.skip(4)
_steps[pickle.BINBYTES8[0]] = _steps[pickle.BYTEARRAY8[0]] = lambda self: self.skip(8)
_steps[pickle.READONLY_BUFFER[0]] = lambda self: None


def unpickle_lazily(path: Path) -> Any:
    """As `unpickle`, for a file with its arrays inside the pickle: those become `Span`s."""
    with path.open("rb") as file:
        return _SkippingUnpickler(path, file).load()
