"""`simmesh run` and `simmesh record` on jobs that need no framework. tests/stacks has real ones."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import simmesh as sm
from simmesh.cli.main import main
from tests.support import ROOT

pytestmark = pytest.mark.one_process
JOB, PYTHON = str(ROOT / "tests/dumps/journals.py"), shlex.quote(sys.executable)
# Like a launcher, it gives its worker a session of its own.
LAUNCHER = """
import os, subprocess, sys
worker = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(60)"
subprocess.run([sys.executable, "-c", worker], start_new_session=True)
"""


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    Path("launcher.py").write_text(LAUNCHER)
    yield
    assert list((tmp_path / "tmp").iterdir()) == []


def refusal(capsys, *arguments):
    assert main(["run", "--json", *arguments]) == 2
    return json.loads(capsys.readouterr().out)["error"]


def both(line):
    return "--reference", line, "--parallel", line


def worker_lives():
    state = subprocess.run(["ps", "-o", "stat=", Path("pid").read_text()], capture_output=True)
    return state.stdout.strip()[:1] not in (b"", b"Z")


def test_the_json_and_the_page_give_the_finding(capsys):
    options = ["--json", "--html", "page.html", "--keep", "kept"]
    assert main(["run", *options, "-n", "2", JOB, "summed"]) == 1
    finding = json.loads(capsys.readouterr().out)["finding"]  # with none of the script's output
    assert (finding["name"], finding["source"]) == ("grad.layer.weight", "train.py:8")
    assert "all_reduce" in Path("page.html").read_text()
    assert main(["check", "kept/reference", "kept/parallel"]) == 1
    assert "train.py:8" in capsys.readouterr().out


def test_the_python_form():
    seen = set()
    assert sm.run(JOB, processes=2, steps=3, progress=lambda doing, *_: seen.add(doing)).steps == 3
    assert seen == {"recording the parallel run", "recording the reference run", "comparing"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give either"),
        (["-n", "2"], "give either"),
        (["-n", "2", "absent.py"], "absent.py: no such file"),
        (["-n", "0", JOB], "0 processes"),
        (["--steps", "0", "-n", "2", JOB], "0 steps"),
        (["--timeout", "0", "-n", "2", JOB], "above 0"),
        (["--mesh", "dp=", "-n", "2", JOB], "dp="),
        (
            both("echo first; echo last words; exit 3"),
            "status 3. Its last lines:\n  | first\n  | last",
        ),
        (both("true"), "never loaded a framework"),
    ],
)
def test_bad_input_is_named(capsys, arguments, words):
    assert words in refusal(capsys, *arguments)


def test_a_disk_that_is_too_small(capsys):
    line = f"ulimit -f 1; RANK=0 WORLD_SIZE=1 {PYTHON} {shlex.quote(JOB)}"
    assert "a disk with more space" in refusal(capsys, *both(line))


def test_the_users_sitecustomize_still_runs(capsys):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('my own')")
    error = refusal(capsys, *both(f"PYTHONPATH=own {PYTHON} -c 'import sys; print(sys.meta_path)'"))
    assert "my own" in error and "ImportWatcher" in error


def test_a_timeout_leaves_no_process(capsys):
    assert "timeout" in refusal(capsys, "--timeout", "1.5", *both(f"{PYTHON} launcher.py"))
    assert not Path("pid").exists() or not worker_lives()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process(number):
    command = [sys.executable, "-m", "simmesh", "run", "-n", "1", "launcher.py"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)) as process:
        while process.poll() is None and not (Path("pid").exists() and Path("pid").read_text()):
            time.sleep(0.02)
        os.kill(process.pid, number)
    assert process.returncode == 130 and not worker_lives()


def test_record_keeps_the_files_that_it_did_not_write(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    for steps in "21":
        assert main(["record", "out", "--steps", steps, "--", sys.executable, JOB]) == 0
    assert "recorded 1 step of 1 rank" in capsys.readouterr().out
    assert len(list(Path("out").glob("*.jsonl"))) == 1 and Path("out/notes.txt").exists()
