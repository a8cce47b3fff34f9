"""The groups of tokens are part of the model, so their number must not come from the mesh."""

import numpy as np

import simmesh as sm

MESH = "ep=4"


def expert():
    return sm.nn.Sequential(sm.nn.Linear(16, 32), sm.nn.SiLU(), sm.nn.Linear(32, 16))


def build(mesh):
    gate = sm.moe.TopKGate(16, num_expert=2, world_size=4, capacity_factor=1.0)
    model = sm.moe.MoELayer(16, [expert() for _ in range(8)], gate)
    optimizer = sm.optim.AdamW(0.01, model.parameters())
    sm.ExpertParallel("ep").apply(model, mesh)

    batches = np.random.default_rng(0).standard_normal((3, 32, 16), dtype=np.float32)
    loader = sm.shard_dataloader(list(batches), mesh, shard_dims="ep")
    return sm.Scenario(model, optimizer, loader, lambda net, x: sm.nn.mse_loss(net(x), x))
