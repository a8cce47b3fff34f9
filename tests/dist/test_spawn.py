import copy
import functools
import json
import random
import warnings

import numpy as np
import pytest

import simmesh as sm
from simmesh import dist
from tests.support import calls, launch, slope

X = np.arange(6.0).reshape(2, 3)


def test_ranks_are_numbers_and_peers_are_positions():
    def program():
        first = dist.broadcast(dist.get_rank(), 0)
        return dist.get_rank("a"), dist.get_world_size("a"), dist.get_world_size(), first

    assert sm.spawn(program, "a=2,b=1 [5,2]") == {5: (0, 2, 2, 5), 2: (1, 2, 2, 5)}


@pytest.mark.parametrize(
    "call",
    [
        dist.all_reduce,
        dist.all_gather,
        dist.reduce_scatter,
        dist.shift,
        lambda x: dist.broadcast(x, 0),
        lambda x: dist.all_to_all([x] * dist.get_world_size())[0],
        lambda x: (dist.isend(x, dist.get_rank()), dist.recv(dist.get_rank()))[1],
    ],
)
@pytest.mark.parametrize("mesh", ["x=1", "x=2"])
def test_the_same_kind_comes_out_and_nothing_is_shared(call, mesh):
    def program():
        x = X.copy()
        y, tensor = call(x), call(sm.to_tensor(x))
        y += dist.get_rank() + 1
        dist.barrier()
        assert type(y) is np.ndarray and isinstance(tensor, sm.Tensor) and (x == X).all()
        return (y - tensor.numpy()).max()

    assert all(more == rank + 1 for rank, more in sm.spawn(program, mesh).items())


def test_scalars():
    found = sm.spawn(lambda: (dist.all_reduce(0.5), dist.all_gather(dist.get_rank())), "x=3")[1]
    assert isinstance(found[0], float) and found[0] == 1.5 and found[1].tolist() == [0, 1, 2]


def test_isend_sends_the_values_that_it_was_given():
    def program():
        if dist.get_rank():
            dist.barrier()
            return [dist.recv(0).item() for _ in range(3)]
        buffer = np.zeros(1)
        for buffer[0] in range(3):
            dist.isend(buffer, 1)
        return dist.barrier()

    assert sm.spawn(program, "x=2")[1] == [0, 1, 2]


def test_only_the_source_of_a_broadcast_needs_data():
    found = sm.spawn(lambda: dist.broadcast(X if dist.get_rank() else None, 1), "x=2")
    np.testing.assert_array_equal(found[0], X)


def test_each_rank_has_its_own_grad_mode():
    def program():
        w = sm.to_tensor(X, requires_grad=True)
        if dist.get_rank() == 0:
            with sm.no_grad():
                dist.barrier()
                return (w * 2).requires_grad, dist.barrier()
        dist.barrier()
        return (w * 2).requires_grad, dist.barrier()

    assert sm.spawn(program, "x=2") == {0: (False, None), 1: (True, None)}


def test_each_rank_has_its_own_copy_of_the_random_stream():
    def draw():
        return sm.dropout(np.ones(64), 0.5).numpy().tobytes()

    def program():
        first = draw()
        sm.seed(dist.get_rank())
        dist.barrier()
        return first, draw()

    sm.seed(7)
    found, first = sm.spawn(program, "x=3"), draw()
    for rank in range(3):
        sm.seed(rank)
        assert found[rank] == (first, draw())


@pytest.mark.parametrize("draw", [np.random.rand, random.random])
def test_a_generator_that_ranks_share_is_warned_of(draw):
    with pytest.warns(UserWarning, match="default_rng"):
        sm.spawn(draw, "x=8")
    with warnings.catch_warnings(action="error"):
        sm.spawn(draw, "x=1")
        sm.spawn(lambda: np.random.default_rng(0).random(), "x=8")


def test_shift_and_all_to_all_have_the_true_gradients():
    xs = list(np.random.default_rng(0).normal(size=(3, 6, 2)))

    def run(*arrays):
        def program():
            rank = dist.get_rank()
            x = sm.to_tensor(arrays[rank], requires_grad=rank != 1)
            y = sm.tanh(dist.shift(x, by=2) * (rank + 1)) * x
            first, _, last = dist.all_to_all([y[:rank], y[rank:4], y[4:]])
            loss = (first**2).sum() + (last**3).sum()
            loss.backward()
            return loss, x.grad

        return sm.spawn(program, "x=3")

    def total(*arrays):
        return sum(loss.item() for loss, _ in run(*arrays).values())

    found, direction = run(*xs), np.random.default_rng(1).normal(size=(6, 2))
    assert found[1][1] is None
    for rank in (0, 2):
        expected = slope(total, xs, rank, direction)
        np.testing.assert_allclose((found[rank][1].numpy() * direction).sum(), expected, rtol=1e-6)


