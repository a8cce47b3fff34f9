"""A Megatron-style MLP, written rank by rank: `simmesh verify examples/megatron_mlp.py`."""

import numpy as np

import simmesh as sm

MESH = "dp=2,mp=2"


class ParallelMLP(sm.nn.Layer):
    def __init__(self, mesh):
        up, down = sm.nn.Linear(8, 32, bias=False), sm.nn.Linear(32, 8, bias=False)
        self.up = sm.shard_tensor(up.weight, mesh, "R,S1")
        self.down = sm.shard_tensor(down.weight, mesh, "R,S0")

    def forward(self, x):
        def on_each_rank(x, up, down):
            return sm.silu(x @ up) @ down

        # A rank has some of the hidden units, so its result is one term of a sum: P over mp.
        terms = sm.local_map(on_each_rank, "S0,P", ["S0,R", "R,S1", "R,S0"])(x, self.up, self.down)
        return sm.reshard(terms, x.process_mesh, "S0,R")


class Net(sm.nn.Layer):
    def __init__(self, mlp):
        self.embed = sm.nn.Linear(8, 8)
        self.mlp = mlp
        self.head = sm.nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.mlp(self.embed(x)))


def build(mesh, mlp=ParallelMLP):
    model = Net(mlp(mesh))
    rng = np.random.default_rng(0)
    data = [(rng.random((6, 8), "float32"), rng.random((6, 2), "float32")) for _ in range(3)]
    return sm.Scenario(
        model,
        sm.optim.AdamW(0.01, model.parameters()),
        sm.shard_dataloader(data, mesh, shard_dims="dp"),
        loss=lambda model, batch: sm.nn.mse_loss(model(batch[0]), batch[1]),
    )
