"""Each example equals its one-rank run, and with its classic bug it does not."""

import re

import pytest

import simmesh as sm
from tests.support import ROOT

EXAMPLES = {path.stem: path.read_text() for path in sorted(ROOT.glob("examples/ranks/*.py"))}


def checked(source):
    example = {}
    exec(source, example)
    step, mesh = example["step"], example["MESH"]
    return sm.check(sm.spawn(step, re.sub(r"\d+", "1", mesh))[0], sm.spawn(step, mesh), mesh)


def changed(name, right, wrong):
    assert EXAMPLES[name].count(right) == 1
    return EXAMPLES[name].replace(right, wrong)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_matches_one_rank(name, capsys):
    exec(EXAMPLES[name], {"__name__": "__main__"})
    assert re.search(r"^\d+ tensors match", capsys.readouterr().out, re.MULTILINE)


# The example, the right code, the wrong code, and the first tensor that shows it.
BUGS = {
    "f is forgotten": ("tensor_parallel", "CopyToRanks.apply(x)", "x", "grad.input"),
    "g sums its gradient too": (
        "tensor_parallel",
        "return grad\n",
        'return sm.dist.all_reduce(grad, "tp")\n',
        "grad.down",
    ),
    "every rank adds the bias": (
        "tensor_parallel",
        "hidden @ down) + bias",
        "hidden @ down + bias)",
        "output",
    ),
    "the norm's gradient is not summed": (
        "sequence_parallel",
        'sm.dist.all_reduce(gain.grad, "tp")',
        "gain.grad",
        "grad.gain",
    ),
    "the mask counts the ring the wrong way": (
        "ring_attention",
        "rank - hop",
        "rank + hop",
        "output",
    ),
    "earlier hops are not rescaled": ("ring_attention", "np.exp(before - top)", "1", "output"),
    "the pieces are joined along the batch": (
        "ulysses",
        "cut=HEADS, join=TOKENS)",
        "cut=HEADS, join=0).reshape(2, 9, -1, 12)",
        "by_head",
    ),
    "a gradient meets the latest activations": (
        "pipeline_1f1b",
        "in_flight.popleft()",
        "in_flight.pop()",
        "grad.layers.3.weight",
    ),
    "each share is clipped by its own norm": (
        "zero",
        'sm.dist.all_reduce((grad**2).sum(), "dp")',
        "(grad**2).sum()",
        "step0.up",
    ),
    "experts' gradients are averaged as if they were copies": (
        "moe_dispatch",
        "experts.grad,",
        'experts.grad / sm.dist.get_world_size("ep"),',
        "grad.experts",
    ),
}


@pytest.mark.one_process
@pytest.mark.parametrize("bug", BUGS)
def test_the_classic_bug_is_found_where_it_starts(bug):
    *change, tensor = BUGS[bug]
    report = checked(changed(*change))
    assert not report.ok and report.first.name == tensor, report


@pytest.mark.parametrize(
    ("bug", "cause"),
    [
        ("f is forgotten", "unreduced"),
        ("g sums its gradient too", "scaled"),
        ("every rank adds the bias", "addend_repeated"),
    ],
)
@pytest.mark.one_process
def test_megatrons_bugs_are_named(bug, cause):
    assert checked(changed(*BUGS[bug][:3])).first.cause == cause


def test_every_example_has_a_bug():
    assert {name for name, *_ in BUGS.values()} == set(EXAMPLES)


def test_1f1b_deadlocks_with_blocking_sends():
    source = EXAMPLES["pipeline_1f1b"].replace("isend", "send").replace("task.wait()", "pass")
    with pytest.raises(sm.DeadlockError, match="cycle: 1 -> 2 -> 1"):
        checked(source)


def test_a_rank_that_gets_no_tokens_must_stay_in_the_backward_pass():
    starved = changed("moe_dispatch", "scores.numpy().argmax(1)", "scores.numpy()[:, :4].argmax(1)")
    assert checked(starved).ok
    short_cut = "    outputs = outputs if len(wanted) else outputs.detach()\n    returned = "
    with pytest.raises(sm.DeadlockError, match="the backward pass of all_to_all"):
        checked(starved.replace("    returned = ", short_cut))
