"""A short command is mostly imports. `python -m benchmarks.file_limits` times it."""

import subprocess
import sys

import numpy as np
import pytest

from simmesh.formats import write_safetensors
from tests.formats.samples import BF16, normal

pytestmark = pytest.mark.one_process

# ml_dtypes alone takes several times as long as NumPy.
SLOW = """
    ml_dtypes mpi4py greenlet numpy.random numpy.ma numpy.testing tomllib difflib subprocess
    rich.progress rich.markdown rich.syntax kernels_cupy simmesh.dist simmesh.nn simmesh.moe
    simmesh.parallel simmesh.models simmesh.capture simmesh.training simmesh.conformance
    simmesh.show.page
"""
PROGRAM = """
import sys
from simmesh.cli.main import main
try:
    sys.exit(main())
finally:
    print(*sys.modules, file=sys.stderr)
"""


def imported_by(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


@pytest.mark.parametrize(("options", "unneeded"), [([], []), (["--json"], ["rich"])])
def test_a_bfloat16_dump_is_checked_without_slow_imports(tmp_path, options, unneeded):
    whole = {"out": normal(0, (4, 6), BF16), "grad.w": normal(1, (6, 2), BF16)}
    write_safetensors(reference := tmp_path / "reference.safetensors", whole)
    for rank in range(2):
        pieces = {name: np.split(array, 2)[rank] for name, array in whole.items()}
        write_safetensors(tmp_path / f"rank{rank}.safetensors", pieces)
    modules = imported_by("check", reference, tmp_path, "--mesh", "tp=2", *options)
    assert "simmesh.formats" in modules and not modules & {*SLOW.split(), *unneeded}


def test_the_list_of_commands_imports_none_of_them():
    modules = imported_by("--help")
    assert not modules & {*SLOW.split(), "rich", "simmesh.formats", "simmesh.compare"}
