"""Run a page as its reader would, in this process wherever that is possible."""

import contextlib
import difflib
import importlib.util
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import simmesh as sm
from simmesh.cli.main import main
from simmesh.tensor.dispatch import OPS
from tests.docs.matching import agrees
from tests.docs.pages import ROOT, blocks

_VISIBLE = ("benchmarks", "docs", "examples", "golden", "kernels_cupy")
_NEEDS = {"torch": "torch", "paddle": "paddle", "jax": "jax", "gpu": "cupy"}
_RUNNABLE = ("simmesh", "python", "python3", "pytest", "cat", "echo", "head", "ls")


@contextlib.contextmanager
def scratch(folder):
    """A fresh interpreter's state, in a folder that sees the checkout. It is all undone after."""
    for name in _VISIBLE:
        if (ROOT / name).exists():
            (folder / name).symlink_to(ROOT / name)
    importlib.import_module("simmesh.moe")  # its ops must outlast the page's own
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ, COLUMNS="80", PATH=path, TTY_COMPATIBLE="0", FORCE_COLOR=""),
        mock.patch.dict(OPS),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
    ):
        sm.seed(0)
        yield


def run_page(page):
    """Yields (line, shown, printed) for everything that the page shows the output of."""
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if name := block.marks.get("file"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(block.code, encoding="utf-8")
        if not all(map(_have, re.findall(r"\w+", block.marks.get("needs", "")))):
            if block.language == "python":
                compile(block.code, str(page), "exec")
        elif block.language == "python":
            # The blank lines give a traceback the page's own line numbers.
            code = compile("\n" * block.line + block.code, str(page), "exec")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code, namespace)
            if block.shown is not None:
                yield block.line, block.shown, printed.getvalue()
        elif block.language == "console":
            yield from _run_session(block)


def differences(page):
    """What is wrong with the page, or nothing."""
    return "".join(
        f"\n{page}:{line} shows (-) but prints (+):\n{_diff(shown, printed)}\n"
        for line, shown, printed in run_page(page)
        if not agrees(shown, printed)
    )


def _diff(shown, printed):
    lines = ([line.rstrip() for line in text.splitlines()] for text in (shown, printed))
    return "\n".join(difflib.ndiff(*lines))


def _have(need):
    assert need in _NEEDS, f"a block needs {need}, but only {list(_NEEDS)} are known"
    found = importlib.util.find_spec(_NEEDS[need]) is not None
    return found and (need != "gpu" or importlib.import_module("cupy").cuda.is_available())


def _run_session(block):
    before, *entries = re.split(r"^\$ ", block.code.replace("\\\n", " "), flags=re.MULTILINE)
    assert not before.strip(), f"line {block.line}: a console block starts with `$ command`"
    status = 0
    for entry in entries:
        command, _, shown = entry.partition("\n")
        command = command.replace(".venv/bin/", "").replace("$?", str(status))
        status, printed = run_command(command, apart="needs" in block.marks)
        if shown.strip():
            yield block.line, shown, printed
        refused = status == 2 and "error:" not in shown
        assert not refused and status in (0, 1, 2), f"`{command}` exits {status}:\n{printed}"
        assert shown.strip() or not status, f"`{command}` fails, but no output is shown:\n{printed}"


def run_command(command, apart=False):
    """The exit status, and standard output and error together."""
    program, *arguments = shlex.split(command, comments=True)
    assert program in _RUNNABLE, f"tests do not run `{command}`: put it in an sh block"
    if arguments[:2] == ["-m", "simmesh"]:
        program, arguments = "simmesh", arguments[2:]
    is_script = program.startswith("python") and arguments[0].endswith(".py")
    if apart or {"|", ">", "&&"} & set(arguments) or not (program == "simmesh" or is_script):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, shell=True, timeout=120, **output)
        return done.returncode, done.stdout
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            status = _run_script(arguments) if is_script else main(arguments)
        except SystemExit as stop:
            status = stop.code or 0
            if isinstance(status, str):
                print(status)
                status = 1
    return status, printed.getvalue()


def _run_script(arguments):
    sm.seed(0)
    folder = str(Path(arguments[0]).resolve().parent)
    with mock.patch.multiple(sys, argv=arguments, path=[folder, *sys.path]):
        runpy.run_path(arguments[0], run_name="__main__")
    return 0
