"""The `simmesh` command. Exit status: 0 match, 1 mismatch, 2 unusable input."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from simmesh.comm.failures import together
from simmesh.comm.launcher import LauncherError
from simmesh.comm.processes import ProcessError, alone, world
from simmesh.show.words import printable
from simmesh.version import __version__

COMMANDS = {
    "verify": "train a scenario in parallel and on one rank, and compare every step",
    "check": "compare another stack's per-rank dumps with its single-device dump",
    "explain": "draw a layout, a reshard or an op's placement rules",
    "golden": "export conformance vectors, or grade another stack's answers to them",
}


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
    if args.command == "verify":
        return int(args.run(args))
    if world().index:
        return 0  # the other commands need no more than one process
    with alone():
        return int(args.run(args))


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    speaks = True
    try:
        speaks = world().index == 0
        with together("the command"), contextlib.ExitStack() as stack:
            if not speaks:
                stack.enter_context(
                    contextlib.redirect_stdout(stack.enter_context(open(os.devnull, "w")))
                )
            status = _run(arguments)
            sys.stdout.flush()
        return status
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, MemoryError, ProcessError) as error:
        if isinstance(error, LauncherError):
            speaks = os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")) == "0"
        if speaks:
            _refuse(error, "--json" in arguments)
        return 2


def _refuse(error: Exception, as_json: bool) -> None:
    origin = [note.splitlines()[0].rstrip(".:") for note in getattr(error, "__notes__", [])[:1]]
    text = "\n".join(map(printable, str(error).split("\n")))
    text = (text or type(error).__name__) + "".join(
        f" ({note})" for note in origin if "process 0" not in note
    )
    print(f"simmesh: error: {text}", file=sys.stderr)
    if as_json:
        print(json.dumps({"format": 1, "ok": False, "error": text}))
