"""The `simmesh` command. Exit status: 0 match, 1 mismatch, 2 anything that gave no verdict."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from simmesh.comm.failures import together
from simmesh.comm.launcher import LauncherError, launched_rank
from simmesh.comm.processes import ProcessError, alone, world
from simmesh.show.words import printable
from simmesh.version import __version__

COMMANDS = {
    "run": "run a training script on one process and in parallel, and find the first wrong line",
    "record": "record the first steps of an unmodified PyTorch or Paddle job",
    "check": "compare another stack's per-rank dumps with its single-device dump",
    "verify": "train a scenario in parallel and on one rank, and compare every step",
    "explain": "draw a layout, a reshard or an op's placement rules",
    "golden": "export conformance vectors, or grade another stack's answers to them",
}
# Each process that a launcher starts runs these by itself: they start jobs, and need no MPI.
_OUTSIDE_OF_MPI = ("run", "record")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="simmesh", description="A simulator and verifier for sharded training.")
    parser.add_argument("--version", action="version", version=f"simmesh {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:  # the other commands' imports would only slow the start
            module = importlib.import_module(f"simmesh.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(arguments)


def _run(arguments: Sequence[str]) -> int:
    args = _parse(arguments)
    try:
        return int(args.run(args))
    except SystemExit as stop:
        # rich meets a closed pipe with sys.exit(1), which would read as a mismatch.
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        raise RuntimeError(f"something called sys.exit({stop.code!r})") from stop
    finally:
        sys.stdout.flush()


def _run_on_processes(arguments: Sequence[str]) -> int:
    """Process 0 speaks for all, and runs alone what needs no more than one process."""
    with together("the command"), contextlib.ExitStack() as stack:
        if world().index:
            stack.enter_context(
                contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w")))
            )
        if "verify" in arguments[:1]:
            return _run(arguments)
        if world().index:
            _parse(arguments)
            return 0
        with alone():
            return _run(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these `arguments`, by default the process's, and return its status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    _prepare_streams()
    speaks = True
    try:
        if any(name in arguments[:1] for name in _OUTSIDE_OF_MPI):
            return _run(arguments)
        speaks = world().index == 0
        return _run_on_processes(arguments)
    except BrokenPipeError:  # as under `| head`
        return 141
    except KeyboardInterrupt:
        return 130
    except SystemExit:  # argparse's, after --help
        raise
    except BaseException as error:  # Python's own status for it would be 1, a mismatch
        if os.environ.get("SIMMESH_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        if not launched_rank() if isinstance(error, LauncherError) else speaks:
            _refuse(error, "--json" in arguments)
        return 2
    finally:
        _drop_unwritable_output()


def _prepare_streams() -> None:
    """A closed stream takes output and loses it, and what a stream cannot encode is escaped."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # in this order, each gets its own descriptor again
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _drop_unwritable_output() -> None:
    """Python would try again as it ends, and then change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            if not stream.closed:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _refuse(error: BaseException, as_json: bool) -> None:
    text = "\n".join(map(printable, _explanation(error).split("\n")))
    origin = [note.splitlines()[0].rstrip(".:") for note in getattr(error, "__notes__", [])[:1]]
    text += "".join(f" ({note})" for note in origin if "process 0" not in note)
    with contextlib.suppress(OSError, ValueError):  # a stream may be full, or closed
        print(f"simmesh: error: {text}", file=sys.stderr)
    with contextlib.suppress(OSError, ValueError):
        if as_json:
            print(json.dumps({"format": 1, "ok": False, "error": text}))


def _explanation(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, RecursionError):
        return "an input nests too deeply"
    if isinstance(error, ValueError | OSError | ProcessError):
        return str(error) or type(error).__name__
    return (
        f"{type(error).__name__}: {error}. This is a fault of simmesh, or input that it did not "
        "foresee: SIMMESH_TRACEBACK=1 shows where."
    )
