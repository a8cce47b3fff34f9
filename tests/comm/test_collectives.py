"""The plain collectives on small numbers, and what the trace says of work beside them."""

import numpy as np
import pytest

import simmesh as sm
from simmesh.comm import collectives
from tests.support import calls

BLOCKS = [np.array([[1, 2]]), np.array([[10, 20]])]


def lists(blocks):
    return [block.tolist() for block in blocks]


def test_each_collective_on_two_ranks():
    rows, columns = sm.Shard(0), sm.Shard(1)
    assert lists(collectives.all_gather(BLOCKS, rows)) == [[[1, 2], [10, 20]]] * 2
    assert lists(collectives.all_reduce(BLOCKS, "sum")) == [[[11, 22]]] * 2
    assert lists(collectives.reduce_scatter(BLOCKS, "sum", columns)) == [[[11]], [[22]]]
    assert lists(collectives.all_to_all(BLOCKS, rows, columns)) == [[[1], [10]], [[2], [20]]]
    ragged = [np.array([1, 2, 3]), np.array([10])]
    counts = np.array([[1, 2], [1, 0]])
    assert lists(collectives.all_to_all_v(ragged, counts)) == [[1, 10], [2, 3]]


def test_an_average_that_is_not_whole_is_refused_on_every_process():
    terms = sm.dtensor_from_local({0: [2, 1], 1: [2, 2]}, "x=2", "Pavg")
    with pytest.raises(ValueError, match="not whole"):
        sm.reshard(terms, "x=2", "R")


def test_a_numpy_function_is_traced_and_a_look_is_not():
    x = np.arange(12.0).reshape(4, 3)
    t = sm.shard_tensor(x, "dp=2", "S0")
    with sm.trace() as looks:
        assert np.allclose(t, x) and np.array_equal(t, x) and np.shape(t) == (4, 3)
        np.testing.assert_allclose(t, np.asarray(t))
    with sm.trace() as log:
        median = np.median(t, axis=0)
    np.testing.assert_array_equal(median, np.median(x, axis=0))
    assert (calls(looks), calls(log), log.bytes) == ([], [("all_gather", "dp")], x.nbytes)


def test_micro_batches_are_those_of_the_global_batch_and_their_moves_are_traced():
    seen, w = [], sm.to_tensor(1.0, requires_grad=True)

    def loss(w, x):
        seen.append(lists(x.locals().values()))
        return (w * x).mean()

    with sm.trace() as log:
        sm.accumulate_gradients(w, sm.shard_tensor(np.arange(8.0), "dp=2", "S0"), loss, 2)
    assert seen == [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    assert [c.bytes for c in log.collectives if c.kind == "send_recv"] == [16, 16]
