"""One step of an MLP in Paddle, on one device and on mp=3, right and wrong."""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from simmesh.capture.recorder import Recorder

WIDTH, INNER, RANKS = 12, 18, 3


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return x + self.down(paddle.tanh(self.up(x)))


def build():
    random = np.random.default_rng(0)
    model = nn.Sequential(Block(), Block())
    for parameter in model.parameters():
        parameter.set_value(random.normal(0, 0.3, parameter.shape).astype("float32"))
    return model, paddle.to_tensor(random.normal(size=(2, 5, WIDTH)).astype("float32"))


def record(path, model, x):
    recorder = Recorder(model)
    loss = model(x).square().mean()
    loss.backward()
    recorder.save(path, loss=loss)


def with_plans(model):
    mesh = dist.ProcessMesh(list(range(RANKS)), dim_names=["mp"])
    dist.auto_parallel.set_mesh(mesh)
    plan = {r"\d\.up": dist.ColWiseParallel(), r"\d\.down": dist.RowWiseParallel()}
    return dist.parallelize(model, None, mesh, {"mp_config": {"parallelize_plan": plan}})[0]


def by_hand_without_all_reduce(model):
    """Each rank keeps its slice of the weights, and nothing sums the ranks' products."""
    rank = dist.get_rank()
    for block in model:
        whole_up, whole_down = block.up, block.down
        block.up, block.down = nn.Linear(WIDTH, INNER // RANKS), nn.Linear(INNER // RANKS, WIDTH)
        block.up.weight.set_value(whole_up.weight.chunk(RANKS, 1)[rank])
        block.up.bias.set_value(whole_up.bias.chunk(RANKS)[rank])
        block.down.weight.set_value(whole_down.weight.chunk(RANKS)[rank])
        block.down.bias.set_value(whole_down.bias)
        block.down.register_forward_post_hook(
            lambda layer, _, out: out - layer.bias if rank else out  # the bias counts once
        )
    return model


def main(root):
    dist.init_parallel_env()
    model, x = build()
    x = paddle.concat([x, -x, x.flip(1)])
    if dist.get_rank() == 0:
        record(root / "data/reference.safetensors", build()[0], x)
    own = x.chunk(RANKS)[dist.get_rank()]
    record(root / "data/ranks/rank{rank}.safetensors", paddle.DataParallel(model), own)
    for name, shard in (("plans", with_plans), ("unreduced", by_hand_without_all_reduce)):
        if dist.get_rank() == 0:
            record(root / name / "reference.safetensors", *build())
        model, x = build()
        record(root / name / "ranks/rank{rank}.safetensors", shard(model), x)
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
