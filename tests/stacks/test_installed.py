"""simmesh as users install it: outside the checkout, from a wheel and from a git URL."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_command_runs_once_installed(tmp_path, source):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("venv/bin/pip", "wheel", "--no-deps", package, cwd=tmp_path)
        (package,) = tmp_path.glob("simmesh-*.whl")
    run("venv/bin/pip", "install", "--no-compile", package, cwd=tmp_path)
    assert json.loads(run("venv/bin/simmesh", "verify", "--json", cwd=tmp_path))["ok"]
    installed = {path.name for path in tmp_path.glob("venv/lib/*/site-packages/kernels_cupy/*.cu*")}
    assert installed == {path.name for path in ROOT.glob("kernels_cupy/*.cu*")}
