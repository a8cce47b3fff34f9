"""`sm.run` on scripts that know nothing of simmesh: each as it is, and with a bug planted."""

import json
import os
import re
import shlex
import subprocess
import sys
import time

import pytest

import simmesh as sm
from simmesh.dumps.recordings import compare
from simmesh.formats.recording import read_recording
from tests.stacks.launch import LOOPBACK, OFFLINE, QUIET, ROOT, fork_server

SCRIPTS = ROOT / "tests/stacks/scripts"
LIBRARIES = "transformers.trainer transformers.models.llama.modeling_llama deepspeed megatron.core"


@pytest.fixture(scope="module")
def forked():
    """The command that runs a script on so many ranks."""
    with fork_server("torch.distributed.pipelining", *LIBRARIES.split()) as launcher:
        yield lambda count, line: [*launcher, count, *shlex.split(f"{SCRIPTS}/{line}")]


@pytest.fixture
def run(forked, monkeypatch):
    for name, value in (QUIET | OFFLINE).items():
        monkeypatch.setenv(name, value)

    def run(count, line, bug="", **options):
        monkeypatch.setenv("BUG", bug)
        return sm.run(forked(1, line), forked(count, line), timeout=300, **options)

    return run


def line_of(script, text):
    lines = (SCRIPTS / script).read_text().splitlines()
    return f"{script}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


# The processes, the script, a bug, and the tensor and the cause that it must be found by.
CASES = [
    (2, "ddp.py", "rate", "update.", "wrong_update"),
    (3, "fsdp1.py", "ignored_norm", "grad.norm.", "unreduced"),
    (2, "fsdp1.py --original", "local_clip", "update.", "wrong_update"),
    (4, "fsdp2_tp.py", "norm_not_in_plan", "grad.norm.", "unreduced"),
    (4, "fsdp2_tp.py --late", "norm_not_in_plan", "grad.norm.", "unreduced"),
    (2, "pipeline.py", "unscaled", "grad.head.weight", "scaled"),
    (2, "pipeline.py --interleaved", "unscaled", "grad.head.weight", "scaled"),
    (3, "flat_zero.py", "summed", "grad.head.weight", "scaled"),
    (3, "zigzag.py", "mask_in_plain_order", "blocks.0.attention.o.out", None),
    (2, "pretrained.py llama", "averaged", "grad.model.layers.1.mlp.down_proj", "scaled"),
    (2, "pretrained.py mixtral --experts", "averaged", "grad.model.layers.1.mlp.exp", "scaled"),
    (2, "trainer.py", "mean_of_means", "grad.", None),
    (2, "deepspeed_zero.py 1", "averaged_twice", "grad.head.weight", "scaled"),
    (2, "deepspeed_zero.py 2", "averaged_twice", "grad.head.weight", "scaled"),
    (2, "deepspeed_zero.py 3", "averaged_twice", "grad.head.weight", "scaled"),
    (4, "megatron_gpt.py 2", "not_finalized", "grad.decoder.layers.1.self_attention.", "unreduced"),
]


@pytest.mark.parametrize(
    ("count", "line", "bug", "name", "cause"), CASES, ids=[c[1] for c in CASES]
)
def test_a_correct_run_matches_and_its_bug_is_found(run, count, line, bug, name, cause):
    right = run(count, line)
    assert right.ok, right
    counts = right.coverage.counts
    assert right.steps == 2 and not right.only_in_reference
    assert all(counts.get(role) for role in ("input", "activation", "gradient", "update")), counts
    notes = " ".join(right.notes)
    assert ("Fell back" in notes) == (right.precision != "float64") == line.endswith("zero.py 3")
    assert ("started from theirs" in notes) == line.endswith("--late")
    found = run(count, line, bug).first
    assert found.name.startswith(name) and found.step == 0, found
    assert found.cause == (cause or found.cause) and re.fullmatch(r"\w+\.py:\d+", found.source)


def test_different_data_comes_first_and_what_was_turned_off_is_said(run):
    report = run(2, "ddp.py", "same_data")
    assert "input" in report.first.name and "same global batch" in report.first.fix
    assert {note.split()[0] for note in report.notes} >= {"Dropout", "Compilation"}


def test_a_local_norm_is_found_at_the_line_that_clips(run):
    found = run(3, "flat_zero.py", "local_clip").first
    assert (found.cause, found.source) == ("wrong_update", line_of("flat_zero.py", "*= min"))


def test_weights_from_another_seed_are_a_finding_and_are_not_adopted(run):
    found = run(2, "fsdp2_tp.py", "other_seed").first
    assert found.role == "parameter" and "same weights" in found.fix, found


def test_different_labels_are_named(run):
    found = run(3, "zigzag.py", "shifted_after_the_cut").first
    assert "different labels" in found.message
    assert found.source == line_of("toy.py", "functional.cross_entropy")


def test_rounding_that_float64_erases_is_noted_and_found_in_native_precision(run):
    notes = " ".join(run(2, "hanging.py", "narrow_wire").notes)
    assert f"rounds to bfloat16 at {line_of('hanging.py', 'bfloat16')}" in notes
    assert run(2, "hanging.py", "narrow_wire", precision="native").first.cause == "narrowed"


def test_a_weight_that_is_not_copied_back(run):
    assert run(3, "flat_zero.py", "last_not_copied").first.name == "update.head.weight"


def test_pytorchs_all_gather_scrambles_a_gradient_that_is_not_contiguous(run):
    report = run(3, "zigzag.py", "strided_gradient")
    assert report.first.name == "grad.blocks.1.attention.k.out", report
    wrong = {finding.name for finding in report.tensors if not finding.ok}
    assert {f"grad.blocks.1.attention.{w}.weight" in wrong for w in "qvo"} == {False}
    assert "grad.blocks.1.attention.k.weight" in wrong


