"""A model's parameters and buffers, and where each stack really keeps their gradients."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from simmesh.capture.frameworks import is_a
from simmesh.tensor.nested import dotted

Layers = list[tuple[str, Any]]


class Gradient(NamedTuple):
    """`start` is set where the rank has only a slice of the flattened gradient."""

    tensor: Any
    start: int | None = None


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer. Both functions give what this rank holds now, or None.

    handles: the objects by which an optimizer may know it.
    """

    name: str
    role: Literal["parameter", "buffer"]
    handles: tuple[Any, ...]
    value: Callable[[], Any]
    gradient: Callable[[], Gradient | None]

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0]


def weights_of(layers: Layers) -> list[Weight]:
    """The weights of these named layers, in order. Tied ones come once, by their first name."""
    flat = _fsdp1_weights(layers)
    sharded, owned, scale = _fsdp2_shards(layers), _megatron_slices(layers), _loss_scale(layers)
    seen = {id(handle) for each in flat.values() for weight in each for handle in weight.handles}
    found = []
    for prefix, layer in layers:
        found += flat.get(id(layer), [])
        for key, parameter in layer._parameters.items():
            parameter = sharded.get(id(parameter), parameter)
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                gradient = partial(_gradient, parameter, owned.get(id(parameter)), scale)
                value = partial(_value, parameter)
                found.append(
                    Weight(dotted(prefix, key), "parameter", (parameter,), value, gradient)
                )
        for key, buffer in layer._buffers.items():
            if buffer is not None:  # looked up each time, since a layer may assign a new tensor
                value = partial(layer._buffers.get, key)
                found.append(Weight(dotted(prefix, key), "buffer", (), value, lambda: None))
    return found


def plain_weight(name: str, parameter: Any) -> Weight:
    """A parameter that belongs to no layer."""
    gradient = partial(_gradient, parameter, None, lambda: 1.0)
    return Weight(name, "parameter", (parameter,), lambda: parameter, gradient)


def _value(parameter: Any) -> Any:
    if hasattr(parameter, "ds_tensor"):
        return _zero3_piece(parameter, parameter.ds_tensor)
    return parameter


def _gradient(parameter: Any, owned: range | None, scale: Callable[[], float]) -> Gradient | None:
    if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
        gradient = _deepspeed_gradient(parameter)
    else:
        # Megatron and Paddle's mixed precision keep a float32 gradient beside the parameter.
        main = getattr(parameter, "main_grad", None)
        gradient = parameter.grad if main is None else main
    if gradient is None:
        return None
    if owned is not None and len(owned) < gradient.numel():
        return (
            Gradient(gradient.flatten()[owned.start : owned.stop], owned.start) if owned else None
        )
    return Gradient(gradient if scale() == 1 else gradient / scale())


def _shaped(piece: Any, shape: tuple[int, ...]) -> Any:
    """A flat slice, in the parameter's shape if it is all of it."""
    return piece.view(shape) if piece.numel() == math.prod(shape) else piece


def _fsdp1_weights(layers: Layers) -> dict[int, list[Weight]]:
    """FSDP1 joins parameters into one flat tensor and shards that. By the id of their layer."""
    names = {id(layer): name for name, layer in layers}
    found: dict[int, list[Weight]] = {}
    for _, wrapper in layers:
        if is_a(wrapper, "torch.distributed.fsdp", "FullyShardedDataParallel") and wrapper._handle:
            handle, flat = wrapper._handle, wrapper._handle.flat_param
            for index, (key, layer, _) in enumerate(flat._param_infos):
                weight = Weight(
                    dotted(names[id(layer)], key),
                    "parameter",
                    (flat, flat._params[index]) if flat._params else (flat,),
                    partial(_fsdp1_value, flat, index),
                    partial(_fsdp1_gradient, handle, index),
                )
                found.setdefault(id(layer), []).append(weight)
    return found


def _fsdp1_piece(flat: Any, index: int, shard: Any) -> Any:
    place = flat._shard_param_infos[index]
    if shard is None or not place.in_shard:
        return None
    piece = shard.detach().narrow(0, place.offset_in_shard, place.numel_in_shard)
    return _shaped(piece, flat._shapes[index])


def _fsdp1_value(flat: Any, index: int) -> Any:
    return _fsdp1_piece(flat, index, getattr(flat, "_local_shard", flat))


def _fsdp1_gradient(handle: Any, index: int) -> Gradient | None:
    flat = handle.flat_param
    if flat._params and not flat._params[index].requires_grad:
        return None
    piece = _fsdp1_piece(flat, index, handle.sharded_grad if flat.grad is None else flat.grad)
    return None if piece is None else Gradient(piece)


def _fsdp2_shards(layers: Layers) -> dict[int, Any]:
    """After a forward pass, FSDP2 may have left gathered copies in the parameters' places."""
    return {
        id(each._unsharded_param): each.sharded_param
        for _, layer in layers
        if is_a(layer, "torch.distributed.fsdp", "FSDPModule")
        for group in _fsdp2_groups(layer._get_fsdp_state())
        for each in group.fsdp_params
        if hasattr(each, "_unsharded_param")
    }


def _fsdp2_groups(state: Any) -> Iterator[Any]:
    return filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def _megatron_slices(layers: Layers) -> dict[int, range]:
    """Megatron's distributed optimizer reduces each bucket onto one slice of it for each rank."""
    owned = {}
    for _, layer in layers:
        if not is_a(layer, "megatron.core.distributed", "DistributedDataParallel"):
            continue
        if not layer.ddp_config.use_distributed_optimizer:
            continue
        for buffer in (*layer.buffers, *layer.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for parameter, (begin, end, index) in buffer.param_index_map.items():
                bucket = buffer.buckets[index]
                length = bucket.grad_data.numel() // group.size()
                first = bucket.offset + group.rank() * length - begin
                owned[id(parameter)] = range(max(first, 0), min(first + length, end - begin))
    return owned


def _deepspeed_gradient(parameter: Any) -> Any:
    utils = sys.modules["deepspeed.utils"]
    if not parameter.requires_grad:
        return None
    try:
        if hasattr(parameter, "ds_id"):
            return _zero3_piece(parameter, utils.safe_get_local_grad(parameter))
        return utils.safe_get_full_grad(parameter)
    except (ValueError, KeyError):  # its way to say that it has none, outside of a step
        return None


def _zero3_piece(parameter: Any, partition: Any) -> Any:
    """ZeRO-3 pads each flattened parameter, and gives every rank an equal part."""
    rank = sys.modules["torch.distributed"].get_rank(parameter.ds_process_group)
    length = min(partition.numel(), parameter.ds_numel - rank * partition.numel())
    return _shaped(partition.flatten()[:length], parameter.ds_shape) if length > 0 else None


def _loss_scale(layers: Layers) -> Callable[[], float]:
    """The factor that DeepSpeed's fp16 training leaves in the gradients until it steps."""
    engines = [layer for _, layer in layers if is_a(layer, "deepspeed", "DeepSpeedEngine")]
    optimizer = engines[0].optimizer if engines else None
    return lambda: float(getattr(optimizer, "loss_scale", 1.0))
