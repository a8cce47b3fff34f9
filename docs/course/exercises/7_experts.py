"""Exercise 7. Make this a verified expert-parallel model: 8 experts on the mesh ep=4.

It has two faults. It does not compute what one rank computes, and every rank holds every expert.
Mend both, keep the capacity, and send at most 12,000 bytes a step. This file is a scenario, so
`simmesh verify` takes it as it is.
"""

import numpy as np

import simmesh as sm

MESH = "ep=4"


def expert():
    return sm.nn.Sequential(sm.nn.Linear(16, 32), sm.nn.SiLU(), sm.nn.Linear(32, 16))


def build(mesh):
    groups = mesh.get_dim_size("ep")
    gate = sm.moe.TopKGate(16, num_expert=8 // groups, world_size=groups, capacity_factor=1.0)
    model = sm.moe.MoELayer(16, [expert() for _ in range(8)], gate)
    optimizer = sm.optim.AdamW(0.01, model.parameters())
    sm.parallelize(model, optimizer, mesh)

    batches = np.random.default_rng(0).standard_normal((3, 32, 16), dtype=np.float32)
    loader = sm.shard_dataloader(list(batches), mesh, shard_dims="ep")
    return sm.Scenario(model, optimizer, loader, lambda net, x: sm.nn.mse_loss(net(x), x))
