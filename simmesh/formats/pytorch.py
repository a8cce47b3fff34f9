"""`torch.save` files: a zip of one pickle and the raw storages that its tensors view."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.formats.npy import read_member
from simmesh.formats.pickled import named_tensors, numpy_array
from simmesh.formats.stored import (
    Array,
    Claim,
    DumpError,
    Stored,
    TensorFile,
    checked_shape,
    dtype_named,
    in_memory,
)
from simmesh.formats.unpickle import TORCH_STORAGES, Inert, unpickle


def read_torch(path: Path, archive: zipfile.ZipFile, base: int = 0) -> TensorFile:
    """Read the archive that starts at byte `base` of the file."""
    pickled = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    folder = pickled.removesuffix("data.pkl")
    if folder + "byteorder" in archive.NameToInfo and archive.read(folder + "byteorder") == b"big":
        raise DumpError("it was saved on a big-endian machine: save it as safetensors")

    def tensor_of(node: Any) -> Stored | None:
        match node:
            case Inert(name="_rebuild_tensor_v2" | "_rebuild_tensor_v3"):
                return _view(path, base, archive.getinfo(f"{folder}data/{node.args[0][2]}"), node)
            case Inert(name="_rebuild_parameter" | "_rebuild_parameter_with_state"):
                return tensor_of(node.args[0])
            case Inert(name="_rebuild_from_type_v2", args=(rebuild, _, args, state)):
                fields = _attributes(state)
                if "_local_tensor" in fields:
                    local = tensor_of(fields["_local_tensor"])
                    return local and replace(local, claim=_claim(fields["_spec"].state))
                return tensor_of(fields["elem"] if "elem" in fields else rebuild(*args))
            case Inert(name="_rebuild_wrapper_subclass"):
                raise DumpError("it holds an unknown tensor subclass: save plain tensors")
            case Inert(name="Size"):
                return in_memory(np.array(node.args[0], np.int64))
        return numpy_array(node)

    root = unpickle(io.BytesIO(archive.read(pickled)))
    return TensorFile(path, named_tensors(root, tensor_of))


def _view(path: Path, base: int, member: zipfile.ZipInfo, call: Inert) -> Stored:
    """A strided view of a storage. Only the stretch that it spans is read."""
    storage, offset, shape, strides = call.args[:4]
    typed = call.name.endswith("v2")
    dtype = dtype_named(TORCH_STORAGES[storage[1].name] if typed else call.args[6].name)
    flags: Any = (call.args[6:] if typed else call.args[7:]) or [{}]
    shape, strides, (offset,) = (
        checked_shape(shape),
        checked_shape(strides),
        checked_shape([offset]),
    )
    if 0 in shape:
        return in_memory(np.empty(shape, dtype))
    span = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    end = (offset + span) * dtype.itemsize
    if end > member.file_size:
        raise DumpError(f"a tensor claims {end} bytes of a storage that holds {member.file_size}")

    def load() -> Array:
        flat = read_member(path, base, member, offset * dtype.itemsize, span, dtype)
        array: Array = np.ndarray(shape, dtype, flat, strides=[s * dtype.itemsize for s in strides])
        # PyTorch conjugates and negates lazily, with a flag.
        array = array.conj() if flags[0].get("conj") else array
        return -array if flags[0].get("neg") else array

    return Stored(shape, dtype, load)


def _attributes(state: Any) -> dict[str, Any]:
    """An object's pickled attributes: a dict, or a pair of that and its slots."""
    parts = state if isinstance(state, tuple) else (state,)
    return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def _claim(state: Any) -> Claim | None:
    """A DTensor's placements. The fields are private, so one that is unknown makes no claim."""
    try:
        spec = _attributes(state)
        mesh = spec["mesh"].state
        orders = {entry.args[0]: entry.args[1] for entry in spec.get("shard_order") or ()}
        placements = tuple(
            spell_placement(placement.name, _attributes(placement.state), dim, orders)
            for dim, placement in enumerate(spec["placements"])
        )
        if "_layout" in mesh:
            sizes = [np.prod(axis.state["shape"]) for axis in mesh["_layout"].state["axes"]]
        else:
            sizes = mesh["mesh"].args[2]
        names = mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names")
        return Claim(placements, tuple(map(int, sizes)), tuple(names) if names else None)
    except (KeyError, AttributeError, TypeError, IndexError):
        return None


def spell_placement(
    kind: str, fields: dict[str, Any], mesh_dim: int, orders: dict[int, tuple[int, ...]]
) -> str:
    """A DTensor placement in our notation. `orders` has the mesh dims that split each axis."""
    if kind == "_StridedShard":
        return f"S{fields['dim']}/{fields.get('split_factor') or fields['sf']}"
    if kind == "Shard":
        order = list(orders.get(fields["dim"], ()))
        return f"S{fields['dim']}" + (f"@{order.index(mesh_dim)}" if order != sorted(order) else "")
    if kind in ("Partial", "_Partial"):
        reductions = {"sum": "P", "avg": "Pavg", "max": "Pmax", "min": "Pmin", "product": "Pprod"}
        return reductions[fields["reduce_op"]]
    return {"Replicate": "R"}[kind]
