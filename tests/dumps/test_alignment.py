"""Aligning by value raises no false alarm, whatever the arrangement, and excuses no bug."""

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import simmesh as sm
from tests.compare.cases import normal
from tests.dumps.stacks import Stack, stacks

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


def in_one_buffer(run, ranks):
    """As FSDP1 keeps them: all weights end to end and cut evenly, and their gradients alike."""
    held = {rank: {n: a for n, a in run.items() if a.ndim == 3} for rank in range(ranks)}
    for prefix in ("", "grad."):
        flat = np.concatenate(
            [run[prefix + n].ravel() for n in run if n.startswith("layers") and "weight" in n]
        )
        for rank, piece in enumerate(np.split(np.pad(flat, (0, -len(flat) % ranks)), ranks)):
            held[rank][f"{prefix}flat"] = piece
    return held


@pytest.mark.parametrize("ranks", [2, 5, 7])
def test_a_flat_buffer_of_many_weights(ranks):
    stack = Stack(dp=ranks, roles=False)
    run = stack.result()
    report = stack.check(in_one_buffer(run, ranks))
    assert report.ok and report.coverage.counts["gradient"] == 8, str(report)
    run[name := "grad.layers.1.attn.k.weight"] *= ranks
    first = stack.check(in_one_buffer(run, ranks)).first
    assert (first.name, first.cause) == (name, "scaled")


@pytest.mark.parametrize("stacked", ["reference", "ranks"])
def test_experts_that_one_side_stacks(stacked):
    def run(experts, gradients, as_one):
        held = {}
        for prefix, arrays in (("", experts), ("grad.", gradients)):
            apart = {f"{prefix}experts.{n}.up": array for n, array in enumerate(arrays)}
            held |= {f"{prefix}experts.w": arrays.swapaxes(1, 2).copy()} if as_one else apart
            held["experts.out"] = normal(2, (8, 16))
        return held

    def first(gradients):
        halves = enumerate(zip(np.split(weights, 2), np.split(gradients, 2), strict=True))
        ranks = {rank: run(*own, stacked == "ranks") for rank, own in halves}
        return sm.check(run(weights, right, stacked == "reference"), ranks, "ep=2").first

    weights, right = normal(0, (4, 12, 16)), normal(1, (4, 12, 16))
    assert first(right) is None
    assert first(right[[0, 1, 3, 2]]).role == "gradient"
