"""`simmesh check` as users meet it: layout files, names, bad input and output."""

import json
from argparse import ArgumentParser

import numpy as np
import pytest

from simmesh.capture.recorder import Recorder
from simmesh.cli import check as command
from simmesh.formats import DumpError, write_safetensors
from simmesh.formats.layout_file import lookup, read_layout_file
from tests.compare.cases import BF16, normal, rounded_differently
from tests.dumps.folders import GOLDEN, check_folder, dump, verdicts

pytestmark = pytest.mark.one_process
X = normal(0, (6, 8))
CLEAN = 'mesh = "dp=2,tp=3"\n[placements]\n"layers.*.out" = "S0,R"\n"grad.w" = "Pavg,S1/2"\n'


def run(folder, *options):
    parser = ArgumentParser()
    command.add_arguments(parser)
    paths = [str(next(folder.glob("reference.*"))), str(folder / "ranks")]
    return command.run(parser.parse_args([*paths, *options]))


def layout_from(tmp_path, data):
    (tmp_path / "layout.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_layout_file(tmp_path / "layout.toml")


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.lower(),
        CLEAN.replace(",", " , ").replace("dp=2", " dp = 2"),
        CLEAN.replace("S0,R", "Shard(0), Replicate()"),
        CLEAN.replace('"S0,R"', '["Shard(dim=0)", "r"]'),
        CLEAN.replace('"grad.w"', "grad.w").replace("[placements]", "[Placements]"),
        CLEAN.replace('"dp=2,tp=3"', "{dp = 2, tp = 3}"),
        CLEAN.replace('"dp=2,tp=3"', '["dp=2", "tp=3"]'),
    ],
    ids=range(10),
)
def test_a_layout_file_as_people_type_it(tmp_path, typed):
    assert layout_from(tmp_path, typed) == layout_from(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("format = 3\n" + CLEAN, "upgrade"),
        (CLEAN.replace("placements", "placement"), "unknown key 'placement'"),
        (CLEAN.replace("S0,R", "S0"), "has 1 placement"),
        (CLEAN.replace("S0,R", "S0,Q"), "cannot read the placement"),
        (CLEAN.replace('"dp=2,tp=3"', "dp=2,tp=3"), "not a TOML file"),
        (CLEAN.partition("\n")[2], "no mesh"),
        ("tolerance = -1\n" + CLEAN, "not a tolerance"),
    ],
    ids=range(7),
)
def test_a_bad_layout_file(tmp_path, text, complaint):
    with pytest.raises(DumpError, match=f"layout.toml: .*{complaint}"):
        layout_from(tmp_path, text)


def test_the_longest_pattern_wins():
    table = {"*": 1, "grad.*.w": 2, "grad.*": 3, "grad.a[0].w": 4}
    assert [lookup(table, n) for n in ("x", "grad.a.w", "grad.b", "grad.a[0].w")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('"uot" = "R"', "'uot' matches no tensor. Did you mean 'out'"),
        ('out = "S2"', "out of range"),
    ],
)
def test_a_layout_that_does_not_fit_the_dump(tmp_path, line, complaint):
    dump(tmp_path, {"out": X})
    layout_from(tmp_path, f'mesh = "dp=2"\n[placements]\n{line}')
    with pytest.raises(DumpError, match=f"layout.toml: .*{complaint}"):
        check_folder(tmp_path)


def test_tolerances_and_ignores_by_pattern(tmp_path):
    dump(tmp_path, {"a": X, "b": X, "c": X}, dict.fromkeys("abc", X + np.float32(0.01)))
    layout_from(tmp_path, 'mesh = "dp=2"\nignore = ["c"]\n[tolerances]\na = 0.1')
    report = check_folder(tmp_path)
    assert verdicts(report) == {"a": (True, None), "b": (False, "unexplained")}
    assert report.ignored == ("c",)


@pytest.mark.parametrize(
    ("mesh", "complaint"), [("dp=3", "rank 2 is missing"), ("dp=1", "lacks rank 1")]
)
def test_a_mesh_that_does_not_match_the_files(tmp_path, mesh, complaint):
    with pytest.raises(DumpError, match=complaint):
        check_folder(dump(tmp_path, {"out": X}), mesh)


def test_a_smaller_dump_replaces_a_larger_one(tmp_path):
    dump(tmp_path, {"out": X}, mesh="dp=3")
    assert check_folder(dump(tmp_path, {"out": X}, mesh="dp=2 [1,0]")).ok


def write_runs(folder, reference, on_ranks):
    write_safetensors(folder / "reference.safetensors", reference)
    for rank in range(2):
        write_safetensors(folder / "ranks" / f"rank{rank}.safetensors", on_ranks)
    return folder


def test_wrappers_prefixes_are_dropped_and_others_can_be_mapped(tmp_path):
    on_ranks = {"module._orig_mod.a.w": X, "grad.module.a.w": X, "grad.net.b.w": X, "extra": X}
    write_runs(tmp_path, {"a.w": X, "grad.a.w": X, "grad.b.w": X}, on_ranks)
    report = check_folder(tmp_path, "dp=2")
    assert (report.first.name, report.first.cause) == ("grad.b.w", "missing")
    report = check_folder(tmp_path, "dp=2", rename={"net.": ""})
    assert (report.ok, report.only_on_ranks) == (True, ("extra",))


def test_a_rank_that_holds_nothing_is_named(tmp_path, capsys):
    write_runs(tmp_path, {"a": X}, {"a": X})
    assert check_folder(tmp_path, "pp=2").unchecked_ranks == ()
    write_safetensors(tmp_path / "ranks" / "rank1.safetensors", {})
    report = check_folder(tmp_path, "pp=2")
    assert report.to_json()["unchecked_ranks"] == [1] and "none is on rank 1" in str(report)
    assert run(tmp_path, "--mesh", "pp=2", "--html", str(tmp_path / "page.html")) == 0
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert "Nothing to check on: rank 1" in text


