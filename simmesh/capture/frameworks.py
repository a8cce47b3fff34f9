"""Take arrays and placements out of PyTorch, Paddle and JAX, none of which simmesh imports."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from simmesh.formats.pytorch import spell_placement
from simmesh.formats.stored import Array, Claim, dtype_named

# A copy of the value on this rank, or a copy for each rank where one process drives them all.
Snapshot = tuple[Array | dict[int, Array], Claim | None]


def _is(value: Any, module: str, name: str) -> bool:
    """isinstance, for a class of a framework that may not be loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def snapshot(value: Any) -> Snapshot | None:
    """None if this is no tensor, or if this rank is outside of its mesh."""
    if _is(value, "torch", "Tensor"):
        return _from_torch(value)
    if _is(value, "paddle", "Tensor"):
        return _from_paddle(value)
    if _is(value, "jax", "Array"):
        return _from_jax(value)
    if hasattr(value, "__cuda_array_interface__"):
        return value.get(), None
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.array(value)
        return None if array.dtype.kind in "OSU" else (array, None)
    return None


def _from_torch(tensor: Any) -> Snapshot | None:
    torch, claim = sys.modules["torch"], None
    tensor = tensor.detach()
    if _is(tensor, "torch.distributed.tensor", "DTensor"):
        if tensor.device_mesh.get_coordinate() is None:
            return None
        claim, tensor = _dtensor_claim(tensor), tensor.to_local()
    if _is(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.wait()
    if tensor.is_meta:
        return None
    dense = tensor.to_dense().resolve_conj().resolve_neg()
    copy = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
    dtype = dtype_named(str(copy.dtype).removeprefix("torch."))
    if not copy.numel():
        return np.empty(copy.shape, dtype), claim
    # By way of bytes, since .numpy() knows neither bf16 nor fp8.
    data = copy.as_strided([copy.numel()], [1]).view(torch.uint8).numpy()
    return data.view(dtype).reshape(copy.shape), claim


def _dtensor_claim(tensor: Any) -> Claim | None:
    mesh, entries = tensor.device_mesh, getattr(tensor._spec, "shard_order", None) or ()
    orders = {entry.tensor_dim: entry.mesh_dims for entry in entries}
    fields = ("dim", "split_factor", "reduce_op")
    try:
        placements = tuple(
            spell_placement(type(p).__name__, {f: getattr(p, f, None) for f in fields}, dim, orders)
            for dim, p in enumerate(tensor.placements)
        )
    except KeyError:  # a private kind of placement
        return None
    return Claim(placements, tuple(mesh.shape), mesh.mesh_dim_names)


def _from_paddle(tensor: Any) -> Snapshot | None:
    claim = None
    if tensor.is_dist():
        mesh = tensor.process_mesh
        if sys.modules["paddle"].distributed.get_rank() not in mesh.process_ids:
            return None
        with suppress(AttributeError):  # a Shard with a shard order does not tell its axis
            placements = tuple(map(_spell_paddle, tensor.placements))
            claim = Claim(placements, tuple(mesh.shape), tuple(mesh.dim_names))
        tensor = tensor._local_value()
    if 0 in tensor.shape:  # an empty shard has no memory to read
        return np.empty(tensor.shape, dtype_named(tensor.dtype.name.lower())), claim
    array = np.array(tensor.numpy())
    return array.view(dtype_named("bfloat16")) if array.dtype == np.uint16 else array, claim


def _spell_paddle(placement: Any) -> str:
    if placement.is_partial():
        kind = placement.reduce_type().name.removeprefix("kRed").lower()
        return "P" if kind == "sum" else f"P{kind}"
    if not placement.is_shard():
        return "R"
    factor = placement.get_split_factor()
    return f"S{placement.get_dim()}" + (f"/{factor}" if factor > 1 else "")


def _from_jax(array: Any) -> Snapshot:
    mesh = getattr(array.sharding, "mesh", None)
    if mesh is None or mesh.size == 1:
        return np.array(array), None
    ranks = {device: rank for rank, device in enumerate(mesh.devices.flat)}
    pieces = {ranks[shard.device]: np.array(shard.data) for shard in array.addressable_shards}
    spec = array.sharding.spec
    placements = dict.fromkeys(mesh.axis_names, "R")
    placements |= dict.fromkeys(getattr(spec, "unreduced", ()), "P")
    for axis, entry in enumerate(getattr(spec, "partitions", None) or spec):
        names = (entry,) if isinstance(entry, str) else entry or ()
        for order, name in enumerate(names):
            placements[name] = f"S{axis}" + (f"@{order}" if len(names) > 1 else "")
    return pieces, Claim(tuple(placements.values()), mesh.devices.shape, tuple(mesh.axis_names))


def watch_layers(model: Any, callback: Callable[[str, Any], None]) -> Iterator[Any]:
    """Have `callback(name, output)` called after each layer. Yields the hooks' handles."""

    def hook(name: str) -> Callable[[Any, Any, Any], None]:
        return lambda layer, inputs, output: None if _recomputing() else callback(name, output)

    if _is(model, "torch.nn", "Module"):
        for name, layer in model.named_modules():
            yield layer.register_forward_hook(hook(name))
    elif _is(model, "paddle.nn", "Layer"):
        for name, layer in model.named_sublayers(include_self=True):
            yield layer.register_forward_post_hook(hook(name))
    else:
        raise ValueError(
            f"cannot hook into a {type(model).__name__}: give a torch.nn.Module or a "
            "paddle.nn.Layer, or give no model and call add(name, array)"
        )


def _recomputing() -> bool:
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
