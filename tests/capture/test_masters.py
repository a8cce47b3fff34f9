"""Finding the parameters in an optimizer's flat copy, held to where they were really put."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import mark

from simmesh.capture.masters import locate

pytestmark = mark.one_process


def model(kinds, rng):
    constant = {"gain": np.ones, "bias": np.zeros}
    return [constant.get(kind, rng.standard_normal)(size) for kind, size in kinds]


def owners(segments, size):
    """For each element of the copy, its parameter and its place there."""
    found = [None] * size
    for at, length, parameter, start in segments:
        found[at : at + length] = [(parameter, start + n) for n in range(length)]
    return found


@given(
    st.lists(
        st.tuples(st.sampled_from(["weight", "gain", "bias"]), st.integers(2, 90)), min_size=1
    ),
    st.integers(1, 4),
    st.randoms(use_true_random=False),
)
def test_each_ranks_slice_is_found_in_any_order_of_the_parameters(kinds, ranks, random):
    rng = np.random.default_rng(0)
    before = model([("weight", 70), *kinds], rng)
    after = [parameter + 1e-3 * rng.standard_normal(parameter.size) for parameter in before]
    order = random.sample(range(len(before)), len(before))
    truth = [(index, n) for index in order for n in range(before[index].size)]
    truth += [None] * (-len(truth) % ranks)
    for places in np.split(np.arange(len(truth)), ranks):
        expected = [truth[place] for place in places]
        old, new = (
            np.array([values[each[0]][each[1]] if each else 0 for each in expected])
            for values in (before, after)
        )
        found = owners(locate((old, before), (new, after)), len(expected))
        assert found == expected


def test_a_result_that_is_copied_back_wrongly_does_not_move_the_gradients():
    rng = np.random.default_rng(0)
    before = model([("weight", 80), ("gain", 8), ("weight", 80)], rng)
    old = np.concatenate(before)
    new = old + 1e-3 * rng.standard_normal(old.size)
    swapped = [new[88:], before[1], new[:80]]
    found = locate((old, before), (new, swapped))
    assert found == [(0, 80, 0, 0), (80, 8, 1, 0), (88, 80, 2, 0)]


def test_parameters_that_stay_equal_are_told_apart_by_their_order():
    before, after = [np.ones(8), np.ones(8)], [np.linspace(0.9, 1.1, 8)] * 2
    moments = (before[0], before), (after[0], after)
    first = locate(*moments)
    assert first + locate(*moments, first) == [(0, 8, 0, 0), (0, 8, 1, 0)]


def test_a_wide_copy_of_narrow_parameters_is_found():
    copy = np.random.default_rng(0).standard_normal(200).astype(np.float32)
    moment = copy[50:], np.split(copy.astype(np.float16), 2)
    assert locate(moment, moment) == [(0, 50, 0, 50), (50, 100, 1, 0)]


def test_a_tensor_that_is_no_copy_is_not_found():
    rng = np.random.default_rng(0)
    moment = rng.standard_normal(50), model([("weight", 80), ("bias", 8)], rng)
    assert locate(moment, moment) == []