def test_every_rank_of_a_checkpoint_counts_as_checked():
    assert check_folder(GOLDEN / "dumps" / "ok_dcp_fsdp").unchecked_ranks == ()


@pytest.mark.parametrize(("reference", "ignore"), [({"a": X}, []), ({}, []), ({"b": X}, ["*"])])
def test_nothing_in_common_is_an_error(tmp_path, reference, ignore):
    with pytest.raises(DumpError, match="no tensor in common"):
        check_folder(write_runs(tmp_path, reference, {"b": X}), "dp=2", ignore=ignore)


def test_a_bf16_run_that_was_saved_as_float32(tmp_path):
    reference = {name: normal(seed, (6, 8), BF16) for seed, name in enumerate("abc")}
    result = {name: rounded_differently(a).astype("float32") for name, a in reference.items()}
    reference = {name: array.astype("float32") for name, array in reference.items()}
    report = check_folder(dump(tmp_path, reference, result))
    assert (report.ok, report.precision) == (True, "bfloat16")


@pytest.mark.parametrize("step", [1, 1 / 64])
def test_round_numbers_are_not_taken_for_bf16(tmp_path, step):
    values = np.arange(256, dtype="float32").reshape(16, 16) * step
    report = check_folder(dump(tmp_path, {"a": values, "b": values}))
    assert report.precision == "float32"


@pytest.mark.parametrize("shape", [(), (5,), (6, 8)])
def test_a_float32_run_that_was_saved_as_float64(tmp_path, shape):
    losses = np.random.default_rng(0).uniform(1, 9, shape).astype("float32")
    reference = {"loss": losses.astype(float)}
    for result, ok in ((np.nextafter(losses, np.float32(9)), True), (losses * 1.001, False)):
        report = check_folder(dump(tmp_path, reference, {"loss": result.astype(float)}))
        assert (report.ok, report.precision) == (ok, "float32")


@pytest.mark.parametrize("shape", [(), (6, 8)])
def test_a_float64_run_that_passes_through_float32_fails(tmp_path, shape):
    exact = np.random.default_rng(0).uniform(1, 9, shape)
    report = check_folder(dump(tmp_path, {"a": exact}, {"a": exact.astype("f").astype(float)}))
    assert (report.ok, report.precision) == (False, "float64")
    assert "computes in float32" in report.first.fix


@pytest.mark.parametrize("values", [np.arange(2.0**23, 2**23 + 8), np.arange(8) / 64])
def test_round_numbers_are_not_taken_for_float32(tmp_path, values):
    assert check_folder(dump(tmp_path, {"a": values})).precision == "float64"


def test_json_output(capsys):
    case = GOLDEN / "dumps" / "cp_masked_block_nan"
    assert run(case, "--mesh", "dp=2,cp=3", "--json") == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (report["format"], report["ok"], report["first"]) == (1, False, "attn.ctx")
    keys = {
        "name",
        "ok",
        "placements",
        "error",
        "tolerance",
        "cause",
        "mesh_dim",
        "factor",
        "ranks",
    }
    assert all(keys <= tensor.keys() for tensor in report["tensors"])


def test_terminal_output(capsys):
    case = GOLDEN / "dumps" / "sp_norm_grad_unreduced"
    assert run(case, "--layout", str(case / "layout.toml")) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "first mismatch: grad.final.norm.w cause unreduced" in text
    assert "their sum equals the reference: an all-reduce is missing" in text


def test_names_stay_plain_text(tmp_path, capsys):
    names = ["[red]a[/red]", "b\x1b[2J\n", ':smile: "c" \\ \x7f\U0001f600']
    dump(tmp_path, dict.fromkeys(names, X), dict.fromkeys(names, -X))
    assert list(read_layout_file(tmp_path / "layout.toml").placements) == names
    assert run(tmp_path, "--layout", str(tmp_path / "layout.toml")) == 1
    text = capsys.readouterr().out
    assert "\x1b[2J" not in text
    assert all(shown in text for shown in ("[red]a[/red]", r"b\x1b[2J\n", ":smile:"))


def test_the_recorder_copies_in_order_and_passes_on_placements(tmp_path):
    for rank, path in (
        (0, "reference.safetensors"),
        *((r, "ranks/rank{rank}.safetensors") for r in (0, 1)),
    ):
        parallel, recorder, buffer = "rank" in path, Recorder(), X.copy()
        recorder.add("z", {"out": [buffer]})
        buffer[:] = 0
        recorder.add("sum", X / 2 if parallel else X, "P")
        recorder.add_routing("gate", X.argmax(axis=1), X)
        recorder.save(tmp_path / path, rank, loss=1.5)
    report = check_folder(tmp_path, "tp=2")
    assert report.ok and report.ordered
    found = [(finding.name, finding.placements) for finding in report.tensors]
    assert found == [
        ("z.out.0", "R"),
        ("sum", "P"),
        ("gate.scores", "R"),
        ("gate.ids", "R"),
        ("loss", "R"),
    ]


def test_the_recorder_refuses_what_would_lose_data(tmp_path):
    recorder = Recorder()
    with pytest.raises(ValueError, match="nothing was recorded"):
        recorder.save(tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match="holds no tensor"):
        recorder.add("x", None)
    recorder.add("x", X)
    with pytest.raises(ValueError, match="already recorded"):
        recorder.add("x", X)
    with pytest.raises(ValueError, match="cannot hook into a dict"):
        Recorder({})
