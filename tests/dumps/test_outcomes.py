"""What is a note, what is a mismatch, what is undecided, and what proves nothing."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import simmesh as sm
from simmesh.formats import DumpError, write_safetensors
from simmesh.formats.stored import Origin, TensorFile, in_memory
from tests.compare.cases import BF16, normal, rounded_differently

pytestmark = pytest.mark.one_process
NAMES = ("w", "a.out", "b.out", "c.out", "grad.w")
STEP = {name: normal(seed, (8, 16)) for seed, name in enumerate(NAMES)}


def on_two(run, **pieces):
    """Data-parallel ranks. `pieces` replaces a tensor, named with _ for its dots, by a pair."""
    pairs = {n: np.split(a, 2) if n.endswith("out") else (a, a) for n, a in run.items()}
    pairs |= {name.replace("_", "."): pair for name, pair in pieces.items()}
    return {rank: {name: pair[rank] for name, pair in pairs.items()} for rank in range(2)}


def first_of(reference, ranks, mesh="dp=2", **options):
    first = sm.check(reference, ranks, mesh, **options).first
    return first and (first.name, first.cause)


def with_loss(run):
    return {n: run[n] for n in NAMES[:-1]} | {"loss": np.float32(3), "grad.w": run["grad.w"]}


def recorded(run, **origins):
    tensors = {name: in_memory(np.asarray(value)) for name, value in run.items()}
    tensors = {name: replace(t, origin=origins.get(name)) for name, t in tensors.items()}
    return TensorFile(Path("recorded"), tensors)


@pytest.mark.parametrize("losses", [(2, 4), (2, 5)], ids=["adds up", "weighted"])
def test_a_ranks_own_loss_is_a_note_and_hides_nothing(losses):
    reference, losses = with_loss(STEP), np.float32(losses)
    report = sm.check(reference, on_two(reference, loss=losses), "dp=2")
    assert report.ok and [finding.name for finding in report.tensors if finding.noted] == ["loss"]
    assert str(report) == "5 tensors match, 1 is a note"
    doubled = with_loss(STEP | {"grad.w": 2 * STEP["grad.w"]})
    assert first_of(reference, on_two(doubled, loss=losses)) == ("grad.w", "scaled")


def test_a_loss_that_nothing_follows_is_not_excused():
    reference = with_loss(STEP)
    del reference["grad.w"]
    assert first_of(reference, on_two(reference, loss=np.float32([2, 4]))) == ("loss", "unreduced")


def test_ranks_with_the_same_tokens_have_the_same_loss():
    ranks = {rank: with_loss(STEP) | {"loss": np.float32(3 + rank)} for rank in range(2)}
    assert first_of(with_loss(STEP), ranks, "tp=2") == ("loss", "replicas_differ")


def test_a_partial_output_is_a_note_only_if_it_is_reduced_later():
    def terms(name):
        return STEP[name] / 2 + STEP["w"], STEP[name] / 2 - STEP["w"]

    assert first_of(STEP, on_two(STEP, a_out=terms("a.out"))) is None
    lost = on_two(STEP | {"grad.w": -STEP["w"]}, b_out=terms("b.out"), c_out=terms("c.out"))
    assert first_of(STEP, lost) == ("b.out", "unreduced")
    residual = {n: STEP[n] for n in NAMES[:3]} | {"c.out": STEP["a.out"] + STEP["b.out"]}
    sums = [STEP["a.out"] + term for term in terms("b.out")]
    ranks = on_two(residual, a_out=[STEP["a.out"]] * 2, b_out=terms("b.out"), c_out=sums)
    assert first_of(residual, ranks, "tp=2") == ("b.out", "unreduced")


def test_rows_in_another_order_need_the_order_to_come_back():
    shuffled = {name: STEP[name][[5, 2, 7, 0, 3, 6, 1, 4]] for name in ("b.out", "c.out")}
    forward = {name: STEP[name] for name in NAMES[:-1]}
    inside = sm.check(forward, on_two(forward | {"b.out": shuffled["b.out"]}), "dp=2")
    assert inside.ok and inside.notes == ("b.out: with the rows or columns in another order.",)
    assert first_of(forward, on_two(forward | shuffled)) == ("b.out", "rows_permuted")


def test_a_scheme_for_the_tokens_is_not_blamed_for_a_later_error():
    wrong = STEP | {"b.out": STEP["b.out"] + STEP["a.out"] ** 2}
    strided = {f"{n}_out": (wrong[f"{n}.out"][::2], wrong[f"{n}.out"][1::2]) for n in "abc"}
    assert first_of(STEP, on_two(wrong, **strided)) == ("b.out", "unexplained")


def test_weights_alone_vouch_for_no_arrangement():
    weights = {f"w{n}": normal(n, (8, 16)) for n in range(3)}
    ranks = {
        r: {name: w[[0, 1, 4, 5]] if r == 0 else w[[2, 3, 6, 7]] for name, w in weights.items()}
        for r in (0, 1)
    }
    assert first_of(weights, ranks, "tp=2") == ("w0", "shard_order")


def test_a_declared_layout_is_enforced(tmp_path):
    swapped = on_two(STEP, **{f"{n}_out": np.split(STEP[f"{n}.out"], 2)[::-1] for n in "abc"})
    assert first_of(STEP, swapped) is None
    (layout := tmp_path / "layout.toml").write_text('mesh = "dp=2"\n[placements]\n"*.out" = "S0"')
    assert first_of(STEP, swapped, None, layout=layout) == ("a.out", "shard_order")


def test_an_output_that_no_rank_has_is_listed_but_a_gradient_is_missing():
    def without(name):
        return on_two({other: array for other, array in STEP.items() if other != name})

    report = sm.check(STEP, without("b.out"), "dp=2")
    assert report.ok and report.coverage.not_compared == report.only_in_reference == ("b.out",)
    assert first_of(STEP, without("grad.w")) == ("grad.w", "missing")
    assert first_of(STEP | {"grad.w": 0 * STEP["w"]}, without("grad.w")) is None


def test_a_factor_lists_every_candidate():
    ranks = on_two(STEP | {"grad.w": 2 * STEP["grad.w"]})
    for held in ranks.values():
        for name in NAMES[1:-1]:
            held[name], held[f"{name}#2"] = np.split(held[name], 2)
    first = sm.check(STEP, ranks, "dp=2").first
    assert "2 is the size of dp, and the number of micro-batches" in first.message
    assert (first.factor, first.mesh_dim) == (2, None)


def test_both_runs_may_have_micro_batches():
    def calls(array, rows):
        return {f"a.out#{n}".removesuffix("#1"): array[at] for n, at in enumerate(rows, 1)}

    x = STEP["a.out"]
    weights = {"w": STEP["w"]}, {"grad.w": STEP["grad.w"]}
    reference = weights[0] | calls(x, np.arange(8).reshape(4, 2)) | weights[1]
    rows = np.arange(8).reshape(2, 2, 2).transpose(2, 0, 1)  # a strided sampler
    ranks = {rank: weights[0] | calls(x, rows[rank]) | weights[1] for rank in range(2)}
    assert first_of(reference, ranks) is None
    ranks[1]["a.out#2"][1] += 1
    assert first_of(reference, ranks)[0] == "a.out#4"


def test_a_gradient_in_flat_slices_and_a_wrong_update():
    def origins(start=None):
        found = {"w": Origin("parameter"), "grad.w": Origin("gradient", "w", start=start)}
        return found | {"update.w": Origin("update", "w", source="train.py:9")}

    def ranks(update, cuts=(0, 37, 128)):
        pieces = [STEP["grad.w"].ravel()[cuts[rank] : cuts[rank + 1]] for rank in range(2)]
        runs = [{"w": STEP["w"], "grad.w": piece, "update.w": update} for piece in pieces]
        return {rank: recorded(run, **origins(cuts[rank])) for rank, run in enumerate(runs)}

    step = {"w": STEP["w"], "grad.w": STEP["grad.w"], "update.w": -STEP["grad.w"]}
    reference = recorded(step, **origins())
    assert first_of(reference, ranks(step["update.w"])) is None
    assert first_of(reference, ranks(step["update.w"], (0, 37, 120))) == ("grad.w", "shape")
    found = sm.check(reference, ranks(0 * step["w"]), "dp=2").to_json()["finding"]
    assert (found["name"], found["cause"], found["source"]) == (
        "update.w",
        "wrong_update",
        "train.py:9",
    )
    assert found.keys() == {"name", "step", "cause", "ranks", "mesh_dim", "source", "message"}


def test_coverage_says_when_no_gradient_was_compared():
    coverage = sm.check(STEP, on_two(STEP), "dp=2").coverage
    assert str(coverage) == "1 parameter, 3 activations, 1 gradient on ranks 0, 1"
    forward = {"a.out": STEP["a.out"]}
    report = sm.check(forward, on_two(forward), "dp=2")
    assert "no gradient was compared" in str(report) and "no gradient" in report._repr_html_()
    assert report.to_json()["coverage"]["gradients"] == 0


def noisy(array, error):
    return (array.astype("float32") + error * normal(9, array.shape)).astype(BF16)


def test_what_may_be_rounding_is_undecided_until_a_twin_measures_it():
    exact = {name: abs(array) + 0.2 for name, array in STEP.items()}  # no ReLU could switch
    reference = {name: array.astype(BF16) for name, array in exact.items()}
    result = {n: noisy(a, {"w": 0, "grad.w": 0.12}.get(n, 0.02)) for n, a in reference.items()}
    report = sm.check(reference, {0: result}, "dp=1")
    assert (report.ok, report.to_json()["undecided"]) == (True, ["grad.w"])
    assert str(report) == "4 tensors match, 1 is undecided" and "twin" in report.left_out()[0]
    for noise, ok in ((0.1, True), (0.01, False)):
        errors = {"w": 0, "grad.w": noise}
        twin = {n: a + errors.get(n, 0.02) * normal(7, a.shape) for n, a in exact.items()}
        settled = sm.check(reference, {0: result}, "dp=1", twin=twin)
        assert (settled.ok, settled.undecided) == (ok, ())


def test_nothing_but_undecided_is_no_match():
    gradient = normal(0, (64, 64), BF16)
    report = sm.check({"grad.w": gradient}, {0: {"grad.w": noisy(gradient, 0.1)}}, "dp=1")
    assert (report.ok, report.first, report.status) == (False, None, 2)


@pytest.mark.parametrize(
    ("reference", "ranks", "options", "complaint"),
    [
        ({"a": np.full(4, np.nan)}, [{"a": np.full(4, np.nan)}] * 2, {}, "no finite value"),
        ({"a": np.zeros(0)}, [{"a": np.zeros(0)}] * 2, {}, "no finite value"),
        (STEP, [dict(STEP), {"other": 7 * STEP["w"]}], {}, "nothing on rank 1"),
        (STEP, [STEP, STEP], {}, "on both sides"),
        (STEP, [dict(STEP)], {}, "no result of rank 1"),
        (STEP, [dict(STEP)] * 3, {}, "no place for rank 2"),
        (STEP, [STEP["w"]] * 2, {}, "rank 0's result is a ndarray"),
        (STEP, [dict(STEP)] * 2, {"twin": dict(STEP)}, "twin equals the reference"),
        (STEP, [dict(STEP)] * 2, {"twin": {"x": STEP["w"]}}, "no tensor of the twin"),
    ],
    ids=range(9),
)
def test_input_that_proves_nothing_is_refused(reference, ranks, options, complaint):
    with pytest.raises(DumpError, match=complaint):
        sm.check(reference, dict(enumerate(ranks)), "dp=2", **options)


def test_a_file_is_not_checked_against_links_to_itself(tmp_path):
    write_safetensors(reference := tmp_path / "reference.safetensors", STEP)
    (tmp_path / "ranks").mkdir()
    os.link(reference, tmp_path / "ranks" / "rank0.safetensors")
    for path in (reference, tmp_path / "ranks"):
        with pytest.raises(DumpError, match="on both sides"):
            sm.check(path, tmp_path / "ranks", "dp=1")


def test_values_in_memory_may_be_tensors_nested_or_no_numbers():
    reference = {"layer": {"out": STEP["w"]}, "loss": 1.5, "tag": "run 1"}
    result = {"layer.out": sm.to_tensor(rounded_differently(STEP["w"]), requires_grad=True)}
    report = sm.check(reference, {0: result | {"loss": 1.5}}, "dp=1")
    assert [finding.name for finding in report.tensors if finding.matches] == ["layer.out", "loss"]
    assert "tag" in report.notes[0]


def test_a_gradient_that_the_ranks_sum_in_a_narrower_dtype():
    def report_on(error, names):
        reference = {name: STEP[name].astype(BF16) for name in names} | {"grad.w": STEP["grad.w"]}
        return sm.check(
            reference, {0: reference | {"grad.w": noisy(STEP["grad.w"], error)}}, "dp=1"
        )

    assert str(report_on(0, NAMES[:-1])) == "5 tensors match"
    assert report_on(0.022, NAMES[:-1]).first.cause == "narrowed"
    assert report_on(0.022, ["w"]).undecided == ("grad.w",)


def test_padding_is_not_blamed_for_a_wrong_output():
    reference = {"embed.weight": normal(0, (7, 16)), "embed.out": STEP["a.out"]}
    pieces = np.split(np.pad(reference["embed.weight"], [(0, 1), (0, 0)]), 2)
    ranks = on_two(reference | {"embed.out": STEP["b.out"]}, embed_weight=pieces)
    assert first_of(reference, ranks)[0] == "embed.out"


@pytest.mark.parametrize("rows", [([0, 1], [6, 7]), ([0, 1, 2, 3],) * 2], ids=["cut twice", "same"])
def test_another_part_of_the_reference_is_misplaced(rows):
    graded = {
        "a.out": np.arange(1.0, 9)[:, None] * STEP["w"][0]
    }  # each row a multiple of the first
    ranks = {rank: {"a.out": graded["a.out"][own]} for rank, own in enumerate(rows)}
    assert first_of(graded, ranks) == ("a.out", "misplaced")


def test_an_update_has_no_more_digits_than_its_weight():
    def report_on(lost):
        update = np.full(24, -(2.0**-8), "float32")
        origins = {"gain": Origin("parameter"), "update.gain": Origin("update", "gain")}
        updates = update, np.where(np.arange(24) < lost, 0, update)
        runs = [recorded({"gain": np.ones(24, BF16), "update.gain": u}, **origins) for u in updates]
        return sm.check(runs[0], {0: runs[1]}, "dp=1")

    assert report_on(1).undecided == ("update.gain",)
    assert "did not change at all" in report_on(24).first.message


def test_an_idle_expert_may_run_on_a_dummy_token():
    reference = STEP | {"b.out": np.zeros((0, 16), "float32")}
    assert first_of(reference, on_two(reference, b_out=[np.ones((1, 16), "float32")] * 2)) is None
