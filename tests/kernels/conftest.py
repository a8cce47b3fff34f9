"""The `cupy` fixture: a stand-in that runs kernels on the CPU, or CuPy if SIMMESH_TEST_GPU=1."""

import os
import sys

import pytest

ON_GPU = os.environ.get("SIMMESH_TEST_GPU") == "1"

# These test the stand-ins for a GPU, and need g++ and NVRTC's Python package.
collect_ignore = ["test_harness.py", "test_nvrtc.py"] if ON_GPU else ["test_real_gpu.py"]


@pytest.fixture(scope="module")
def cupy():
    """The module that `import cupy` gives, for as long as the tests of one file run."""
    if ON_GPU:
        import cupy

        yield cupy
        return
    from tests.kernels.harness.module import cupy

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        yield cupy
