"""Record the first steps of an unmodified PyTorch or Paddle job."""

import time
from argparse import ArgumentParser, Namespace

from simmesh.dumps.hangs import hang
from simmesh.dumps.job import Command, JobError, record_job
from simmesh.dumps.run import checked_settings
from simmesh.show.words import printable


def add_recording_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, default=2, metavar="N", help="how many to record (default: 2)")
    add(
        "--precision",
        choices=["float64", "native"],
        default="float64",
        help="promote the job to float64 (the default), or leave it as it is",
    )
    add(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="record only these tensors, besides inputs and parameters",
    )
    add("--timeout", type=float, metavar="S", help="end the job after this many seconds")


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR [options] -- COMMAND ..."
    parser.add_argument("folder", metavar="DIR", help="where the recording goes")
    add_recording_options(parser)
    parser.add_argument("line", nargs="+", metavar="COMMAND", help="the job, after --")


def run(args: Namespace) -> int:
    settings = checked_settings(args.folder, args.steps, args.precision, args.only, args.timeout)
    deadline = None if args.timeout is None else time.monotonic() + args.timeout
    try:
        recording = record_job(Command(args.line), settings, deadline, echo=True)
    except JobError as error:
        if error.crashed and args.precision == "float64":
            raise JobError(f"{error}\nIf float64 is to blame, give --precision native.") from None
        raise
    if not (recording.done and recording.steps):
        print(printable(f"the job hung. {hang(recording.ranks)}"))
        return 1
    for note in dict.fromkeys(event["text"] for event in recording.events("note")):
        print(printable(note))
    steps, ranks = recording.steps, len(recording.ranks)
    print(
        f"recorded {steps} step{'s' * (steps > 1)} of {ranks} rank{'s' * (ranks > 1)} "
        f"in {printable(args.folder)}, at {recording.precision} precision"
    )
    return 0
