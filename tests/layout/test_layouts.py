import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import simmesh as sm
from simmesh.layout import Layout, as_placements, format_placements
from simmesh.testing import cases
from tests.support import cut_up, distribute, golden, put_together

MESH = sm.ProcessMesh.parse("dp=2,mp=2")
DTYPES = [*map(np.dtype, "?bBhHiIlLefdgFDG"), np.dtype(ml_dtypes.bfloat16)]


def arange(shape):
    return np.arange(int(np.prod(shape)), dtype=np.float32).reshape(shape)


def assert_holds(tensor, recorded):
    blocks = {str(rank): block for rank, block in tensor.locals().items()}
    found = {r: {"shape": list(b.shape), "values": b.ravel().tolist()} for r, b in blocks.items()}
    assert found == recorded


def test_ranks_hold_what_they_do_in_paddle_pytorch_and_jax():
    for case in golden("layouts.json"):
        mesh = sm.ProcessMesh(case["mesh"])
        assert_holds(
            sm.shard_tensor(arange(case["shape"]), mesh, case["placements"]), case["locals"]
        )


def test_reshards_end_as_they_do_in_paddle():
    for case in golden("reshards.json"):
        source = sm.shard_tensor(arange(case["shape"]), sm.ProcessMesh(case["mesh"]), case["src"])
        assert_holds(
            sm.reshard(source, sm.ProcessMesh(case["dst_mesh"]), case["dst"]), case["locals"]
        )


@given(cases())
def test_shard_tensor_and_dtensor_from_local_keep_the_value(case):
    for tensor in (sm.shard_tensor(*case), distribute(*case)):
        assert (tensor.shape, tensor.process_mesh) == (case.array.shape, case.mesh)
        assert tensor.placements == case.placements
        np.testing.assert_array_equal(put_together(tensor), case.array)
        np.testing.assert_array_equal(tensor.numpy(), case.array)
    assert list(as_placements(format_placements(case.placements))) == case.placements
    assert sm.ProcessMesh.parse(str(case.mesh)) == case.mesh


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_survives_every_kind_of_step(dtype):
    array = (arange((5, 3)) * 8).astype(dtype)
    tensor = sm.shard_tensor(array, MESH, "S0,P")
    for placements in ("S1,S0", "Pavg,Pmax", "S0/2,Pprod", "Pmin,R"):
        tensor = sm.reshard(tensor, MESH, placements)
    whole = sm.reshard(tensor, "x=3 [5,1,2]", "S0").numpy()
    assert whole.dtype == dtype
    np.testing.assert_array_equal(whole, array)


def test_a_partial_made_of_a_whole_value():
    def terms(placement):
        blocks = sm.shard_tensor(np.array([-1.0, 0.1]), "x=3", placement).locals()
        return [block.tolist() for block in blocks.values()]

    assert terms("P") == [[-1, 0.1], [0, 0], [0, 0]]
    assert terms("Pprod") == [[-1, 0.1], [1, 1], [1, 1]]
    assert terms("Pmax") == terms("Pmin") == terms("Pavg") == [[-1, 0.1]] * 3
    assert sm.shard_tensor(np.array(0.1), "x=3", "Pavg").item() == 0.1


def test_sub_meshes_keep_their_dims_and_equality_ignores_names():
    mesh = sm.ProcessMesh([[3, 1], [0, 2]], ["dp", "mp"])
    assert mesh[1] == mesh.get_mesh_with_dim("dp", 1) == sm.ProcessMesh([[0, 2]])
    assert [str(sub) for sub in mesh.sub_meshes("mp")] == ["dp=2,mp=1 [3,0]", "dp=2,mp=1 [1,2]"]
    assert mesh.groups("dp") == [[3, 0], [1, 2]]
    assert sm.ProcessMesh([0, 1]) != sm.ProcessMesh([[0, 1]])


def test_a_layout_needs_no_data():
    layout = Layout(sm.ProcessMesh.parse("x=256,y=256"), "S0,S0", (10**12 + 1,))
    assert layout.local_shape(0) == (15_258_790,)


def test_the_callers_arrays_are_neither_shared_nor_frozen():
    array = np.ones((2, 2))
    made = [sm.shard_tensor(array, MESH, "R,R"), sm.to_tensor(array)]
    made.append(sm.dtensor_from_local(dict.fromkeys(range(4), array), MESH, "R,R"))
    array += 1
    for tensor in made:
        tensor.numpy()[:] = 5
        assert (tensor.numpy() == 1).all()
        assert not tensor.locals()[0].flags.writeable


def _locals(array, placements, **changes):
    blocks = cut_up(array, MESH, as_placements(placements))
    return blocks | {int(name[1:]): block for name, block in changes.items()}


BAD_INPUT = {
    "duplicate rank 1": lambda: sm.ProcessMesh([[0, 1], [1, 2]]),
    "rows of a mesh": lambda: sm.ProcessMesh([[0, 1], [2]]),
    "negative": lambda: sm.ProcessMesh([0, -1]),
    "2 distinct dim names": lambda: sm.ProcessMesh([[0, 1]], ["a", "a"]),
    "limit of 65,536": lambda: sm.ProcessMesh.parse("a=1000000,b=1000000"),
    "dp=2,mp=4": lambda: sm.ProcessMesh.parse("dp:2"),
    "size 0": lambda: sm.ProcessMesh.parse("dp=0"),
    "its dims are dp, mp": lambda: MESH.sub_meshes("ep"),
    "S0 on dp=2,mp=2 .* 2 dim": lambda: sm.shard_tensor(arange(4), MESH, "S0"),
    "S1,R .* out of range .* S0 to S0": lambda: sm.shard_tensor(arange(4), MESH, "S1,R"),
    "its own shard order": lambda: sm.shard_tensor(arange(4), MESH, "S0@1,S0"),
    "cannot read the placement 'X'": lambda: sm.shard_tensor(arange(4), MESH, "X,R"),
    "at least 1": lambda: sm.Shard(0, split_factor=0),
    "unknown reduce type": lambda: sm.Partial("mean"),
    "holds numbers": lambda: sm.shard_tensor(["a"], MESH, "R,R"),
    "only real floats": lambda: sm.shard_tensor([1], MESH, "R,R", requires_grad=True),
    "different meshes.* S0 on d0=2 .* sm.reshard": lambda: (
        sm.shard_tensor(arange(4), sm.ProcessMesh([0, 1]), "S0")
        + sm.shard_tensor(arange(4), MESH, "R,R")
    ),
    r"rank 0 has \(1,\) but should have \(2,\)": lambda: sm.dtensor_from_local(
        {0: arange(1), 1: arange(3)}, "x=2", "S0"
    ),
    "ranks 2 and 3 are replicas .* as P": lambda: sm.dtensor_from_local(
        _locals(arange(4), "S0,R", r3=arange(2)), MESH, "S0,R"
    ),
    "one array for each rank": lambda: sm.dtensor_from_local({0: arange(1)}, "x=2", "S0"),
    "one dtype": lambda: sm.dtensor_from_local({0: arange(1), 1: np.ones(1)}, "x=2", "S0"),
    "not whole": lambda: sm.dtensor_from_local({0: [1], 1: [2]}, "x=2", "Pavg").numpy(),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD_INPUT[message]()
