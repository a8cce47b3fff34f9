"""Our layouts against live DTensor's, over random meshes, shapes and placements."""

import math

import numpy as np
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from golden.record_torch import distribute
from simmesh.layout import Layout, ProcessMesh


@st.composite
def layouts(draw):
    sizes = draw(
        st.lists(st.integers(1, 5), min_size=1, max_size=3).filter(lambda s: math.prod(s) <= 30)
    )
    mesh = ProcessMesh(np.reshape(draw(st.permutations(range(math.prod(sizes)))), sizes))
    shape = draw(st.lists(st.integers(0, 13), min_size=1, max_size=3))
    shards = [f"S{axis}{factor}" for axis in range(len(shape)) for factor in ("", "", "/2", "/3")]
    return Layout(mesh, [draw(st.sampled_from(["R", *shards])) for _ in sizes], shape)


def dtensor_piece(layout, rank):
    """Cutting a piece takes no communication, so one process can be each rank in turn."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.mesh.size)
    try:
        mesh = DeviceMesh("cpu", layout.mesh.mesh.tolist())
        return distribute(layout.shape, mesh, list(map(repr, layout.placements))).to_local().numpy()
    finally:
        dist.destroy_process_group()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(layouts())
def test_every_rank_holds_what_dtensor_gives_it(layout):
    whole = np.arange(layout.size, dtype="float32").reshape(layout.shape)
    for rank in layout.mesh.ranks:
        np.testing.assert_array_equal(
            whole[layout.index(rank)], dtensor_piece(layout, rank), strict=True
        )
