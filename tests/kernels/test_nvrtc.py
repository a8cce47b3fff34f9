"""Every kernel compiles for real GPUs, with CuPy's options, and keeps to its registers."""

import json
import re

import pytest

from kernels_cupy import choosing, grouping, moving
from tests.kernels.harness import build, nvrtc

pytestmark = pytest.mark.one_process


def compiled(kernels, arch):
    options = ["--std=c++17", "-ftz=true", f"-arch={arch}", "--ptxas-options=-v"]
    job = kernels.source(), kernels.names, options

    def compile_to(path):
        path.write_text(json.dumps(nvrtc.compile_kernels(*job)))

    return json.loads(build.cached((job, nvrtc.version()), ".json", compile_to).read_text())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "kernels", [m.KERNELS for m in (grouping, choosing, moving)], ids=lambda k: k.file
)
def test_compiles_without_spills(kernels, arch):
    log, ptx = compiled(kernels, arch)
    assert "warning" not in log
    local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert local == [("0", "0", "0")] * len(kernels.names)
    # Only a test for NaN is blind to the flushing of denormals.
    assert set(re.findall(r"\S+\.ftz|fma\.", ptx)) <= {"setp.nan.ftz", "setp.neu.ftz"}


def test_aligned_rows_move_16_bytes_at_a_time():
    _, ptx = compiled(moving.KERNELS, "sm_90")
    sixteen = r"\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)"
    wide = [
        k for k in ptx.split(".entry") if all(re.search(op + sixteen, k) for op in ("ld", "st"))
    ]
    assert len(wide) == 1 + 4 + 4  # permute, and combine and its gradient in each dtype
