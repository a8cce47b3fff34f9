"""Random layouts with everything that a picture has to cope with."""

import math

import numpy as np
from hypothesis import strategies as st

from simmesh.layout import Layout, P, Partial, ProcessMesh, R, Shard

PARTIALS = (P, Partial("max"))


@st.composite
def meshes(draw, sizes=(1, 2, 2, 3, 4), most=24):
    shapes = st.lists(st.sampled_from(sizes), min_size=1, max_size=3)
    shape = draw(shapes.filter(lambda shape: math.prod(shape) <= most))
    ranks = draw(st.permutations(range(math.prod(shape))))
    return ProcessMesh(np.reshape(ranks, shape), ["dp", "pp", "tp"][: len(shape)])


@st.composite
def placed(draw, mesh, shape, partials=PARTIALS):
    orders = draw(st.none() | st.permutations(range(mesh.ndim))) or [None] * mesh.ndim
    cuts = [(axis, factor) for axis in range(len(shape)) for factor in (1, 1, 2)]
    placements = [
        draw(st.sampled_from([*(Shard(*cut, order) for cut in cuts), R, *partials]))
        for order in orders
    ]
    return Layout(mesh, placements, shape)


def shapes(most_axes=4):
    return st.lists(st.sampled_from([8, 12, 5, 2, 1, 48, 0]), max_size=most_axes).filter(
        lambda shape: math.prod(shape) <= 5000
    )


@st.composite
def layouts(draw, **kinds):
    return draw(placed(draw(meshes()), draw(shapes()), **kinds))


@st.composite
def reshards(draw):
    mesh, shape = draw(meshes()), draw(shapes(3))
    return draw(placed(mesh, shape)), draw(placed(mesh, shape))
