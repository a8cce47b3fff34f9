import contextlib
import pickle
import sys
import traceback

import numpy as np
import pytest

import simmesh as sm
from simmesh import dist

X = np.ones(3)


def report(program, mesh):
    with pytest.raises(sm.DeadlockError) as caught:
        sm.spawn(program, mesh)
    return str(caught.value)


def line(function, offset):
    return f"test_deadlocks.py:{function.__code__.co_firstlineno + offset}"


def test_a_ring_of_blocking_sends_is_a_cycle():
    def ring():
        dist.send(X, (dist.get_rank() + 1) % 3, "pp")

    assert report(ring, "pp=3").splitlines() == [
        "no rank of spawn(ring) on pp=3 can go on:",
        f"  ranks 0, 1, 2  send(float64 (3,)) to 1, 2, 0 over pp  {line(ring, 1)}",
        "They wait for each other in a cycle: 0 -> 1 -> 2 -> 0. A send waits for its recv: let one "
        "rank receive first, or use isend or shift.",
    ]


def test_an_absent_rank_is_named_and_equal_ranks_are_folded():
    def skip():
        if dist.get_rank() != 700:
            dist.all_reduce(X)

    first, waiting, finished, cause = report(skip, "dp=1000").splitlines()
    assert (
        waiting.split()
        == f"ranks 0-699, 701-999 all_reduce(float64 (3,)) over dp {line(skip, 2)}".split()
    )
    assert finished.split() == ["rank", "700", "finished"]
    assert "dp=1000" in first and cause.startswith("Rank 700 is absent")


def test_collectives_in_two_orders_over_two_dims_are_a_cycle():
    def crossed():
        for dim in ("dp", "tp")[:: 1 if dist.get_rank() in (0, 3) else -1]:
            dist.barrier(dim)

    assert "cycle: 0 -> 2 -> 3 -> 1 -> 0" in report(crossed, "dp=2,tp=2")


def test_a_rank_that_only_waits_for_the_cycle_is_not_in_it():
    assert "cycle: 7 -> 3 -> 7" in report(
        lambda: dist.recv(1 + (dist.get_rank("x") == 1)), "x=3 [5,7,3]"
    )


@pytest.mark.parametrize(
    ("usual", "odd", "what"),
    [
        (lambda: dist.all_reduce(X), lambda: dist.all_gather(X), "kind"),
        (lambda: dist.all_reduce(X), lambda: dist.barrier(), "kind"),
        (lambda: dist.all_reduce(X), lambda: dist.all_reduce(X[:1]), "shape"),
        (lambda: dist.all_reduce(X), lambda: dist.all_reduce(X.astype("float32")), "dtype"),
        (lambda: dist.all_reduce(X), lambda: dist.all_reduce(X, op="max"), "op"),
        (lambda: dist.all_gather(X[None]), lambda: dist.all_gather(X[:, None]), "shape"),
        (lambda: dist.all_gather(X[None]), lambda: dist.all_gather(X[None], axis=1), "axis"),
        (lambda: dist.broadcast(X, 0), lambda: dist.broadcast(X, 1), "src"),
        (lambda: dist.broadcast(X, 0), lambda: dist.broadcast(X[:1], 0), "shape"),
        (lambda: dist.shift(X), lambda: dist.shift(X, by=2), "by"),
    ],
)
def test_calls_that_do_not_fit(usual, odd, what):
    text = report(lambda: odd() if dist.get_rank() == 2 else usual(), "x=3")
    assert f"Ranks 0 and 2 meet in calls that differ in {what}." in text
    assert line(odd, 0) in text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dist.send(X, 1), "from rank 0 is never received"),
        (lambda: dist.isend(X, 1), "from rank 0 is never received"),
        (lambda: dist.isend(X, 1).wait(), "from rank 0 is never received"),
        (lambda: dist.recv(1), "to rank 0 is never sent"),
        (lambda: dist.irecv(1), "to rank 0 is never sent"),
        (lambda: dist.send(X, 0), "Rank 0 waits for itself"),
    ],
)
def test_a_message_without_its_other_end(call, cause):
    text = report(lambda: dist.get_rank() or (call() and None), "x=2")
    assert cause in text and line(call, 0) in text


def test_a_rank_that_skips_a_backward_collective():
    def skip():
        x = sm.to_tensor(X, requires_grad=True)
        arrived = dist.shift(x)
        (arrived if dist.get_rank() else x).sum().backward()

    text = report(skip, "x=2")
    assert "the backward pass of shift(" in text and line(skip, 2) in text


def test_the_gradients_of_two_calls_do_not_cross():
    def crossed():
        x = sm.to_tensor(X, requires_grad=True)
        [dist.shift(x), dist.shift(2 * x)][dist.get_rank()].sum().backward()

    assert "the call that they are the gradient of" in report(crossed, "x=2")


def test_a_long_report_is_cut_but_keeps_the_ranks_at_fault():
    def ragged():
        rank = dist.get_rank()
        dist.all_gather(np.ones(rank, "float32" if rank == 37 else "float64"))

    text = report(ragged, "x=40")
    assert len(text.splitlines()) == 15 and "float32 (37,)" in text and "and 28 more" in text


def test_a_rank_that_raises_gives_its_own_traceback_and_the_others_unwind():
    unwound = []

    def program():
        try:
            dist.barrier()
            if dist.get_rank() in (2, 3):
                raise KeyError(dist.get_rank())
            dist.barrier()
        finally:
            unwound.append(dist.get_rank())
            if dist.get_rank() < 2:
                dist.barrier()

    with pytest.raises(KeyError) as caught:
        sm.spawn(program, "x=4")
    told = "".join(traceback.format_exception(caught.value))
    assert caught.value.args == (2,) and "Raised on rank 2 of x=4" in told
    assert "raise KeyError(dist.get_rank())" in told
    assert sorted(unwound) == list(range(sm.process_index(), 4, sm.process_count()))
    assert sm.spawn(lambda: dist.all_reduce(1), "x=4")[3] == 4


def test_a_rank_that_exits_does_not_end_the_script():
    assert "Rank 1 is absent" in report(
        lambda: sys.exit() if dist.get_rank() else dist.barrier(), "x=2"
    )
    assert sm.spawn(lambda: dist.get_rank() or sys.exit(0), "x=2") == {0: None, 1: 1}
    with pytest.raises(SystemExit, match="3"):
        sm.spawn(lambda: sys.exit(3), "x=2")


def test_a_rank_that_retries_for_ever_does_not_hang():
    def stubborn():
        while True:
            with contextlib.suppress(BaseException):
                return dist.recv(1 - dist.get_rank())

    assert "cycle: 0 -> 1 -> 0" in report(stubborn, "x=2")


def test_the_error_can_go_to_another_process():
    with pytest.raises(sm.DeadlockError) as caught:
        sm.spawn(lambda: dist.recv(0), "x=2")
    drawn = str(caught.value.timeline)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), str(copy.timeline)) == (str(caught.value), drawn)
