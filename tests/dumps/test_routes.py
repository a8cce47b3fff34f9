"""A route that flips within rounding is no bug; any other change of route is."""

import numpy as np
import pytest

from simmesh.compare.routing import RouteChanges, classify_routes
from tests.compare.cases import BF16, normal
from tests.dumps.folders import check_folder, dump, verdicts

pytestmark = pytest.mark.one_process
SCORES = np.float32([[0.9, 0.5, 0.5 - 1e-7, 0.1]])
ROW = 5  # the token with the tie


@pytest.mark.parametrize(
    ("wanted", "chosen", "flipped"),
    [
        ([0, 1], [0, 2], True),
        ([0, 1], [2, 0], True),  # top-k need not be sorted
        ([1, 2], [2, 1], True),
        ([0, 1], [1, 0], False),
        ([0, 1], [0, 3], False),
        ([1, 2], [1, 1], False),
        ([0, 1], [0, -1], False),
        ([0, 1], [0, 4], False),
    ],
)
def test_classify_routes(wanted, chosen, flipped):
    changes = classify_routes(np.array([wanted]), np.array([chosen]), SCORES)
    assert changes == (RouteChanges((0,), ()) if flipped else RouteChanges((), (0,)))


def test_the_margin_follows_the_precision():
    scores, ids = np.float32([[1, 0.99]]), (np.array([0]), np.array([1]))
    assert classify_routes(*ids, scores).misrouted == (0,)
    assert classify_routes(*ids, scores, precision=BF16).flipped == (0,)
    # By the run's own scores there was no tie.
    assert classify_routes(*ids, scores, np.float32([[1.02, 0.98]]), BF16).misrouted == (0,)


def test_shapes_that_do_not_go_together():
    with pytest.raises(ValueError, match="do not go with"):
        classify_routes(np.zeros(3, int), np.zeros(3, int), SCORES)


def moe(nudge, astray=None):
    """A top-1 layer in which one token's two best experts are `nudge` apart."""
    x, experts, scores = normal(0, (16, 8)), normal(1, (4, 8, 8)), normal(2, (16, 4))
    scores[ROW] = [3, 3 + nudge, 0, 0]
    ids = scores.argmax(axis=1)
    if astray is not None:
        ids[astray] = scores[astray].argmin()
    out = np.einsum("ti,tio->to", x, experts[ids])
    return {"router.scores": scores, "router.ids": ids, "out": out, "loss": np.square(out).mean()}


def without_loss(run):
    return {name: array for name, array in run.items() if name != "loss"}


@pytest.mark.parametrize("routes", [{"router.ids": "router.scores"}, None])
def test_a_flip_and_its_own_token_are_a_match(tmp_path, routes):
    dump(tmp_path, without_loss(moe(-3e-7)), without_loss(moe(3e-7)), routes=routes)
    report = check_folder(tmp_path)
    assert report.ok
    assert [finding.cause for finding in report.tensors] == [None, "tie_flip", "tie_flip"]


def test_what_a_flip_leaves_unjudged_is_no_match(tmp_path):
    first = check_folder(dump(tmp_path, moe(-3e-7), moe(3e-7))).first
    assert (first.name, first.cause) == ("router.ids", "tie_flip")
    assert "no bug" in first.fix


def test_a_flip_does_not_excuse_another_token(tmp_path):
    report = check_folder(dump(tmp_path, moe(-3e-7), moe(3e-7, astray=9)))
    assert verdicts(report)["router.ids"] == verdicts(report)["out"] == (False, "unexplained")
    assert "token 9 went astray" in report.first.message


def test_a_named_cause_behind_a_flip_comes_first(tmp_path):
    reference, result = moe(-3e-7), moe(3e-7)
    result["loss"] = 2 * reference["loss"]
    first = check_folder(dump(tmp_path, reference, result)).first
    assert (first.name, first.cause) == ("loss", "scaled")


def test_a_flip_does_not_excuse_another_tokens_output(tmp_path):
    result = moe(3e-7) | {"out": moe(3e-7, astray=9)["out"]}
    first = check_folder(dump(tmp_path, moe(-3e-7), result)).first
    assert (first.name, first.cause) == ("out", "unexplained")
    assert "flipped token 5" in first.fix


def test_in_16_bits_what_follows_a_flip_is_undecided(tmp_path):
    def rounded(run):
        return {name: a if a.dtype.kind == "i" else a.astype(BF16) for name, a in run.items()}

    reference, result = rounded(moe(-0.02)), rounded(moe(0.02))
    result["loss"] = rounded({"loss": 1.3 * reference["loss"]})["loss"]
    report = check_folder(dump(tmp_path, reference, result))
    assert (report.ok, report.undecided) == (True, ("loss",))
    astray = check_folder(dump(tmp_path, reference, rounded(moe(0.02, astray=9))))
    assert "token 9 went astray" in astray.first.message
