"""The vectors against answers worked out in plain NumPy, and the grades of wrong ones."""

import copy
import json
from argparse import ArgumentParser

import numpy as np
import pytest

from simmesh.cli import golden
from simmesh.conformance import grade_answers, make_vectors
from simmesh.conformance.encoding import decode, encode
from simmesh.layout import ProcessMesh, as_placements
from tests.compare.cases import BF16, cut
from tests.moe.test_router import route_by_loop
from tests.support import ROOT

pytestmark = pytest.mark.one_process


def run(*words):
    parser = ArgumentParser()
    golden.add_arguments(parser)
    return golden.run(parser.parse_args(map(str, words)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "vectors.json"
    assert run("export", path, "--seed", 3) == 0
    return path


@pytest.fixture(scope="module")
def cases(exported):
    return {case["id"]: decode(case) for case in json.loads(exported.read_text())["cases"]}


@pytest.fixture
def grade(exported, tmp_path):
    def grade(answers, kind):
        (tmp_path / "answers.json").write_text(
            json.dumps({"format": 1, "answers": encode(answers)})
        )
        findings = grade_answers(exported, tmp_path / "answers.json", [kind])
        return {finding.name: finding.cause for finding in findings if not finding.ok}

    return grade


def of_kind(cases, kind, part="input"):
    return {name: copy.deepcopy(case[part]) for name, case in cases.items() if case["kind"] == kind}


def pieces(array, mesh, placements):
    return {"locals": cut(array, ProcessMesh(mesh), as_placements(placements))}


def test_a_seed_gives_the_same_cases_whichever_kinds_are_asked_for(exported):
    routing = [c for c in json.loads(exported.read_text())["cases"] if c["kind"] == "routing"]
    assert make_vectors(3, ["routing"])["cases"] == routing != make_vectors(4, ["routing"])["cases"]


def test_layouts_cut_by_numpy_pass_with_any_partial_terms(cases, grade):
    answers = {
        n: pieces(c["array"], c["mesh"], c["placements"])
        for n, c in of_kind(cases, "layout").items()
    }
    assert len(answers) == 48
    assert grade(answers, "layout") == {}


def global_value(case):
    """Add every rank's piece where it belongs, counting each replica's share."""
    mesh, source = ProcessMesh(case["mesh"]), as_placements(case["src"])
    whole = np.zeros(case["shape"])
    geometry = as_placements(["R" if p.is_partial() else p for p in source])
    places = cut(np.arange(whole.size).reshape(whole.shape), mesh, geometry)
    copies = np.prod(
        [n for n, p in zip(mesh.shape, case["src"], strict=True) if p in ("R", "Pavg")]
    )
    for rank, piece in case["locals"].items():
        whole.flat[places[int(rank)]] += piece
    return (whole / copies).astype("float32")


def test_reshards_by_way_of_the_global_array_pass(cases, grade):
    answers = {
        n: pieces(global_value(c), c["mesh"], c["dst"])
        for n, c in of_kind(cases, "reshard").items()
    }
    assert grade(answers, "reshard") == {}


def test_another_split_rule_a_wrong_value_and_no_answer_fail(tmp_path):
    given = {"mesh": [0, 1, 2, 3], "placements": ["S0"], "array": np.arange(6, dtype="float32")}
    right = pieces(given["array"], given["mesh"], "S0")
    answers = {
        "split": {"locals": dict(enumerate(np.array_split(given["array"], 4)))},
        "value": pieces(given["array"] + np.float32([0, 0, 0, 0, 0, 1e-6]), given["mesh"], "S0"),
    }
    listed = [
        encode({"id": n, "kind": "layout", "input": given, "expected": right})
        for n in (*answers, "none")
    ]
    (tmp_path / "v").write_text(json.dumps({"format": 1, "cases": listed}))
    (tmp_path / "a").write_text(json.dumps({"format": 1, "answers": encode(answers)}))
    causes = [finding.cause for finding in grade_answers(tmp_path / "v", tmp_path / "a")]
    assert causes == ["shape", "unexplained", "missing"]


def test_routing_in_another_order_is_legal_and_a_repeated_slot_is_not(cases, grade):
    answers = of_kind(cases, "routing", "expected")
    for name, given in of_kind(cases, "routing").items():
        if given["op"] == "assign_pos":
            groups = np.split(answers[name]["output"], given["args"]["cum_count"])
            answers[last := name]["output"] = np.concatenate([group[::-1] for group in groups])
    assert not np.array_equal(answers[last]["output"], cases[last]["expected"]["output"])
    assert grade(answers, "routing") == {}
    answers[last]["output"][0] = answers[last]["output"][1]
    assert grade(answers, "routing") == {last: "illegal"}


def moe_by_loop(top_k, x, gate, up, down):
    """The formula of docs/conformance.md, token by token."""
    y = np.zeros_like(x)
    for token, row in enumerate(x):
        shares = np.exp(row @ gate) / np.exp(row @ gate).sum()
        for expert in np.argsort(-shares.real)[:top_k]:
            hidden = row @ up[expert]
            y[token] += shares[expert] * (hidden / (1 + np.exp(-hidden)) @ down[expert])
    return y


def test_the_moe_answers_against_a_loop_and_its_derivative(cases):
    random = np.random.default_rng(0)
    for name, given in of_kind(cases, "moe").items():
        inputs = {key: given[key].astype(complex) for key in ("x", "gate", "up", "down")}
        expected, top_k = cases[name]["expected"], given["top_k"]
        np.testing.assert_allclose(moe_by_loop(top_k, **inputs), expected["y"], atol=1e-12)
        best = np.sort(given["x"] @ given["gate"])[:, -top_k - 1 :]
        assert np.diff(best).min() >= 0.25
        for key, value in inputs.items():  # an imaginary step differentiates to full precision
            direction = random.normal(size=value.shape)
            y = moe_by_loop(top_k, **inputs | {key: value + 1e-30j * direction})
            slope = (y.imag * 1e30 * given["dy"]).sum()
            assert slope == pytest.approx((expected[f"grad.{key}"] * direction).sum(), rel=1e-10)


def test_moe_answers_are_graded_at_their_own_precision(cases, grade):
    exact = of_kind(cases, "moe", "expected")
    coarse = {n: {key: a.astype(BF16) for key, a in case.items()} for n, case in exact.items()}
    assert grade(coarse, "moe") == {}
    exact["moe-1"]["grad.x"] = coarse["moe-1"]["grad.x"].astype("float32")
    exact["moe-2"]["grad.up"] *= 2
    assert grade(exact, "moe") == {"moe-1": "narrowed", "moe-2": "scaled"}


def gate_by_loop(given, logits):
    names = ("score", "renormalize", "scale", "n_group", "topk_group", "group_best")
    options = {name: given[name] for name in names}
    return route_by_loop(logits, given["bias"], given["top_k"], **options)


def test_the_gate_answers_against_a_loop_and_its_derivative(cases):
    random = np.random.default_rng(0)
    for name, given in of_kind(cases, "gate").items():
        expected, logits = cases[name]["expected"], given["logits"].astype(float)
        weights, load, balance, z_loss = gate_by_loop(given, logits)
        bias = given["bias"] + given["bias_update_rate"] * np.sign(load.mean() - load)
        found = {"weights": weights, "balance_loss": balance, "z_loss": z_loss, "new_bias": bias}
        for key, value in found.items():
            np.testing.assert_allclose(value, expected[key], atol=1e-12)
        direction = random.normal(size=logits.shape)
        weights, _, balance, z_loss = gate_by_loop(given, logits + 1e-30j * direction)
        slope = ((weights * given["dw"]).sum() + balance + z_loss).imag * 1e30
        assert slope == pytest.approx((expected["grad.logits"] * direction).sum(), rel=1e-10)
        nudged = logits * random.uniform(1 - 2**-7, 1 + 2**-7, logits.shape)
        np.testing.assert_array_equal(gate_by_loop(given, nudged)[0] > 0, expected["weights"] > 0)


def test_a_gate_that_ignores_its_groups_or_moves_its_bias_the_wrong_way_fails(cases, grade):
    exact, given = of_kind(cases, "gate", "expected"), of_kind(cases, "gate")
    answers = {n: {key: a.astype(BF16) for key, a in case.items()} for n, case in exact.items()}
    assert grade(answers, "gate") == {}
    unlimited = gate_by_loop(given["gate-0"] | {"topk_group": 4}, given["gate-0"]["logits"])
    answers["gate-0"]["weights"] = unlimited[0]
    answers["gate-1"]["new_bias"] = 2 * given["gate-1"]["bias"] - exact["gate-1"]["new_bias"]
    assert set(grade(answers, "gate")) == {"gate-0", "gate-1"}


@pytest.mark.parametrize("version", [1, 2])
def test_vectors_of_each_format_still_grade(tmp_path, version):
    path = ROOT / f"golden/vectors/format{version}.json"
    vectors = json.loads(path.read_text())
    answers = {case["id"]: case["expected"] for case in vectors["cases"]}
    (tmp_path / "a").write_text(json.dumps({"format": version, "answers": answers}))
    assert vectors["format"] == version
    assert [finding.ok for finding in grade_answers(path, tmp_path / "a")] == [True] * len(answers)


def test_the_command(exported, tmp_path, capsys):
    answers = {case["id"]: case["expected"] for case in json.loads(exported.read_text())["cases"]}
    del answers["moe-0"]
    (tmp_path / "a").write_text(json.dumps({"format": 1, "seed": 3, "answers": answers}))
    assert run("grade", exported, tmp_path / "a", "--only", "routing") == 0
    assert "25 of 25" in capsys.readouterr().out
    assert run("grade", exported, tmp_path / "a", "--json") == 1
    assert json.loads(capsys.readouterr().out)["first"] == "moe-0"


def answer_with(output):
    return json.dumps({"format": 1, "answers": {"routing-0": {"output": output}}})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"format": 1, "answ', "truncated"),
        ('{"format": 3}', "upgrade"),
        ("[]", "expected an object"),
        ('{"format": 1, "answers": {}}', "answers none"),
        ('{"format": 1, "seed": 9, "answers": {}}', "seed 9"),
        ('{"format": 1, "answers": {"rooting-0": {}}}', "no case 'rooting-0'"),
        ('{"format": 1, "answers": {"routing-0": {}}}', "keys output"),
        (answer_with([1, 1]), "must be an array"),
        (answer_with({"dtype": "int64", "shape": [3], "values": [1]}), "needs 3"),
        (answer_with({"dtype": "int64", "shape": [1], "values": [1.5]}), "not all int64"),
    ],
    ids=range(10),
)
def test_unusable_answers(exported, tmp_path, text, complaint):
    (tmp_path / "answers.json").write_text(text)
    with pytest.raises(ValueError, match=f"answers.json: .*{complaint}"):
        grade_answers(exported, tmp_path / "answers.json")
