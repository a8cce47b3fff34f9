"""One of two ranks that save distributed checkpoints with Paddle. Rank 0 saves plain files too.

Beside each file or folder NAME, NAME.npz has the whole tensors that it should hold.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

OUT, RANK = Path(sys.argv[1]), dist.get_rank()
W = np.arange(24, dtype="float32").reshape(4, 6)


def expect(name, **arrays):
    if RANK == 0:
        np.savez(OUT / f"{name}.npz", **arrays)


def checkpoints():
    def piece(name, array, start, **flat):
        tensor, shape = paddle.to_tensor(array), W.shape if flat else array.shape
        return ShardedWeight(name, tensor, shape, W.shape, start, **flat)

    stretch = slice(10, 24) if RANK else slice(0, 10)
    pieces = {
        "columns": piece("columns", W[:, 3 * RANK : 3 * RANK + 3], (0, 3 * RANK)),
        "flat": piece(
            "flat", W.ravel()[stretch], (0, 0), is_flattened=True, flattened_range=stretch
        ),
    }
    mesh = dist.ProcessMesh([0, 1], dim_names=["mp"])
    rows = dist.shard_tensor(paddle.to_tensor(W), mesh, [dist.Shard(0)])
    tensors = {"model": {"rows": rows, "copy": paddle.to_tensor(W[0]).astype("bfloat16")}}
    dist.save_state_dict(tensors, str(OUT / "paddle_auto"))
    expect("paddle_auto", **{"model.rows": W, "model.copy": W[0]})
    variants = {"flex": {}, "safetensors": {"safetensors": True}, "copies": {"save_replicas": True}}
    for name, options in variants.items():
        state = pieces | {"copy": piece("copy", W, (0, 0))}
        dist.save_state_dict(state, str(OUT / f"paddle_{name}"), **options)
        expect(f"paddle_{name}", columns=W, flat=W, copy=W)


def plain_files():
    for dtype in ("float32", "bfloat16", "int64", "float16"):
        tensor = paddle.to_tensor(W).astype(dtype)
        paddle.save(tensor, str(OUT / f"binary_{dtype}"), use_binary_format=True)
        expect(f"binary_{dtype}", tensor=W)
    layer = paddle.nn.Linear(2, 3)
    optimizer = paddle.optimizer.Adam(
        paddle.optimizer.lr.StepDecay(0.1, 2), parameters=[layer.bias]
    )
    layer(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    state = {"model": layer.state_dict(), "optimizer": optimizer.state_dict()}
    for protocol in (2, 4):
        paddle.save(state, str(OUT / f"nested_{protocol}"), protocol)
        expect(f"nested_{protocol}", **{"model.weight": layer.weight.numpy()})


if __name__ == "__main__":
    dist.init_parallel_env()
    checkpoints()
    if RANK == 0:
        plain_files()
    dist.barrier()
