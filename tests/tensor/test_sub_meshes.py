import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import simmesh as sm
from simmesh.layout import as_placements
from simmesh.testing import Case, cases
from tests.support import calls, distribute, put_together


@given(cases(reduce_types=["sum", "avg"]), st.integers(0, 2))
# Blocks of 1 and 2 rows, which the part's own split rule would make 2 and 1.
@example(Case(np.arange(9.0), sm.ProcessMesh.parse("a=2,b=4"), list(as_placements("S0,S0"))), 1)
def test_splitting_and_joining_keep_the_value_and_the_gradient(case, dim):
    dim %= case.mesh.ndim
    x = distribute(*case, requires_grad=True)
    parts = sm.moe_sub_mesh_tensors(x, case.mesh, dim, case.placements)
    assert [part.process_mesh for part in parts] == list(case.mesh.sub_meshes(dim))
    if case.placements[dim].is_shard() and not any(p.is_partial() for p in case.placements):
        blocks = x.locals()
        for part in parts:
            held = {value for rank in part.process_mesh.ranks for value in blocks[rank].flat}
            assert sorted(put_together(part).flat) == sorted(held)
    y = sm.moe_global_mesh_tensor([part * 2 for part in parts], case.mesh, case.placements, dim)
    assert y.placements == case.placements
    np.testing.assert_array_equal(put_together(y), 2 * case.array)
    y.backward(case.array)
    np.testing.assert_allclose(put_together(x.grad), 2 * case.array, rtol=1e-14)


def test_uneven_parts_have_their_own_shapes_and_nothing_is_sent():
    x = sm.shard_tensor(np.arange(15.0).reshape(5, 3), "ep=4,mp=2", "S0,S1")
    with sm.trace() as log:
        parts = sm.local_tensor_list_from_dtensor(x, x.process_mesh, 0, "S0,S1")
        whole = sm.dtensor_from_local_list(parts, x.process_mesh, "S0,S1", 0)
    assert [part.shape for part in parts] == [(2, 3), (2, 3), (1, 3), (0, 3)]
    assert (str(parts[0].placements), whole.shape, calls(log)) == ("R,S1", (5, 3), [])


@pytest.mark.parametrize("placements", ["S0,R", "S0,S0", "S0,S1"])
def test_parts_of_any_lengths_and_places_are_joined(placements):
    arrays = np.split(np.arange(14.0).reshape(7, 2), [1, 1])
    parts = [sm.shard_tensor(a, "x=2 [4,0]", "S1", requires_grad=True) for a in arrays]
    whole = sm.moe_global_mesh_tensor(parts, "ep=3,mp=2", placements, "ep")
    np.testing.assert_array_equal(put_together(whole), np.concatenate(arrays))
    (whole**2).sum().backward()
    for part, array in zip(parts, arrays, strict=True):
        np.testing.assert_array_equal(part.grad.numpy(), 2 * array)


def test_copies_each_add_to_the_gradient_and_an_unused_part_adds_nothing():
    x = sm.shard_tensor([1.0, 2.0], "ep=3", "R", requires_grad=True)
    first, second, _ = sm.moe_sub_mesh_tensors(x, x.process_mesh, 0, "R")
    (sm.reshard(3 * first, second.process_mesh, "R") + second**2).sum().backward()
    assert put_together(x.grad).tolist() == [5, 7]


@pytest.mark.parametrize(
    ("message", "arrays", "placements"),
    [
        ("needs 2 parts", [np.ones(2)], "S0"),
        ("cannot be joined", [np.ones((1, 2)), np.ones((1, 3))], "S0"),
        ("are replicas", [np.ones(2), np.zeros(2)], "R"),
    ],
)
def test_parts_that_do_not_fit_are_refused(message, arrays, placements):
    with pytest.raises(ValueError, match=message):
        sm.moe_global_mesh_tensor(arrays, "ep=2", placements)
