"""Paddle's part of record_all: layouts and reshards, on gloo ranks.

On a CPU, a rank outside of a tensor's mesh crashes when it reshards. So this runs on 2, 4 and 8
ranks, and takes each case in the smallest world that has its ranks.
"""

import math
import re
import sys

import numpy as np
import paddle
import paddle.distributed as dist

from golden.record_all import cases, local, report

SOURCE = f"paddle {paddle.__version__}"


def placement(text):
    if text == "R":
        return dist.Replicate()
    if text.startswith("P"):
        return dist.Partial(dist.ReduceType.kRedAvg if text == "Pavg" else dist.ReduceType.kRedSum)
    axis, factor, order = re.fullmatch(r"S(\d+)(?:/(\d+))?(?:@(\d+))?", text).groups()
    if order:
        return dist.Shard(int(axis), shard_order=int(order))
    return dist.Shard(int(axis), split_factor=int(factor)) if factor else dist.Shard(int(axis))


def distribute(case, placements):
    whole = np.arange(math.prod(case["shape"]), dtype="float32").reshape(case["shape"])
    mesh = dist.ProcessMesh(case["mesh"])
    return dist.shard_tensor(paddle.to_tensor(whole), mesh, list(map(placement, placements)))


def main(folder):
    dist.init_parallel_env()
    rank, size = dist.get_rank(), dist.get_world_size()
    for file in ("layouts", "reshards"):
        for index, case in cases(file, "paddle"):
            if not size // 2 <= max(np.max(case["mesh"]), 1) < size:
                continue
            tensor = distribute(case, case.get("placements") or case["src"])
            if file == "reshards":
                mesh = dist.ProcessMesh(case["dst_mesh"])
                tensor = dist.reshard(tensor, mesh, list(map(placement, case["dst"])))
            if rank in tensor.process_mesh.process_ids:
                piece = tensor._local_value()
                values = piece.numpy() if math.prod(piece.shape) else np.zeros(piece.shape)
                report(folder, file, index, SOURCE, rank, **local(values))
    dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1])
