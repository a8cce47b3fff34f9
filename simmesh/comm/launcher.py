"""What the environment says about the launcher, and the start of MPI under one."""

from __future__ import annotations

import ctypes
import faulthandler
import os
from typing import Any

import numpy as np

# Set by the launchers of MPICH and Intel MPI, Open MPI, MVAPICH and Cray. Slurm's come second.
_RANK_VARIABLES = (
    "PMI_RANK",
    "PMI_ID",
    "PMIX_RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PALS_RANKID",
    "ALPS_APP_PE",
)
_SIZE_VARIABLES = (
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
)
_PREFIXES = (
    "PMI_",
    "PMIX_",
    "OMPI_",
    "MV2_COMM_",
    "HYDRA_",
    "MPI_LOCAL",
    "PRTE_",
    "PALS_",
    "ALPS_",
    "SLURM_STEP_",
)
# The id of the process that the launcher started. Its children inherit all these variables.
_LAUNCHED = "SIMMESH_LAUNCHED_PID"


class LauncherError(ValueError):
    """The job was launched on several processes, but MPI cannot join them."""


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def launched_rank() -> int | None:
    return _number(*_RANK_VARIABLES, *(["SLURM_PROCID"] if _number("SLURM_STEP_NUM_TASKS") else []))


def _launched_size() -> int | None:
    """Some launchers do not say. An mpirun inside a Slurm job has steps of its own."""
    by_slurm = _number("SLURM_PROCID") == launched_rank() and "PMI_ID" not in os.environ
    return _number(*_SIZE_VARIABLES, *(["SLURM_STEP_NUM_TASKS"] if by_slurm else []))


def is_launched() -> bool:
    """Whether a launcher started this very process, and perhaps others beside it."""
    size = _launched_size()
    if size == 1 or (size is None and launched_rank() is None):
        return False
    return os.environ.setdefault(_LAUNCHED, str(os.getpid())) == str(os.getpid())


def start_mpi(wait: float) -> Any:
    """A communicator of our own, so that none of the user's receives can take our messages."""
    size, rank = _launched_size(), launched_rank()
    # MPI's start waits for every process, and holds the GIL, so only this watchdog can end it.
    faulthandler.dump_traceback_later(wait, exit=True, file=2)
    try:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        own = MPI.COMM_WORLD.Dup()
    except (ImportError, RuntimeError) as error:
        raise LauncherError(
            f"an MPI launcher started {size or 'several'} processes, but mpi4py cannot load an MPI "
            f"library ({str(error).splitlines()[0]}). Load your cluster's, or `pip install mpich`"
        ) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    if own.size != (size or own.size) or own.size <= (rank or 0):
        raise LauncherError(
            f"the MPI launcher started {size or 'several'} processes, but the library that mpi4py "
            f"loaded ({MPI.get_vendor()[0]}) sees {own.size}: launcher and library do not match. "
            "Use the mpirun that came with that library, or srun with --mpi"
        )
    # pkl5 sends pickles past the 2 GB that an MPI count can hold.
    return pkl5.Intracomm(own)


def forget_launcher() -> None:
    """Clear the launcher's variables, so that a test can launch a job of its own."""
    for name in [name for name in os.environ if name.startswith((*_PREFIXES, _LAUNCHED))]:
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
