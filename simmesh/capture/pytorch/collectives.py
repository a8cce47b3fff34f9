"""Describe a call of one of PyTorch's collectives, from its arguments."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from simmesh.capture.source import user_line
from simmesh.formats.recording import Collective

NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"}
# Each has several ops, whose names contain its own if underscores are ignored.
_OPS = (
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "broadcast",
    "barrier",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
)
_SENT = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensor", "tensors")


def describe(func: Any, args: Any, kwargs: Any, step: int) -> list[tuple[Collective, list[Any]]]:
    """Each call that the op makes, with the tensors that this rank brings to it."""
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    named |= kwargs
    group = named.get("process_group", named.get("group_name"))
    if group is None:  # waiting for a result, say
        return []
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    if group not in dist.distributed_c10d._world.pg_group_ranks:  # made behind its back
        return []
    members = tuple(dist.get_process_group_ranks(group))
    if "op_list" in named:
        batch = zip(named["op_list"], named["peer_list"], named["tensors"], strict=True)
        calls = [(name, peer, [tensor]) for name, peer, tensor in batch]
    else:
        peer = next((named[key] for key in ("dst", "src", "root_rank") if key in named), None)
        sent = next(named[key] for key in _SENT if key in named)
        calls = [(func.overloadpacket.__name__, peer, tree_leaves(sent))]
    described = []
    for name, peer, tensors in calls if len(members) > 1 else ():
        op = next((op for op in _OPS if op.replace("_", "") in name.replace("_", "")), name)
        tensors = [] if op == "barrier" else tensors
        count = sum(tensor.numel() for tensor in tensors)
        call = Collective(
            op,
            f"{group.group_name}, tag {named['tag']}" if named.get("tag") else group.group_name,
            members,
            tuple(tensors[0].shape) if len(tensors) == 1 else (count,),
            str(tensors[0].dtype).removeprefix("torch.") if tensors else "",
            sum(tensor.numel() * tensor.element_size() for tensor in tensors),
            step,
            user_line(),
            None if peer is None else members[peer],
        )
        described.append((call, tensors))
    return described
