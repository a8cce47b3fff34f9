"""JAX with forced host devices."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.speed import jobs


def _mesh(*shape):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(np.prod(shape)))
    return Mesh(np.reshape(jax.devices(), shape), tuple("ab"[: len(shape)]))


def _inputs(inner, ranks):
    mesh, specs = _mesh(ranks), [(), (None, "a"), ("a", None)]
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]
    return jax.device_put(jobs.mlp_inputs(inner), shardings)


def _loss(x, up, down):
    return ((jax.nn.relu(x @ up) @ down) ** 2).mean()


def verdict():
    loss, gradients = jax.jit(jax.value_and_grad(_loss, (1, 2)))(*_inputs(256, 4))
    jobs.require_close([loss, *gradients], jobs.mlp_gradients(*jobs.mlp_inputs(256)))


def reshards(even):
    if not even:
        return None  # JAX refuses an axis that does not divide
    mesh = _mesh(2, 2)

    def sharding(ndim, axes):
        dims = [
            tuple(n for n, a in zip("ab", axes, strict=True) if a == axis) for axis in range(ndim)
        ]
        return NamedSharding(mesh, PartitionSpec(*[names or None for names in dims]))

    def round_trip(array, source, target):
        placed = jax.device_put(array, sharding(array.ndim, source))
        return np.asarray(jax.device_put(placed, sharding(array.ndim, target)))

    return jobs.cases_a_second(round_trip, 3000, even)


def step(ranks):
    x, *weights = _inputs(1024, ranks)

    @jax.jit
    def updated(x, up, down):
        d_up, d_down = jax.grad(_loss, (1, 2))(x, up, down)
        return up - jobs.RATE * d_up, down - jobs.RATE * d_down

    def train():
        weights[:] = jax.block_until_ready(updated(x, *weights))

    return jobs.step_milliseconds(train, lambda: weights)