def test_a_backward_pass_may_recompute_a_collective():
    class Checkpoint(sm.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return dist.shift(x * x)

        @staticmethod
        def backward(ctx, grad):
            x = sm.to_tensor(ctx.saved_tensor()[0].numpy(), requires_grad=True)
            with sm.enable_grad():
                dist.shift(x * x).backward(grad)
            return x.grad

    def program():
        x = sm.to_tensor(X, requires_grad=True)
        (Checkpoint.apply(x) * dist.get_rank()).sum().backward()
        return x.grad.numpy()

    for rank, grad in sm.spawn(program, "x=3").items():
        np.testing.assert_array_equal(grad, 2 * X * ((rank + 1) % 3))


def test_a_model_from_outside_is_copied_or_used_by_one_rank():
    layers = [sm.nn.Linear(3, 1, dtype="float64") for _ in range(8)]

    def gradient(layer):
        layer(X).sum().backward()
        return layer.bias.grad.item()

    assert sm.spawn(lambda: gradient(copy.deepcopy(layers[0])), "x=8")[7] == 2
    assert sm.spawn(lambda: gradient(layers[dist.get_rank()]), "x=8")[7] == 2
    with pytest.raises(ValueError, match="Each rank needs its own parameters"):
        sm.spawn(lambda: gradient(layers[0]), "x=8")


def test_ranks_may_not_overwrite_one_parameter():
    weight = sm.to_tensor(X, requires_grad=True)
    with pytest.raises(ValueError, match="Each rank needs its own parameters"):
        sm.spawn(lambda: weight.set_value(X * dist.get_rank()), "x=8")


@pytest.mark.parametrize("as_given", [lambda grad: grad, sm.Tensor.numpy])
def test_data_parallel_training_equals_training_on_the_whole_batch(as_given):
    data = np.random.default_rng(0).normal(size=(6, 3))

    def train(rows, average):
        model = sm.nn.Sequential(sm.nn.Linear(3, 4, dtype="float64"), sm.nn.Tanh())
        optimizer = sm.optim.AdamW(0.1, model.parameters(), 0.8)
        for _ in range(3):
            (model(rows) ** 2).mean().backward()
            for parameter in model.parameters():
                parameter.grad = average(as_given(parameter.grad))
            optimizer.step()
            optimizer.clear_grad()
        return model.parameters()[0].numpy()

    average = functools.partial(dist.all_reduce, op="avg")
    found = sm.spawn(lambda: train(np.split(data, 3)[dist.get_rank()], average), "dp=3")
    np.testing.assert_allclose(found[2], train(data, lambda grad: grad))


def test_a_rank_sees_its_own_block_of_a_sharded_tensor():
    sharded = sm.shard_tensor(X, "x=2", "S1")
    found = sm.spawn(lambda: dist.all_gather(sharded._local_value(), axis=1).numpy(), "x=2")
    np.testing.assert_array_equal(found[1], X)


def test_a_line_is_traced_once_and_as_a_reshard_is():
    with sm.trace() as expected:
        terms = sm.shard_tensor(np.ones((5, 4)), "dp=2,tp=3", "R,P")
        sm.reshard(sm.reshard(terms, "dp=2,tp=3", "R,S0"), "dp=2,tp=3", "R,R")
        sm.reshard(terms, "dp=2,tp=3", "R,R")

    def program():
        dist.all_gather(dist.reduce_scatter(np.ones((5, 4)), "tp"), "tp")
        with sm.trace() as own:
            dist.all_reduce(np.ones((5, 4)), "tp")
        return calls(own)

    with sm.trace() as log:
        found = sm.spawn(program, "dp=2,tp=3")
    assert log.collectives == expected.collectives
    assert found[4] == [("all_reduce", "tp")]


BYTES = """
import json
import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
import simmesh as sm
from simmesh.dist import *

sent, original = [], pkl5.Intracomm.Isend

def counting(comm, data, *args):
    sent.append(data.nbytes)
    return original(comm, data, *args)

pkl5.Intracomm.Isend = counting
x, found = np.ones((7, 3)), {}
for call in CALLS:
    for dim in (None, "a"):
        def program():
            me, n = get_rank(dim), get_world_size(dim)
            eval(call)
        sent.clear()
        with sm.trace() as log:
            sm.spawn(program, "a=2,b=2")
        found[f"{call} {dim}"] = MPI.COMM_WORLD.allreduce(sum(sent)), log.bytes
sm.process_index() or print(json.dumps(found))
"""


@pytest.mark.one_process
def test_with_one_process_a_rank_the_traced_bytes_are_those_handed_to_mpi():
    cases = [
        "all_reduce(x, dim)",
        "all_gather(x[:me], dim)",
        "reduce_scatter(x, dim, 1)",
        "broadcast(x, 1, dim)",
        "all_to_all(np.split(x, range(me, me + n - 1)), dim)",
        "shift(sm.to_tensor(x, requires_grad=True), dim, -1).sum().backward()",
        "isend(x[:me], (me + 1) % n, dim), recv((me - 1) % n, dim)",
    ]
    done = launch("-c", f"CALLS = {cases}\n{BYTES}", processes=4)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert len(found) == 14 and all(moved == traced > 0 for moved, traced in found.values()), found


GRAD = sm.to_tensor(X, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.all_reduce(X, "pp"), "all_reduce: .* no dim 'pp': its dims are dp, tp"),
        (lambda: dist.get_rank("pp"), "get_rank: .* no dim 'pp'"),
        (lambda: dist.send(X, 2, "tp"), "send's dst is 2, .* along tp, from 0 to 1"),
        (lambda: dist.irecv(-1), "irecv's src is -1, .* modulo 4"),
        (lambda: dist.broadcast(X, 4), "broadcast's src is 4"),
        (lambda: dist.broadcast(X, "tp"), "src must be an integer, not 'tp'"),
        (lambda: dist.broadcast(None, 0), "broadcast takes one array"),
        (lambda: dist.all_reduce({"a": X}), "all_reduce takes one array"),
        (lambda: dist.all_reduce([GRAD]), "all_reduce takes one array"),
        (lambda: dist.all_reduce(X, op="mean"), "no op 'mean': use one of sum, avg"),
        (lambda: dist.all_reduce(1, op="avg"), "cast it to a float"),
        (lambda: dist.all_gather(X, axis=2), "axis 2 is out of range"),
        (lambda: dist.reduce_scatter(1.0), "reshape it first"),
        (lambda: dist.all_to_all([X], "tp"), "a list of 2 pieces"),
        (lambda: dist.all_to_all(X, "tp"), "Split first"),
        (lambda: dist.all_to_all([X, [1]], "tp"), "give all one dtype"),
        (lambda: dist.all_reduce(GRAD), "all_reduce has no gradient, .*sm.PyLayer"),
        (lambda: dist.isend(GRAD, 0), "isend has no gradient"),
        (lambda: dist.mark("F", 0), "at least 1"),
        (lambda: sm.spawn(print, "x=2"), "inside a rank program"),
        (lambda: sm.shard_tensor(X, "x=2", "R"), "only its own rank's"),
    ],
)
def test_bad_input_names_the_call_and_the_fix(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sm.spawn(call, "dp=2,tp=2")


def test_calls_in_the_wrong_place():
    with pytest.raises(ValueError, match=r"sm.dist.all_reduce works only inside .*sm.spawn"):
        dist.all_reduce(GRAD)
    with pytest.raises(TypeError, match="takes a function"):
        sm.spawn("x=2", print)
    sharded = sm.shard_tensor(X, "x=2", "S0")
    with pytest.raises(ValueError, match="takes a rank's own block"):
        sm.spawn(lambda: dist.all_gather(sharded), "x=2")


def test_a_result_that_cannot_travel():
    if sm.process_count() == 1:
        assert sm.spawn(lambda: lambda: 3, "x=2")[1]() == 3
    else:
        with pytest.raises(TypeError, match="cannot go to the other processes"):
            sm.spawn(lambda: lambda: 3, "x=2")


def test_every_rank_gives_its_parameters_the_same_names():
    assert len(set(sm.spawn(lambda: sm.nn.Linear(1, 1).weight.name, "x=8").values())) == 1
