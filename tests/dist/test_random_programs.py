import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.comm.processes import alone
from simmesh.testing import meshes
from tests.dist import model


def spawned(mesh, program):
    def on_rank():
        position = mesh.ranks.index(sm.dist.get_rank())
        return model.run_rank(program[position], position, sm.dist)

    return sm.spawn(on_rank, mesh)


def assert_as_the_model_says(mesh, program):
    expected = model.model(mesh, program)
    event("deadlocks" if expected is None else "finishes")
    if expected is None:
        with pytest.raises(sm.DeadlockError) as caught:
            spawned(mesh, program)
        assert "then a deadlock" in str(caught.value.timeline)
        return
    results = spawned(mesh, program)
    assert tuple(results) == mesh.ranks
    for log, right in zip(results.values(), expected, strict=True):
        for arrays, right_arrays in zip(log, right, strict=True):
            for array, right_array in zip(arrays, right_arrays, strict=True):
                np.testing.assert_array_equal(array, right_array, strict=True)


@given(st.data())
def test_a_program_gives_what_the_model_gives(data):
    mesh = data.draw(meshes(max_size=8))
    program = data.draw(model.programs(mesh))
    assert model.model(mesh, program) is not None
    assert_as_the_model_says(mesh, program)


@settings(max_examples=2 * settings().max_examples)
@given(st.data())
def test_a_damaged_program_finishes_or_deadlocks_as_the_model_says(data):
    mesh = data.draw(meshes(max_size=6).filter(lambda mesh: mesh.size > 1))
    assert_as_the_model_says(mesh, data.draw(model.damaged(mesh, data.draw(model.programs(mesh)))))


def test_bits_trace_picture_and_error_are_those_of_one_process():
    def program():
        rank = sm.dist.get_rank()
        x = sm.to_tensor(np.random.default_rng(rank).normal(size=(40, 30)), "float32")
        x = sm.dist.shift(x.T, "b").sum(0, keepdims=True) + sm.dist.all_reduce(x.T)
        x = sm.dist.all_gather(sm.dist.reduce_scatter(x, "a", 1).T, "a")
        return sm.dist.all_reduce(x.astype("bfloat16"), "b", "avg").numpy().tobytes()

    def stuck():
        program()
        sm.dist.recv(1, "a") if sm.dist.get_rank("a") else sm.dist.barrier()

    def observed():
        with sm.trace() as log:
            results = sm.spawn(program, mesh)
        with pytest.raises(sm.DeadlockError) as caught:
            sm.spawn(stuck, mesh)
        return results, str(log), results.timeline.svg(), str(caught.value)

    mesh = "a=3,b=2 [4,0,5,2,1,3]"
    with alone():
        expected = observed()
    assert observed() == expected
