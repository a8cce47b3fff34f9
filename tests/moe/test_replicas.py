"""Replicas that route differently have a bug, which MoELayer must not hide."""

import numpy as np
import pytest

import simmesh as sm


class Times(sm.nn.Layer):
    def __init__(self, factor):
        self.factor = factor

    def forward(self, x):
        return self.factor * x


class OwnRoutes(sm.nn.Layer):
    """Rank r sends its two tokens to `routes[r]`, and claims that all ranks do the same."""

    def __init__(self, routes):
        self.routes = np.reshape(routes, (-1, 1))

    def forward(self, x):
        by_rank = sm.shard_tensor(self.routes, x.process_mesh, "S0")
        return np.ones((2, 1)), sm.local_map(lambda own: own, "R")(by_rank)


def outputs(routes):
    layer = sm.moe.MoELayer(1, [Times(1.0), Times(2.0)], OwnRoutes(routes))
    y = layer(sm.shard_tensor(np.ones((2, 1)), "mp=2", "R"))
    return [block.ravel().tolist() for block in y.locals().values()]


def test_each_replica_follows_its_own_routes():
    assert outputs([[0, 1], [0, 1]]) == [[1, 2], [1, 2]]
    assert outputs([[0, 1], [1, 0]]) == [[1, 2], [2, 1]]


def test_replicas_whose_experts_would_have_other_shapes_are_named():
    with pytest.raises(sm.LayoutError, match=r"ranks 0 and 1 .* \[2, 0\] and \[0, 2\] rows"):
        outputs([[0, 0], [1, 1]])
