"""JAX's part of record_all: NamedSharding's layouts, on 8 CPU devices."""

import math
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from golden.record_all import cases, local, report


def partition_spec(placements, ndim):
    """For each axis, the mesh dims that cut it, outermost first."""
    axes = [[] for _ in range(ndim)]
    for dim, text in enumerate(placements):
        if text != "R":
            axis, _, order = text[1:].partition("@")
            axes[int(axis)].append((int(order or dim), f"d{dim}"))
    return PartitionSpec(*(tuple(name for _, name in sorted(dims)) or None for dims in axes))


def main(folder):
    for index, case in cases("layouts", "jax"):
        devices, shape = np.array(jax.devices())[np.array(case["mesh"])], case["shape"]
        mesh = Mesh(devices, tuple(f"d{dim}" for dim in range(devices.ndim)))
        sharding = NamedSharding(mesh, partition_spec(case["placements"], len(shape)))
        for shard in jax.device_put(
            np.arange(math.prod(shape)).reshape(shape), sharding
        ).addressable_shards:
            piece = local(np.asarray(shard.data))
            report(folder, "layouts", index, f"jax {jax.__version__}", shard.device.id, **piece)


if __name__ == "__main__":
    main(sys.argv[1])
