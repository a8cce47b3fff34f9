import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simmesh as sm
from simmesh.testing import cases, meshes, placements
from tests.support import calls, distribute, golden, held_indices, put_together

MESH = sm.ProcessMesh.parse("dp=2,mp=3")


@st.composite
def chains(draw):
    """A case, and layouts to take it through: on its mesh, on sub-meshes and on any other."""
    case = draw(cases())
    mesh, chain = case.mesh, []
    for _ in range(draw(st.integers(1, 4))):
        sub_meshes = st.sampled_from(mesh.sub_meshes(draw(st.integers(0, mesh.ndim - 1))))
        mesh = draw(st.one_of(st.just(mesh), st.just(case.mesh), sub_meshes, meshes()))
        chain.append((mesh, draw(placements(mesh, case.array.ndim))))
    return case, chain


def check_chain(case, chain):
    tensor = source = distribute(*case, requires_grad=True)
    for mesh, wanted in chain:
        tensor = sm.reshard(tensor, mesh, wanted)
        assert (tensor.process_mesh, tensor.placements) == (mesh, wanted)
        np.testing.assert_array_equal(put_together(tensor), case.array)
    cotangent = np.random.default_rng(0).integers(-9, 9, case.array.shape).astype(float)
    (tensor * cotangent).sum().backward()
    assert source.grad.placements == [
        sm.Replicate() if p.is_partial() else p for p in case.placements
    ]
    np.testing.assert_array_equal(put_together(source.grad), cotangent)


@given(chains())
def test_any_chain_keeps_the_value_and_the_gradient(drawn):
    check_chain(*drawn)


def test_no_more_collectives_than_pytorch():
    for case in golden("collectives.json"):
        mesh = sm.ProcessMesh(case["mesh"])
        tensor = sm.shard_tensor(np.ones(case["shape"]), mesh, case["src"])
        with sm.trace() as log:
            sm.reshard(tensor, mesh, case["dst"])
        assert len(log.collectives) <= sum(case["collectives"].values()), case
        if len(log.collectives) == 1:
            assert log.counts() == case["collectives"]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        # The array is 6 x 6 float32, 144 bytes.
        ("R,S0", "R,R", [("all_gather", "mp", 2 * 2 * 144)]),
        ("R,S0", "R,S1", [("all_to_all", "mp", 2 * 96)]),
        ("R,S0", "R,S0/2", [("all_to_all", "mp", 2 * 4 * 24)]),
        ("S1,P", "S1,R", [("all_reduce", "mp", 2 * 2 * 144)]),
        ("S0,P", "S0,S0", [("reduce_scatter", "mp", 2 * 144)]),
        ("P,R", "S1,R", [("reduce_scatter", "dp", 3 * 144)]),
        ("R,R", "S0,P", []),
    ],
)
def test_the_trace_gives_kind_dim_and_bytes(source, target, expected):
    with sm.trace() as log:
        tensor = sm.reshard(sm.shard_tensor(np.ones((6, 6), "f"), MESH, source), MESH, target)
        tensor.numpy(), tensor.locals(), repr(tensor)
    assert [(c.kind, c.mesh_dim, c.bytes) for c in log.collectives] == expected


@given(st.data())
def test_between_meshes_a_rank_is_sent_just_what_it_lacks(data):
    source = data.draw(cases(reduce_types=()))
    target = data.draw(
        cases(shape=source.array.shape, reduce_types=()).filter(lambda c: c.mesh != source.mesh)
    )

    def held(case):
        ids = np.arange(case.array.size).reshape(case.array.shape)
        return {
            case.mesh.mesh[at]: set(np.ravel(ids[held_indices(ids.shape, *case[1:], at)]))
            for at in np.ndindex(*case.mesh.shape)
        }

    tensor, before = sm.shard_tensor(*source), held(source)
    with sm.trace() as log:
        sm.reshard(tensor, *target[1:])
    assert set(calls(log)) <= {("send_recv", None)}
    assert log.bytes == 8 * sum(
        len(ids - before.get(rank, set())) for rank, ids in held(target).items()
    )


def test_the_trace_uses_the_names_of_the_mesh_in_hand():
    for name in ("dp", "ep"):
        with sm.trace() as log:
            sm.relu(sm.shard_tensor(np.ones(4), f"{name}=2", "P"))
        assert calls(log) == [("all_reduce", name)]


def test_terms_are_summed_in_mesh_order():
    terms = dict(zip([3, 1, 0, 2], np.float32([1e8, 1, -1e8, 1]), strict=True))
    tensor = sm.dtensor_from_local(terms, sm.ProcessMesh(list(terms)), "P")
    assert sm.reshard(tensor, tensor.process_mesh, "R").item() == tensor.item() == 1


def test_a_column_then_row_parallel_mlp_has_one_all_reduce_each_way():
    rng = np.random.default_rng(0)
    shapes = {"R": (4, 6), "S1": (6, 8), "S0": (8, 6)}
    x, up, down = (sm.shard_tensor(rng.normal(size=s), "mp=4", p, True) for p, s in shapes.items())
    with sm.trace() as forward:
        loss = (sm.reshard(sm.relu(x @ up) @ down, "mp=4", "R") ** 2).mean()
    with sm.trace() as backward:
        loss.backward()
    assert calls(forward) == calls(backward) == [("all_reduce", "mp")]


def test_replicas_share_one_array():
    mesh = sm.ProcessMesh.parse("dp=64,mp=2")
    gathered = sm.reshard(sm.exp(sm.shard_tensor(np.ones((64, 2)), mesh, "S0,R")), mesh, "R,R")
    assert len(gathered.value.blocks.arrays) == 1
