"""The kernels compile for real GPUs, with CuPy's options, and keep to their registers.

Each file's instantiations are dealt out among the architectures. With SIMMESH_TEST_ARCHS=all, each
is compiled for all of them, which takes some minutes.
"""

import json
import os
import re

import pytest

from kernels_cupy import moving
from tests.kernels.harness import build, nvrtc
from tests.kernels.sweep import ALL_KERNELS

pytestmark = pytest.mark.one_process

ARCHS = ["sm_75", "sm_120", "sm_90", "sm_80", "sm_100", "sm_86", "sm_89"]
EVERYTHING = os.environ.get("SIMMESH_TEST_ARCHS") == "all"


def share(kernels, arch):
    return kernels.names if EVERYTHING else kernels.names[ARCHS.index(arch) :: len(ARCHS)]


def compiled(kernels, arch):
    options = ["--std=c++17", "-ftz=true", f"-arch={arch}", "--ptxas-options=-v"]
    job = kernels.source(), share(kernels, arch), options

    def compile_to(path):
        path.write_text(json.dumps(nvrtc.compile_kernels(*job)))

    return json.loads(build.cached((job, nvrtc.version()), ".json", compile_to).read_text())


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("kernels", ALL_KERNELS, ids=lambda kernels: kernels.file)
def test_compiles_without_spills(kernels, arch):
    log, ptx = compiled(kernels, arch)
    assert "warning" not in log
    local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert local == [("0", "0", "0")] * len(share(kernels, arch))
    # Only a test for NaN is blind to the flushing of denormals.
    assert set(re.findall(r"\S+\.ftz|fma\.", ptx)) <= {"setp.nan.ftz", "setp.neu.ftz"}


def test_aligned_rows_move_16_bytes_at_a_time():
    entries = [e for arch in ARCHS for e in compiled(moving.KERNELS, arch)[1].split(".entry")]
    sixteen = r"\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)"
    wide = [e for e in entries if all(re.search(op + sixteen, e) for op in ("ld", "st"))]
    # Permute, and combine and its gradient in each dtype.
    assert len(wide) == (1 + 4 + 4) * (len(ARCHS) if EVERYTHING else 1)
