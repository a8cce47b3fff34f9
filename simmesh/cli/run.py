"""Run a training script on one process and in parallel, and find the first wrong line."""

from argparse import REMAINDER, ArgumentParser, Namespace

from simmesh.cli.check import add_report_options, show
from simmesh.cli.record import add_recording_options
from simmesh.dumps.run import run as run_both
from simmesh.show.jobs import job_progress


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", type=int, metavar="N", help="run SCRIPT on 1 process and on N, as torchrun would")
    add("--reference", metavar="COMMAND", help="the single-process run, as a shell line")
    add("--parallel", metavar="COMMAND", help="the parallel run, with its launcher")
    add_recording_options(parser)
    add("--mesh", metavar="M", help="such as dp=2,tp=3; by default the job's own")
    add("--keep", metavar="DIR", help="keep the recordings in this folder")
    add_report_options(parser)
    add("script", nargs=REMAINDER, metavar="SCRIPT [ARGS]", help="all after it is the script's")


def run(args: Namespace) -> int:
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    given = [
        bool(script),
        args.n is not None,
        args.reference is not None,
        args.parallel is not None,
    ]
    if given not in ([True, True, False, False], [False, False, True, True]):
        raise ValueError(
            "give either -n N SCRIPT [ARGS], or both --reference COMMAND and --parallel COMMAND, "
            "each in quotes (see simmesh run --help)"
        )
    with job_progress() as progress:
        report = run_both(
            script or args.reference,
            args.parallel,
            processes=args.n,
            steps=args.steps,
            precision=args.precision,
            mesh=args.mesh,
            only=args.only,
            keep=args.keep,
            timeout=args.timeout,
            progress=progress,
        )
    return show(report, args)
