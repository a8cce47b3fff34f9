"""Take arrays and placements out of PyTorch, Paddle and JAX, none of which simmesh imports."""

import os
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from simmesh.formats.dtensor import spell_placement
from simmesh.formats.safetensors import can_store
from simmesh.formats.stored import Array, Claim, dtype_named

# A copy of the value on this rank, or a copy for each device where one process drives them all.
Snapshot = tuple[Array | dict[int, Array], Claim | None]


class Unsupported(Exception):
    """A tensor that no array can stand for. The recording goes on, and says what it is."""


def is_a(value: Any, module: str, name: str) -> bool:
    """isinstance, for a class of a framework that may not be loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor") or is_a(value, "paddle", "Tensor")


def needs_gradient(tensor: Any) -> bool:
    return bool(
        tensor.requires_grad if is_a(tensor, "torch", "Tensor") else not tensor.stop_gradient
    )


def local(tensor: Any) -> Any:
    """This rank's piece of a PyTorch DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def snapshot(value: Any) -> Snapshot | None:
    """None if this is no tensor, or if this rank is outside of its mesh."""
    if is_a(value, "torch", "Tensor"):
        return _from_torch(value)
    if is_a(value, "paddle", "Tensor"):
        return _from_paddle(value)
    if is_a(value, "jax", "Array"):
        return _from_jax(value)
    if hasattr(value, "__cuda_array_interface__"):
        return value.get(), None
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.array(value)
        return None if array.dtype.kind in "OSU" else (array, None)
    return None


def _dtype(name: str) -> np.dtype[Any]:
    with suppress(AttributeError, TypeError, ValueError):
        if can_store(dtype := dtype_named(name)):
            return dtype
    raise Unsupported(f"of the unsupported dtype {name}")


def _from_torch(tensor: Any) -> Snapshot | None:
    torch, claim, masks = sys.modules["torch"], None, []
    if is_a(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        if len(shards := tensor.local_shards()) > 1:
            raise Unsupported("an unsupported ShardedTensor, with several shards on one rank")
        return _from_torch(shards[0].tensor) if shards else None
    if is_a(tensor, "torch.distributed.tensor", "DTensor"):
        if tensor.device_mesh.get_coordinate() is None:
            return None
        # A lookup in a sharded table holds junk for other ranks' rows, until it is reduced.
        masks = [p.mask_buffer for p in tensor.placements if hasattr(p, "mask_buffer")]
        claim, tensor = _dtensor_claim(tensor), local(tensor)
    if is_a(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.wait()
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    if tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
        raise Unsupported(f"an unsupported {type(tensor).__name__}")
    with torch._C._DisableTorchDispatch():  # out of sight of the promotion to float64
        dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        dense = dense.resolve_conj().resolve_neg()
        copy = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
        dtype = _dtype(str(copy.dtype).removeprefix("torch."))
        if not copy.numel():
            return np.empty(copy.shape, dtype), claim
        for mask in masks:
            if mask.data is not None:
                copy[mask.data.cpu()] = 0
        # By way of bytes, since .numpy() knows neither bf16 nor fp8.
        data = copy.as_strided([copy.numel()], [1]).view(torch.uint8).numpy()
    return data.view(dtype).reshape(copy.shape), claim


def _dtensor_claim(tensor: Any) -> Claim | None:
    mesh, entries = tensor.device_mesh, getattr(tensor._spec, "shard_order", None) or ()
    orders = {entry.tensor_dim: entry.mesh_dims for entry in entries}
    placements = []
    norm = next((float(p.norm_type) for p in tensor.placements if hasattr(p, "norm_type")), None)
    for dim, placement in enumerate(tensor.placements):
        kind = type(placement).__name__.replace("_Mask", "").replace("_Norm", "")
        fields = {f: getattr(placement, f, None) for f in ("dim", "split_factor", "reduce_op")}
        try:
            placements.append(spell_placement(kind, fields, dim, orders))
        except KeyError:  # a private kind of placement
            if placement.is_partial():
                raise Unsupported(f"of the unsupported placement {placement!r}") from None
            return None
    return Claim(tuple(placements), tuple(mesh.shape), mesh.mesh_dim_names, mesh_ranks(mesh), norm)


def mesh_ranks(mesh: Any) -> tuple[int, ...]:
    """The global ranks of a PyTorch DeviceMesh, row-major."""
    with sys.modules["torch"]._C._DisableTorchDispatch():
        return tuple(mesh.mesh.flatten().tolist())


def _from_paddle(tensor: Any) -> Snapshot | None:
    claim = None
    if tensor.is_dist():
        mesh = tensor.process_mesh
        if sys.modules["paddle"].distributed.get_rank() not in mesh.process_ids:
            return None
        with suppress(AttributeError):  # a Shard with a shard order does not tell its axis
            placements, ranks = map(_spell_paddle, tensor.placements), map(int, mesh.process_ids)
            claim = Claim(tuple(placements), tuple(mesh.shape), tuple(mesh.dim_names), tuple(ranks))
        tensor = tensor._local_value()
    if tensor.is_selected_rows():  # a sparse embedding's gradient: a row may occur many times
        rows, values = tensor.get_selected_rows(), tensor.numpy()
        table = np.zeros((rows.height(), *values.shape[1:]), values.dtype)
        np.add.at(table, rows.rows(), values)
        return table, None
    if tensor.is_sparse():
        tensor = tensor.to_dense()
    dtype = _dtype(tensor.dtype.name.lower())
    if 0 in tensor.shape:  # an empty shard has no memory to read
        return np.empty(tensor.shape, dtype), claim
    if not tensor._is_initialized():
        return None
    # Paddle hands out bf16 and fp8 as integers with the same bits.
    return np.array(tensor.numpy()).view(dtype), claim


def _spell_paddle(placement: Any) -> str:
    if placement.is_partial():
        kind = placement.reduce_type().name.removeprefix("kRed").lower()
        return "P" if kind == "sum" else f"P{kind}"
    if not placement.is_shard():
        return "R"
    factor = placement.get_split_factor()
    return f"S{placement.get_dim()}" + (f"/{factor}" if factor > 1 else "")


def _from_jax(array: Any) -> Snapshot:
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    mesh = getattr(array.sharding, "mesh", None)
    if mesh is None or mesh.size == 1:
        return np.array(array), None
    devices = tuple(device.id for device in mesh.devices.flat)
    pieces = {shard.device.id: np.array(shard.data) for shard in array.addressable_shards}
    spec = array.sharding.spec
    placements = dict.fromkeys(mesh.axis_names, "R")
    placements |= dict.fromkeys(getattr(spec, "unreduced", ()), "P")
    for axis, entry in enumerate(getattr(spec, "partitions", None) or spec):
        names = (entry,) if isinstance(entry, str) else entry or ()
        for order, name in enumerate(names):
            placements[name] = f"S{axis}" + (f"@{order}" if len(names) > 1 else "")
    names = tuple(mesh.axis_names)
    return pieces, Claim(tuple(placements.values()), mesh.devices.shape, names, devices)


def recomputing() -> bool:
    """Activation checkpointing runs a layer a second time, inside the backward pass."""
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._current_graph_task_id() != -1


def current_rank() -> int | None:
    """This process's global rank, by the framework or by its launcher."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return int(torch.get_rank())
    for name in ("RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return None
