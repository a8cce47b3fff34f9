import json

import pytest

import simmesh as sm
from simmesh.cli.main import main
from tests.support import ROOT

pytestmark = pytest.mark.one_process


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("mesh", ["x=1", "ep=3", "a=2,b=3", "ep=2,dp=2,tp=3", "mp=2"])
def test_built_in_scenarios_run_on_any_mesh(run, mesh):
    status, out, _ = run(
        "verify", "ep", "ep-shared", "moe-topk", "--mesh", mesh, "--steps", 1, "--json"
    )
    result = json.loads(out)
    assert (status, result["format"], result["ok"], result["processes"]) == (0, 1, True, 1)
    assert [(s["mesh"], len(s["losses"]), s["first"]) for s in result["scenarios"]] == [
        (mesh, 1, None)
    ] * 3


@pytest.mark.parametrize("name", ["moe-gshard", "moe-switch", "moe-topk"])
def test_capacities_really_drop_tokens(run, name):
    status, out, _ = run("verify", name, "--steps", 2, "--json")
    load = json.loads(out)["scenarios"][0]["routing"]["moe"]
    assert status == 0 and 0 < sum(load["drops"]) < sum(load["tokens"])


def test_a_dims_name_means_the_same_in_capitals(run):
    def memory(mesh):
        out = run("verify", "moe-topk", "--steps", 1, "--mesh", mesh, "--json")[1]
        return json.loads(out)["scenarios"][0]["memory"]

    assert memory("EP=2,MP=2,dp=1") == memory("ep=2,mp=2,dp=1") != memory("ep=2,x=2,dp=1")


def test_deepseek_runs_on_every_dim_at_once(run):
    flags = "--mesh dp=2,ep=2,tp=2,pp=2,cp=2 --sequence-parallel --micro-batches 2 --steps 2 --json"
    status, out, _ = run("verify", "deepseek", *flags.split())
    (scenario,) = json.loads(out)["scenarios"]
    assert status == 0 and len(scenario["routing"]) == 2 and scenario["not_compared"] == []


def test_the_examples(run):
    status, out, _ = run("verify", ROOT / "examples/megatron_mlp.py", "moe-naive", "--steps", 1)
    assert status == 0 and "parallel equals replicated in 2 scenarios" in out and "dropped" in out
    status, out, _ = run("verify", ROOT / "examples/missing_all_reduce.py")
    assert status == 1 and "step 0, layer mlp, ranks 0, 1, 2, 3" in out and "unreduced" in out


@pytest.mark.parametrize(
    "scenario", ["ep-shared", "moe-gshard", "mixtral", ROOT / "examples/missing_all_reduce.py"]
)
def test_check_reads_a_dump_and_agrees(run, tmp_path, scenario):
    status, out, _ = run("verify", scenario, "--steps", 1, "--dump", tmp_path, "--json")
    first = json.loads(out)["scenarios"][0]["first"]
    report = sm.check(
        tmp_path / "reference.safetensors", tmp_path / "ranks", layout=tmp_path / "layout.toml"
    )
    assert (report.ok, report.first and report.first.name) == (status == 0, first and first["name"])
    assert "loss" in [finding.name for finding in report.tensors]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("verify epp", "ep, ep-shared, moe-naive"),
        ("verify --mesh 2x2", "dp=2,mp=4"),
        ("verify --mesh ep=999999999", "limit"),
        ("verify --steps 0", "1 or more"),
        ("verify --dtype int8", "float32"),
        ("verify --precision int8", "not a floating-point precision"),
        ("verify --dump out", "exactly one"),
        ("verify ep --sequence-parallel", "is for llama"),
        ("verify llama --mesh xp=2", "mp or tp (tensor)"),
        ("verify llama --mesh mp=2,tp=2", "two names for one dim"),
        ("verify llama --shrink", "is for model folders"),
        ("verify llama --mesh mp=2 --sharding-level 1", "dim named dp"),
        ("verify docs", "no config.json"),
        ("frobnicate", "verify"),
    ],
)
def test_unusable_input_is_one_message(run, monkeypatch, arguments, message):
    monkeypatch.chdir(ROOT)
    status, out, err = run(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "SyntaxError"),
        ("MESH = 'a=2'", "must define build"),
        ("def build(mesh): pass", "defines no MESH"),
        ("MESH = 'a=2'\ndef build(mesh):\n    print('noise')\n    oops", "line 4: NameError"),
    ],
)
def test_a_broken_scenario_file(run, tmp_path, source, message):
    (tmp_path / "broken.py").write_text(source)
    status, out, _ = run("verify", tmp_path / "broken.py", "--json")
    assert status == 2 and message in json.loads(out)["error"]