@pytest.mark.parametrize("line", ["flat_zero.py", "pretrained.py llama"])
def test_native_precision_is_judged_by_a_twin_that_differs_only_by_rounding(run, tmp_path, line):
    report = run(2, line, precision="native", keep=tmp_path)
    assert report.ok and not any("twin" in note for note in report.notes), report.notes
    ours, twin = (
        read_recording(tmp_path / side).ranks[0].tensors(1) for side in ("reference", "twin")
    )
    for name, tensor in ours.tensors.items():
        if tensor.origin.role in ("buffer", "activation"):
            wide = twin.tensors[name].load()
            bound = (0.05 if "zero" in line else 1e-5) * abs(wide).max()
            assert abs(tensor.load().astype(float) - wide).max() <= bound, name


@pytest.mark.parametrize(
    ("bug", "step", "ranks", "words"),
    [
        ("leaves_early", 1, (2,), "Rank 2 never came, having ended the script"),
        ("barrier_on_one_rank", 0, (0,), f"barrier at {line_of('hanging.py', 'dist.barrier')}"),
        ("both_receive", 0, None, "never came, waiting in recv"),
        ("group_on_one_rank", 0, None, f"waiting at {line_of('hanging.py', 'new_group')}"),
        ("swapped", 0, (1,), "in different orders"),
    ],
)
def test_calls_that_do_not_pair(run, tmp_path, bug, step, ranks, words):
    started = time.monotonic()
    found = run(3, "hanging.py", bug, keep=tmp_path).first
    assert time.monotonic() - started < 60
    assert (found.cause, found.step) == ("collective_mismatch", step)
    assert words in found.message and found.ranks == (ranks or found.ranks)
    reference = tmp_path / ("reference" if bug == "swapped" else "parallel")
    assert sm.check(reference, tmp_path / "parallel").first.message == found.message


def test_a_slow_rank_is_no_hang_and_a_short_script_is_judged_on_its_steps(run):
    report = run(3, "hanging.py", "slow", steps=9)
    assert report.ok and report.steps == 4


def test_a_rank_that_fails_is_shown_and_not_called_a_hang(run):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        run(3, "hanging.py", "crash")


def test_a_kernel_that_stays_narrow_is_not_trusted(run):
    report = run(2, "numpy_kernel.py")
    assert report.ok and report.precision == "float32", report
    assert f"since a tensor at {line_of('numpy_kernel.py', 'from_numpy')}" in " ".join(report.notes)
    assert run(2, "numpy_kernel.py", "unreduced").first.cause == "unreduced"


def test_a_script_that_never_steps(run):
    with pytest.raises(ValueError, match="ranks 1, 2 had stepped an optimizer 0 times"):
        run(3, "hanging.py", "one_rank_steps")
    with pytest.raises(ValueError, match="never took a step"):
        run(2, "toy.py")


def command(*arguments, cwd, **variables):
    """The real command, in a network of its own, since launchers listen on every address."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [*LOOPBACK, sys.executable, "-m", "simmesh", *map(str, arguments)],
        env=os.environ | QUIET | OFFLINE | {"PATH": path} | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=400,
    )
    return done.returncode, json.loads(done.stdout) if "--json" in arguments else done.stderr


def test_the_example_on_n_processes(tmp_path):
    status, report = command("run", "--json", "-n", 2, ROOT / "examples/train_tp.py", cwd=tmp_path)
    found = report["finding"]
    assert (status, found["name"], found["mesh_dim"]) == (1, "grad.q_norm.weight", "tp")


@pytest.mark.parametrize(
    "launcher", ["torchrun --nproc-per-node 2", "accelerate launch --multi_gpu --num_processes 2"]
)
def test_record_under_a_launcher(run, forked, tmp_path, launcher):
    job = [*launcher.split(), ROOT / "examples/train_tp.py", "--fixed"]
    status, output = command("record", "ranks", "--", *job, cwd=tmp_path)
    assert status == 0 and "Error" not in output and "\n5 " not in output, output
    one = forked(1, "../../../examples/train_tp.py --fixed")
    assert command("record", "one", "--", *one, cwd=tmp_path)[0] == 0
    assert compare(read_recording(tmp_path / "one"), read_recording(tmp_path / "ranks")).ok


@pytest.mark.parametrize(("bug", "name"), [("", None), ("local_mean", "update.mean")])
def test_mp_spawn_without_an_optimizer(tmp_path, bug, name):
    one, two = (f"python {SCRIPTS}/spawned.py {count}" for count in (1, 2))
    arguments = ["run", "--json", "--reference", one, "--parallel", two]
    status, report = command(*arguments, cwd=tmp_path, BUG=bug)
    assert (status, report["first"]) == (int(bool(bug)), name)


@pytest.mark.parametrize("bug", ["", "divided_by_ranks"])
@pytest.mark.parametrize("kind", ["dp", "mp"])
def test_paddle(tmp_path, kind, bug):
    script = f"{SCRIPTS}/paddle_mlp.py {kind}"
    launch = f"python -m paddle.distributed.launch --nproc_per_node 2 {script}"
    arguments = ["run", "--json", "--reference", f"python {script}", "--parallel", launch]
    status, report = command(*arguments, cwd=tmp_path, BUG=bug, PADDLE_DISTRI_BACKEND="gloo")
    assert (status, report["precision"]) == (int(bool(bug)), "float64"), report
    assert not bug or report["finding"]["cause"] == "scaled"
