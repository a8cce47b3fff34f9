"""Paddle's spellings, used as its own tests use them."""

import numpy as np
import pytest

import simmesh as sm

X = np.arange(10.0).reshape(5, 2)


@pytest.fixture
def default_mesh():
    sm.set_mesh("dp=2,mp=2")
    yield sm.get_mesh()
    sm.set_mesh(None)


class WithFlags(sm.PlanBase):
    def apply(self, layer, process_mesh, shard_weight, shard_bias):
        if shard_weight:
            layer.weight = sm.shard_tensor(layer.weight, process_mesh, "R,S1")
        if shard_bias:
            layer.bias = sm.shard_tensor(layer.bias, process_mesh, "R,S0")


class WithList(sm.PlanBase):
    def apply(self, layer, process_mesh, shard_param_list):
        flags = [name in (shard_param_list or [name]) for name in ("weight", "bias")]
        WithFlags().apply(layer, process_mesh, *flags)


@pytest.mark.parametrize("plan", [WithFlags(), WithList(), sm.ColWiseParallel()])
def test_a_plan_of_ones_own_on_the_default_mesh(default_mesh, plan):
    model = sm.nn.Sequential(*(sm.nn.Linear(2, 2) for _ in range(3)))
    optimizer, before = sm.optim.SGD(0.1, model.parameters()), model(X).numpy()
    plans = {"0": plan, "1.weight": plan, "2.bias": plan}
    sm.parallelize(model, optimizer, config={"mp_config": {"parallelize_plan": plans}})
    assert [str(p.placements[1]) for p in model.parameters()] == ["S1", "S0", "S1", "R", "R", "S0"]
    assert {p.process_mesh for p in optimizer.parameters} == {default_mesh}
    np.testing.assert_allclose(model(X).numpy(), before)


def test_parallelize_with_no_mesh_at_all_says_where_to_give_one():
    with pytest.raises(ValueError, match="set_mesh"):
        sm.parallelize_model(sm.nn.Linear(2, 2))


def test_stop_gradient_cuts_a_result_off_the_tape():
    x = sm.shard_tensor(X, "dp=2", "S0", stop_gradient=False)
    frozen = x * 2
    frozen.stop_gradient = True
    (frozen * x).sum().backward()
    assert np.array_equal(x.grad, 2 * X)


def test_a_stopped_parameter_is_still_placed_but_is_not_trained():
    model = sm.nn.Linear(2, 2)
    model.weight.stop_gradient = True
    optimizer, before = sm.optim.AdamW(0.1, model.parameters()), model.weight.numpy()
    sm.ColWiseParallel().apply(model, "mp=2")
    model(X).sum().backward()
    optimizer.step()
    assert model.weight.grad is None and np.array_equal(model.weight, before)
    assert str(model.weight.placements) == "S1" and model.bias.grad is not None
    model.weight.stop_gradient = False
    model(X).sum().backward()
    optimizer.step()
    assert (model.weight.numpy() < before).all()


def test_the_local_value_is_that_of_this_process_or_of_the_running_rank():
    x, pieces = sm.shard_tensor(X, "dp=4", "S0"), np.split(X, [2, 4, 5])
    mine = pieces[sm.process_index() if sm.process_index() < 4 else 0]
    assert np.array_equal(x._local_value(), mine) and x._local_shape == list(mine.shape)
    found = sm.spawn(lambda: (x._local_value().tolist(), x._local_shape), "dp=4")
    assert list(found.values()) == [(piece.tolist(), list(piece.shape)) for piece in pieces]
    assert sm.shard_tensor(X, sm.ProcessMesh([9, 8]), "S0")._local_value().shape == (3, 2)
    assert sm.to_tensor(X)._local_value().tolist() == X.tolist()


def test_reduce_type_dtensor_from_fn_and_num_or_sections():
    largest = sm.Partial(sm.ReduceType.kRedMax)
    x = sm.dtensor_from_fn(np.full, "a=2,b=2", [largest, sm.Shard(1)], (2, 6), fill_value=-1)
    assert str(x.placements) == "Pmax,S1" and (x.numpy() == -1).all()
    assert [part.shape[1] for part in sm.split(x, num_or_sections=[1, -1, 2], axis=1)] == [1, 3, 2]
    with pytest.raises(ValueError, match="do not make up"):
        sm.split(x, num_or_sections=[1, 2], axis=1)
