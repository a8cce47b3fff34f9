"""Each spelling, evaluated by the stack that it is for, must give every rank our indices.

This needs torch, jax and paddle, so pytest runs it only when it is named.
"""

import os
from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings

from simmesh.layout import Layout, ProcessMesh
from simmesh.layout.placement import REDUCE_TYPES, Partial
from simmesh.show.spelling import in_jax, in_paddle, in_pytorch
from tests.show.layouts import layouts
from tests.stacks.launch import paddle_ranks

pytestmark = pytest.mark.one_process
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "24")
PARTIALS = tuple(map(Partial, REDUCE_TYPES))


def numbered(layout):
    return np.arange(layout.size, dtype="float32").reshape(layout.shape)


@settings(max_examples=200)
@given(layouts(partials=PARTIALS))
def test_pytorch(layout):
    import torch
    import torch.distributed as dist
    import torch.distributed.tensor as dtensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    code, note = in_pytorch(layout)
    if code is None:
        return
    placements = eval(code, vars(dtensor.placement_types).copy())
    whole, kinds = numbered(layout), dict(layout.partials)
    reductions = {dim: p.reduce_op[:4] for dim, p in enumerate(placements) if p.is_partial()}
    assert reductions == kinds
    plain = [dtensor.Replicate() if p.is_partial() else p for p in placements]
    raised = False
    for rank in layout.mesh.ranks:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.mesh.size)
        try:
            mesh = dtensor.DeviceMesh("cpu", layout.mesh.mesh.tolist())
            tensor = dtensor.distribute_tensor(torch.tensor(whole), mesh, plain, src_data_rank=None)
            dtensor.DTensor.from_local(tensor.to_local(), mesh, placements)  # takes the Partials
            try:
                dtensor.distribute_tensor(torch.tensor(whole), mesh, plain)
            except AssertionError:
                raised = True
        finally:
            dist.destroy_process_group()
        np.testing.assert_array_equal(tensor.to_local().numpy(), whole[layout.index(rank)])
    assert raised == bool(note)


@pytest.mark.parametrize(("first", "second"), list(product(REDUCE_TYPES, repeat=2)))
def test_pytorch_takes_just_those_pairs_of_partials_that_get_a_spelling(first, second):
    from torch.distributed.tensor import Partial as TorchPartial
    from torch.distributed.tensor._utils import assert_no_mixed_partial_types

    layout = Layout(ProcessMesh.parse("dp=2,tp=2"), [Partial(first), Partial(second)], (4,))
    with nullcontext() if in_pytorch(layout).code else pytest.raises(ValueError, match="Mixed"):
        assert_no_mixed_partial_types([TorchPartial(first), TorchPartial(second)])


@settings(max_examples=300)
@given(layouts(partials=PARTIALS[:2]))
def test_jax(layout):
    import jax
    from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

    if (code := in_jax(layout).code) is None:
        return
    names, whole = layout.mesh.dim_names, numbered(layout)
    mesh = Mesh(np.array(jax.devices())[layout.mesh.mesh], names, (AxisType.Explicit,) * len(names))
    sharding = NamedSharding(mesh, eval(code, {"PartitionSpec": PartitionSpec}))
    assert sharding.spec.unreduced == {names[dim] for dim, _ in layout.partials}
    sharding = sharding.update(spec=sharding.spec.update(unreduced=frozenset()))
    for device, index in sharding.devices_indices_map(layout.shape).items():
        np.testing.assert_array_equal(whole[index], whole[layout.index(device.id)])


def paddle_cases():
    entries = ["R", "S0", "S1", "S0/2", "S1/3", "P", "Pmax"]
    pairs = [*map(",".join, product(entries, repeat=2)), "S0@1,S0@0", "S0/2@1,S0@0"]
    for shape in [(16, 12), (5, 3), (2, 7)]:
        yield from (Layout(ProcessMesh.parse("dp=2,tp=2"), pair, shape) for pair in pairs)
    for length, entry in product(range(1, 17), ["S0", "S0/2", "Pavg", "Pmin", "Pprod"]):
        yield Layout(ProcessMesh.parse("tp=4 [3,1,0,2]"), entry, (length,))


def be_a_paddle_rank():
    import paddle
    import paddle.distributed as dist

    dist.init_parallel_env()
    rank = dist.get_rank()
    for layout in paddle_cases():
        code, note = in_paddle(layout)
        if code is None:
            continue
        whole, mesh, raised = numbered(layout), dist.ProcessMesh(layout.mesh.mesh.tolist()), 0
        try:
            block = dist.shard_tensor(paddle.to_tensor(whole), mesh, eval(code))._local_value()
        except ValueError:
            raised = 1
        anywhere = paddle.to_tensor([raised])
        dist.all_reduce(anywhere)
        assert bool(anywhere.item()) == bool(note), layout
        if not raised:
            assert tuple(block.shape) == layout.local_shape(rank), layout
            if 0 not in block.shape and not layout.partials:
                np.testing.assert_array_equal(block.numpy(), whole[layout.index(rank)], str(layout))


def test_paddle():
    paddle_ranks(__file__, 4)


if __name__ == "__main__":
    be_a_paddle_rank()
