"""How `verify`'s time grows with the layers: `python -m benchmarks.verify_depth`."""

import time

import numpy as np

import simmesh as sm


def seconds(layers):
    """Of one step on stacked Linear layers in float32, with a plan key for each."""
    rows = np.random.default_rng(0).standard_normal((4, 8), np.float32)

    def build(mesh):
        model = sm.nn.Sequential(*(sm.nn.Linear(8, 8) for _ in range(layers)))
        optimizer = sm.optim.SGD(0.01, model.parameters())
        plans = sm.ColWiseParallel, sm.RowWiseParallel
        plan = {str(n): plans[n % 2]() for n in range(layers)}
        sm.parallelize(model, optimizer, mesh, mp_config={"parallelize_plan": plan})
        batches = sm.shard_dataloader([rows], mesh, shard_dims="dp")
        return sm.Scenario(model, optimizer, batches, lambda net, x: sm.nn.mse_loss(net(x), x))

    start = time.process_time()
    if not (report := sm.verify(build, "dp=2,mp=2")):
        raise SystemExit(f"a false alarm: {report}")
    return time.process_time() - start


if __name__ == "__main__":
    # By turns, so that a change in the machine's load hits all.
    runs = [[seconds(layers) for layers in (20, 200, 2000)] for _ in range(3)]
    few, some, many = np.min(runs, axis=0)
    print(f"CPU s: 20 layers {few:.3f}, 200 {some:.2f}, 2,000 {many:.1f}")
    print(f"ten times the layers take {some / few:.1f} and {many / some:.1f} times as long")
