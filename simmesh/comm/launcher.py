"""What the environment says about the launcher, and the start of MPI under one."""

from __future__ import annotations

import ctypes
import faulthandler
import os
from typing import Any

import numpy as np

# Set by MPICH's and Intel's mpirun (and srun with PMI-2), Open MPI's, and MVAPICH's.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "MV2_COMM_", "HYDRA_", "MPI_LOCAL", "PRTE_")


class LauncherError(ValueError):
    """The job was launched on several processes, but MPI cannot join them."""


def launched_size() -> int | None:
    """How many processes the launcher says that it started, or None without a launcher."""
    names = _SIZE_VARIABLES + (("SLURM_STEP_NUM_TASKS",) if "PMIX_RANK" in os.environ else ())
    sizes = (os.environ.get(name, "") for name in names)
    return next((int(size) for size in sizes if size.isdigit()), None)


def start_mpi(size: int, wait: float) -> Any:
    """MPI's world communicator, checked against the `size` that the launcher announced."""
    # MPI's start waits for every process, and holds the GIL, so only this watchdog can end it.
    faulthandler.dump_traceback_later(wait, exit=True, file=2)
    try:
        from mpi4py import MPI
        from mpi4py.util import pkl5
    except (ImportError, RuntimeError) as error:
        raise LauncherError(
            f"an MPI launcher started {size} processes, but mpi4py cannot load an MPI library "
            f"({str(error).splitlines()[0]}). Load your cluster's, or `pip install mpich`"
        ) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    if MPI.COMM_WORLD.size != size:
        raise LauncherError(
            f"the MPI launcher started {size} processes, but the library that mpi4py loaded "
            f"({MPI.get_vendor()[0]}) sees {MPI.COMM_WORLD.size}: launcher and library do not "
            "match. Use the mpirun that came with that library"
        )
    # pkl5 sends large arrays without a copy, and past the 2 GB that an MPI count can hold.
    return pkl5.Intracomm(MPI.COMM_WORLD)


def forget_launcher() -> None:
    """Hide the launcher from child processes, which would otherwise try to join the job."""
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        del os.environ[name]


def use_one_blas_thread() -> None:
    """The thread count changes the order of sums, so it must not depend on the launcher.

    One thread is also up to 40 times faster when processes outnumber cores. A count that the
    user has set is left alone.
    """
    if {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"} & set(os.environ):
        return
    numpy = ctypes.CDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
    for prefix in ("scipy_openblas", "openblas"):
        for suffix in ("64_", ""):
            if setter := getattr(numpy, f"{prefix}_set_num_threads{suffix}", None):
                setter(1)
