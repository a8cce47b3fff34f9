"""Aligning by value raises no false alarm, whatever the arrangement, and excuses no bug."""

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from tests.dumps.stacks import stacks

pytestmark = pytest.mark.one_process
# A drawn stack is small enough to read, and shrinking one takes minutes.
unshrunk = settings(phases=[Phase.generate])


def matrices(run):
    return [name for name, array in run.items() if array.ndim > 1]


@unshrunk
@given(stacks)
def test_a_correct_run_matches_in_every_tensor(stack):
    report = stack.check(stack.deal(stack.result()))
    assert [str(finding) for finding in report.tensors if not finding.matches] == []
    assert report.coverage.ranks == stack.mesh.ranks


@unshrunk
@given(stacks, st.data())
def test_a_wrong_value_on_one_rank(stack, data):
    ranks = stack.deal(stack.result())
    held = data.draw(st.sampled_from(list(ranks.values())))
    piece = held[data.draw(st.sampled_from(list(held)))]
    assume(piece.any())  # padding may be anything
    piece.flat[data.draw(st.sampled_from(np.flatnonzero(piece).tolist()))] += 6
    assert stack.check(ranks).first


@unshrunk
@given(stacks, st.data())
def test_two_rows_swapped_in_one_tensor_only(stack, data):
    run = stack.result()
    name = data.draw(st.sampled_from(matrices(run)))
    rows = run[name].reshape(-1, run[name].shape[-1])
    pair = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=2, max_size=2, unique=True))
    rows[pair] = rows[pair[::-1]]
    # Of a weight and its gradient, no data says which one has the order that was meant.
    assert stack.check(stack.deal(run)).first.name in (name, f"grad.{name}")


@unshrunk
@given(stacks, st.sampled_from(["attn.k", "attn.v"]), st.sampled_from(["0.attn.k", "1.attn.v"]))
def test_a_gradient_on_the_wrong_parameter(stack, ours, theirs):
    run, names = stack.result(), [f"grad.layers.{at}.weight" for at in (f"0.{ours}", theirs)]
    assume(names[0] != names[1])
    run[names[0]], run[names[1]] = run[names[1]], run[names[0]]
    assert stack.check(stack.deal(run)).first.name in names


@unshrunk
@given(stacks, st.data())
def test_a_piece_that_no_rank_holds(stack, data):
    ranks = stack.deal(stack.result())
    held = data.draw(st.sampled_from(list(ranks.values())))
    name = data.draw(st.sampled_from([n for n in held if "norm.w" not in n and "ln.k" not in n]))
    lost = held[name]
    holders = [own for own in ranks.values() if np.array_equal(own.get(name), lost)]
    # An output that is not recorded at all is only listed as not compared.
    assume(lost.any() and (lost.ndim < 3 or stack.dp * stack.cp * stack.micro_batches > 1))
    for own in holders:
        del own[name]
    assert stack.check(ranks).first
