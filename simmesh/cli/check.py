"""Compare a parallel run's dump with a single-device run's, and name the first wrong tensor."""

import json
from argparse import ArgumentParser, Namespace

from simmesh.cli.progress import progress_bar
from simmesh.dumps.check import check
from simmesh.dumps.report import CheckReport
from simmesh.formats.recording import is_recording


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="REFERENCE", help="the single-device run's file or folder")
    add(
        "ranks",
        nargs="?",
        metavar="RANKS_DIR",
        help="a folder with a file for each rank, a checkpoint, or a recording. One that hung "
        "needs no reference",
    )
    add("--mesh", metavar="M", help="such as dp=2,tp=3; the layouts are then inferred")
    add("--layout", metavar="FILE", help="a TOML file with the mesh and the placements")
    add("--twin", metavar="FILE", help="the reference in a higher precision, to measure rounding")
    add("--precision", metavar="DTYPE", help="the lowest that the runs compute in, such as bf16")
    add("--tolerance", type=float, metavar="X", help="the relative error to allow in every tensor")
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="replace a prefix of the names on the ranks",
    )
    add("--ignore", action="append", default=[], metavar="GLOB", help="leave out these tensors")
    add_report_options(parser)


def add_report_options(parser: ArgumentParser) -> None:
    """Those that `show` reads."""
    add = parser.add_argument
    add("--all", action="store_true", help="list every tensor, however many")
    add("--html", metavar="FILE", help="write the report as one self-contained page")
    add("--json", action="store_true", help="print one JSON object and nothing else")


def run(args: Namespace) -> int:
    if args.ranks is None and not is_recording(args.reference):
        raise ValueError(
            "the following arguments are required: RANKS_DIR (see simmesh check --help)"
        )
    for entry in args.rename:
        if "=" not in entry:
            raise ValueError(
                f"cannot read --rename {entry}: write OLD=NEW, or OLD= to drop a prefix"
            )
    with progress_bar("checking") as progress:
        report = check(
            args.reference,
            args.ranks or args.reference,
            args.mesh,
            args.layout,
            twin=args.twin,
            tolerance=args.tolerance,
            precision=args.precision,
            rename=dict(entry.split("=", 1) for entry in args.rename),
            ignore=args.ignore,
            progress=progress,
        )
    return show(report, args)


def show(report: CheckReport, args: Namespace) -> int:
    """Print the report as `args` asks, and return the exit status."""
    if args.html:
        from simmesh.show.page import write_check_page

        write_check_page(args.html, report)
    if args.json:
        print(json.dumps(report.to_json(), allow_nan=False))
    else:
        from rich.console import Console

        from simmesh.show.findings import print_check_report

        print_check_report(report, Console(), args.all)
    return report.status
