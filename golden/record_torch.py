"""PyTorch's part of record_all: DTensor's layouts and collectives, on 8 gloo ranks."""

import json
import math
import os
import sys
from collections import Counter
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    placement_types,
)
from torch.distributed.tensor.debug import CommDebugMode

from golden.record_all import cases, local, report

SOURCE = f"torch {torch.__version__.partition('+')[0]}"
KINDS = ("all_gather", "all_reduce", "reduce_scatter")


def placement(text):
    if text in ("R", "P"):
        return Replicate() if text == "R" else Partial()
    axis, _, factor = text[1:].partition("/")
    return (
        placement_types._StridedShard(int(axis), split_factor=int(factor))
        if factor
        else Shard(int(axis))
    )


def distribute(shape, mesh, placements):
    """Each rank cuts its own piece. The default scatter goes by sorted rank, not by position."""
    whole = torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)
    plain = [Replicate() if text == "P" else placement(text) for text in placements]
    tensor = distribute_tensor(whole, mesh, plain, src_data_rank=None)
    if "P" not in placements:
        return tensor
    claimed = list(map(placement, placements))
    return DTensor.from_local(
        tensor.to_local(), mesh, claimed, shape=whole.shape, stride=whole.stride()
    )


@cache
def device_mesh(ranks):
    return DeviceMesh("cpu", json.loads(ranks))


def collectives(tensor, placements):
    """gloo has no all-to-all, so PyTorch asks for one and then makes do with an all-gather."""
    spy = mock.patch.object(
        placement_types, "shard_dim_alltoall", wraps=placement_types.shard_dim_alltoall
    )
    with spy as all_to_all, CommDebugMode() as mode:
        tensor.redistribute(placements=list(map(placement, placements))).to_local().sum().item()
    counts = Counter(all_to_all=all_to_all.call_count, all_gather=-all_to_all.call_count)
    for op, count in mode.get_comm_counts().items():
        counts[next(kind for kind in KINDS if kind in str(op))] += count
    return dict(+counts)


def main(folder):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=8)
    for index, case in cases("layouts", "torch"):
        mesh = device_mesh(str(case["mesh"]))
        if mesh.get_coordinate() is not None:
            piece = distribute(case["shape"], mesh, case["placements"]).to_local()
            report(folder, "layouts", index, SOURCE, rank, **local(piece.numpy()))
    for index, case in cases("collectives", "torch"):
        mesh = device_mesh(str(case["mesh"]))
        if mesh.get_coordinate() is not None:
            counts = collectives(distribute(case["shape"], mesh, case["src"]), case["dst"])
            if rank == 0:
                report(folder, "collectives", index, SOURCE, collectives=counts)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
