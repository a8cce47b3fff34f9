"""Exit status 1 is a mismatch and nothing else, wherever the output goes."""

import json
import os
import resource
import subprocess
import sys

import pytest

from simmesh.cli import explain
from simmesh.formats import write_safetensors
from tests.formats.samples import BF16, command, normal

pytestmark = pytest.mark.one_process
NAME = "层.权重"


@pytest.fixture
def check(tmp_path):
    """Runs the command in a process of its own, on a bfloat16 dump that matches or does not."""

    def run(*options, sign=1, python=(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, **more):
        w = normal(0, (3, 4))
        write_safetensors(tmp_path / "reference.safetensors", {NAME: w.astype(BF16)})
        write_safetensors(tmp_path / "ranks/rank0.safetensors", {NAME: (sign * w).astype(BF16)})
        paths = [tmp_path / "reference.safetensors", tmp_path / "ranks"]
        arguments = [*python, "-m", "simmesh", "check", *paths, "--mesh", "dp=1", *options]
        done = subprocess.run([sys.executable, *arguments], stdout=stdout, stderr=stderr, **more)
        assert b"Traceback" not in (done.stderr or b"")
        return done

    return run


def test_a_closed_pipe(check):
    reading, writing = os.pipe()
    os.close(reading)
    assert check(stdout=writing).returncode == 141
    os.close(writing)


def test_no_standard_streams_at_all(check):
    assert check(preexec_fn=lambda: os.closerange(0, 3)).returncode == 0


def test_a_full_disk(check, tmp_path):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    with open(tmp_path / "out", "w") as out:
        assert check("--json", stdout=out, stderr=out, preexec_fn=no_room).returncode == 2


def test_a_name_that_the_terminal_cannot_encode_is_escaped(check):
    done = check(sign=-1, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 1 and NAME.encode("ascii", "backslashreplace") in done.stdout


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyError("w"), "KeyError: 'w'. This is a fault of simmesh"),
        (SystemExit(1), "sys.exit(1)"),
        (SystemExit(0), "sys.exit(0)"),
        (GeneratorExit("stop"), "GeneratorExit: stop"),
        (MemoryError(), "out of memory"),
        (RecursionError(), "nests too deeply"),
        (PermissionError(13, "Permission denied", "a.pt"), "a.pt: Permission denied"),
    ],
)
def test_no_exception_passes_for_a_mismatch(monkeypatch, error, words):
    def fail(args):
        raise error

    monkeypatch.setattr(explain, "run", fail)
    status, out, err = command("explain", "--json")
    assert (
        (status, err.count("\n")) == (2, 1) and words in err and words in json.loads(out)["error"]
    )
