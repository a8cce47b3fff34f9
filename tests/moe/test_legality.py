"""The legality rules against recorded outputs, and against trying every thread order."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simmesh.moe import routing
from simmesh.moe.legality import is_legal, why_illegal
from tests.moe.routing_cases import RECORDED

pytestmark = pytest.mark.one_process


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["op"])
def test_recorded_outputs(case):
    op, args = case["op"], case["args"]
    ours = getattr(routing, op)(**args)
    for output in [ours, case["serial"], *case["others"]]:
        assert why_illegal(op, output, **args) is None
    for output in case["illegal"]:
        assert not is_legal(op, output, **args)
    if op != "assign_pos":  # Paddle fills each expert's places from the back
        assert ours.tolist() == case["serial"]


def test_the_examples_in_paddles_documentation():
    assert is_legal("number_count", [2, 0, 2, 0, 0, 0], numbers=[[0, 2], [0, 2]], upper_range=6)
    assert is_legal("assign_pos", [2, 0, 3, 1], x=[[0, 2], [0, 2]], cum_count=[2, 2, 4, 4])
    limit = {"expert_count": [1, 2, 2, 8, 3, 6], "capacity": [5, 5, 5], "n_worker": 2}
    assert routing.limit_by_capacity(**limit).tolist() == [1, 2, 2, 4, 3, 3]
    assert is_legal("limit_by_capacity", [1, 2, 2, 4, 3, 3], **limit)
    prune = {"gate_idx": [1, 3, 3, 3, 3, 2, 1, 1], "expert_count": [0, 3, 1, 3, 0, 0, 0, 0]}
    prune |= {"n_expert": 8, "n_worker": 1}
    assert routing.prune_gate_by_capacity(**prune).tolist() == [1, 3, 3, 3, -1, 2, 1, 1]
    assert is_legal("prune_gate_by_capacity", [1, 3, 3, 3, -1, 2, 1, 1], **prune)


# Each thread of Paddle's kernels makes one atomic subtraction, so an order of threads is all
# that can vary. These run the threads one at a time.


def assign_in(order, x, cum_count):
    end, pos = list(cum_count), [None] * cum_count[-1]
    for slot in order:
        if x[slot] >= 0:
            end[x[slot]] -= 1
            pos[end[x[slot]]] = slot
    return tuple(pos)


def limit_in(order, expert_count, capacity, n_worker):
    left, granted = list(capacity), [None] * len(expert_count)
    for thread in order:
        expert = thread % len(capacity)
        granted[thread] = max(0, min(left[expert], expert_count[thread]))
        left[expert] -= expert_count[thread]
    return tuple(granted)


def prune_in(order, gate_idx, expert_count, n_expert, n_worker):
    left, pruned = list(expert_count), list(gate_idx)
    for slot in order:
        if gate_idx[slot] >= 0:
            left[gate_idx[slot]] -= 1
            pruned[slot] = gate_idx[slot] if left[gate_idx[slot]] >= 0 else -1
    return tuple(pruned)


def assert_accepts_exactly(op, run, n_thread, values, **args):
    reachable = {run(order, **args) for order in itertools.permutations(range(n_thread))}
    candidates = itertools.product(values, repeat=len(next(iter(reachable))))
    assert {output for output in candidates if is_legal(op, output, **args)} == reachable


few_ids = st.lists(st.integers(-1, 1), max_size=4)


@given(few_ids)
def test_assign_pos_against_every_order(x):
    cum_count = [x.count(0), x.count(0) + x.count(1)]
    values = range(-1, len(x)) if len(x) == 4 else range(-1, len(x) + 1)
    assert_accepts_exactly("assign_pos", assign_in, len(x), values, x=x, cum_count=cum_count)


@given(st.sampled_from([(1, 3), (2, 2), (3, 1), (4, 1)]), st.data())
def test_limit_by_capacity_against_every_order(shape, data):
    (n_worker, n_expert), n = shape, shape[0] * shape[1]
    assert_accepts_exactly(
        "limit_by_capacity",
        limit_in,
        n,
        range(-1, 4) if n == 3 else range(4),
        expert_count=data.draw(st.lists(st.integers(0, 3), min_size=n, max_size=n)),
        capacity=data.draw(st.lists(st.integers(0, 7), min_size=n_expert, max_size=n_expert)),
        n_worker=n_worker,
    )


@given(few_ids, st.tuples(st.integers(0, 3), st.integers(0, 3)))
def test_prune_gate_by_capacity_against_every_order(ids, quota):
    args = {"gate_idx": ids, "expert_count": quota, "n_expert": 1, "n_worker": 2}
    assert_accepts_exactly("prune_gate_by_capacity", prune_in, len(ids), range(-1, 3), **args)


ASSIGN = "assign_pos", {"x": [1, 0, -1, 1], "cum_count": [1, 3]}
LIMIT = "limit_by_capacity", {"expert_count": [3, 3], "capacity": [4], "n_worker": 2}
PRUNE = (
    "prune_gate_by_capacity",
    {"gate_idx": [0, 0, 1], "expert_count": [1, 1], "n_expert": 2, "n_worker": 1},
)


@pytest.mark.parametrize(
    ("case", "output", "reason"),
    [
        (ASSIGN, [1, 0], "output has shape [2], but must have [3]"),
        (ASSIGN, [1.0, 0.0, 3.0], "must hold integers"),
        (ASSIGN, np.array([1, 0, 2**64 - 1], np.uint64), "beyond int64"),
        (ASSIGN, [1, 0, 4], "output[2] is 4, but x has only slots 0 to 3"),
        (ASSIGN, [0, 1, 3], "a slot that chose expert 1, but that place belongs to expert 0"),
        (ASSIGN, [1, 2, 3], "output[1] is 2, a slot that is dropped"),
        (ASSIGN, [1, 3, 3], "slot 3 appears 2 times, and slot 0 is missing"),
        (LIMIT, [4, 0], "output[0] is 4, but that worker asked for 3"),
        (LIMIT, [3, 0], "grants 3 slots, but a capacity of 4 and a demand of 6 give 4"),
        (LIMIT, [2, 2], "serves workers [0, 1] in part"),
        (PRUNE, [1, 0, -1], "output[0] is 1, but gate_idx[0] is 0"),
        (PRUNE, [0, 0, 1], "expert 0 keeps 2 slots, but a quota of 1 and a demand of 2 give 1"),
        (
            ("number_count", {"numbers": [1], "upper_range": 2}),
            [0, 2],
            "every thread order gives 1",
        ),
    ],
)
def test_the_reason_names_the_rule(case, output, reason):
    assert reason in why_illegal(case[0], output, **case[1])


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        ("sort", {}, "op is 'sort'; choose one of number_count, assign_pos"),
        ("assign_pos", {"x": [0]}, "assign_pos takes x, cum_count"),
        ("assign_pos", {"x": [0], "cum_count": [2]}, "cum_count[0] is 2"),
    ],
)
def test_a_bad_question_is_an_error_and_not_a_verdict(op, args, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        is_legal(op, [0], **args)
