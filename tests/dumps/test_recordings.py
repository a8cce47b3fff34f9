"""`sm.check` on two folders of `simmesh record`."""

import shutil

import numpy as np
import pytest

import simmesh as sm
from simmesh.dumps.topology import mesh_of
from simmesh.formats.recording import read_recording
from tests.dumps.journals import enter, journals, train
from tests.support import ROOT

pytestmark = pytest.mark.one_process


def record(folder, world, steps=2, bug=None, precision="float64"):
    for journal in journals(folder, world, precision):
        train(journal, steps, bug)
    return folder


@pytest.fixture
def reference(tmp_path):
    return record(tmp_path / "reference", 1)


def test_a_correct_run_matches_and_shows_its_collectives(reference, tmp_path):
    report = sm.check(reference, record(tmp_path / "ranks", 3)).to_json()
    assert (report["ok"], report["steps"]) == (True, 2)
    row = {"ranks": [0, 1, 2], "dim": "world", "op": "all_reduce", "calls": 2, "bytes": 480}
    assert report["collectives"] == [row]


@pytest.mark.parametrize(
    ("bug", "name", "line", "words"),
    [
        ("same_data", "input", 7, "same global batch"),
        ("summed", "grad.layer.weight", 8, "3"),  # clipping hides it from the update
        ("local_clip", "update.layer.weight", 10, "until they are clipped"),
    ],
)
def test_a_bug_is_found_at_its_line(reference, tmp_path, bug, name, line, words):
    found = sm.check(reference, record(tmp_path / "ranks", 3, bug=bug)).first
    assert (found.name, found.step, found.source) == (name, 0, f"train.py:{line}")
    assert words in str(found)


def test_a_run_that_ends_early_is_judged_on_its_step(reference, tmp_path):
    report = sm.check(reference, record(tmp_path / "ranks", 2, steps=1))
    assert report.ok and report.steps == 1 and "Only the first 1" in " ".join(report.notes)


def test_a_recording_of_format_1_still_opens():
    folder = ROOT / "golden/recordings/v1"
    found = sm.check(folder / "reference", folder / "parallel").first
    assert (found.name, found.cause, found.mesh_dim) == ("grad.q_norm.weight", "unreduced", "tp")


def test_what_cannot_be_compared_is_refused(reference, tmp_path):
    ranks = record(tmp_path / "ranks", 2)
    with pytest.raises(ValueError, match="must be one process"):
        sm.check(record(tmp_path / "two", 2), ranks)
    with pytest.raises(ValueError, match="record both alike"):
        sm.check(reference, record(tmp_path / "native", 2, precision="native"))
    (journal,) = ranks.glob("rank1.*.jsonl")
    shutil.copy(journal, ranks / "rank1.0.jsonl")
    with pytest.raises(ValueError, match="separate jobs"):
        sm.check(reference, ranks)
    journal.unlink()
    (ranks / "rank1.0.jsonl").unlink()
    with pytest.raises(ValueError, match="nothing is here of rank 1"):
        sm.check(reference, ranks)


@pytest.mark.parametrize("suffix", [".bin", ".jsonl"])
def test_a_damaged_file_is_named(reference, tmp_path, suffix):
    (path,) = record(tmp_path / "ranks", 2).glob(f"rank1.*{suffix}")
    path.write_bytes(path.read_bytes()[40:])
    with pytest.raises(ValueError, match=rf"{path.stem}.*(damaged|truncated)"):
        sm.check(reference, tmp_path / "ranks")


def test_a_stage_that_holds_the_whole_model_is_judged_on_its_own_layers(tmp_path):
    for journal in journals(tmp_path, 2):
        for layer in "ab":
            own = layer == "ab"[journal.rank]
            for role in ("parameter", "gradient", "update") if own else ("parameter", "update"):
                value = np.full(3, float(own and role == "update"))
                journal.add(value, None, role=role, stem=f"{layer}.w", step=0, source=None)
        journal.mark_done(1)
        journal.close()
    assert read_recording(tmp_path).idle_weights() == {0: {"b.w"}, 1: {"a.w"}}


def test_the_mesh_comes_from_the_groups_or_from_the_jobs_own(tmp_path):
    writers = journals(tmp_path, 6)
    for journal in writers:
        row, column = divmod(journal.rank, 3)
        enter(journal, "all_reduce", 1, members=tuple(range(3 * row, 3 * row + 3)))
        enter(journal, "all_reduce", 2, members=(column, column + 3))
        journal.log("mesh", shape=[6], names=["flat"], ranks=list(range(6)))
    assert str(mesh_of(read_recording(tmp_path))) == "outer=2,inner=3"
    for journal in writers:
        journal.log("mesh", shape=[2, 3], names=["dp", "tp"], ranks=list(range(6)))
        journal.close()
    assert str(mesh_of(read_recording(tmp_path))) == "dp=2,tp=3"
