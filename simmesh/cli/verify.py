"""`simmesh verify`: train scenarios in parallel and on one rank, and compare them."""

from __future__ import annotations

import contextlib
import itertools
import json
import runpy
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from simmesh.cli.progress import progress_bar
from simmesh.comm.processes import ProcessError, world
from simmesh.layout import ProcessMesh, as_mesh
from simmesh.training import builtin, language_models
from simmesh.training.builds import Builds, Options
from simmesh.training.report import Report
from simmesh.training.verify import verify

_MODEL_FLAGS = ("inputs", "sequence_parallel", "sharding_level", "micro_batches", "shrink")
_MODELS = f"{', '.join(builtin.LANGUAGE_MODELS)} and model folders"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "scenarios",
        nargs="*",
        metavar="SCENARIO",
        help=f"{', '.join(builtin.SCENARIOS)}, a FILE.py or a model folder (default: ep ep-shared)",
    )
    add("--mesh", metavar="M", help="such as dp=2,mp=2; by default, the scenario's own")
    add("--steps", type=int, metavar="N", help="by default 5; a file's batches; 1 for a folder")
    add("--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="to compute in")
    add("--precision", metavar="DTYPE", help="a lower one that the parallel run alone rounds to")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the parallel run computes")
    add("--seed", type=int, default=0, metavar="N", help="of the weights and batches")
    add("--dump", type=Path, metavar="DIR", help="write step 0 as `simmesh check` reads it")
    add("--html", type=Path, metavar="FILE", help="write the report as one self-contained page")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add = parser.add_argument_group(f"for {_MODELS}").add_argument
    add("--inputs", type=Path, metavar="FILE", help="a tensor file whose input_ids are the batch")
    add("--sequence-parallel", action="store_true", help="split the sequence over mp or tp")
    add("--sharding-level", "--sharding-stage", type=int, choices=range(4), help="ZeRO over dp")
    add("--micro-batches", type=int, metavar="N", help="accumulate gradients over N of them")
    add("--shrink", action="store_true", help="cut a folder's model down, on random weights")


class _Job(NamedTuple):
    name: str
    mesh: ProcessMesh
    steps: int | None
    builds: Builds
    file: Path | None = None


def run(args: Namespace) -> int:
    names = args.scenarios or ["ep", "ep-shared"]
    if args.dump and len(names) != 1:
        raise ValueError("--dump writes one scenario: name exactly one")
    for flag, least in (("steps", 1), ("micro_batches", 1), ("seed", 0)):
        if (value := getattr(args, flag)) is not None and value < least:
            raise ValueError(f"--{flag.replace('_', '-')} is {value}, but must be {least} or more")
    # What a user's scenario prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr if args.json and not world().index else sys.stdout):
        jobs = [_job(name, args) for name in names]
        for job in jobs if world().index == 0 else ():
            for note in job.builds.notes:
                print(f"{job.name}: {note}", flush=True)
        reports = [_verify(job, args) for job in jobs]
    ok = all(report.ok for report in reports)
    if args.html and world().index == 0:
        from simmesh.show.page import write_verify_page

        write_verify_page(args.html, reports, world().size)
    if args.json:
        scenarios = [
            report.to_json() | {"model_notes": job.builds.notes}
            for job, report in zip(jobs, reports, strict=True)
        ]
        print(
            json.dumps({"format": 1, "ok": ok, "processes": world().size, "scenarios": scenarios})
        )
    elif world().index == 0:
        from rich.console import Console

        from simmesh.show.training import print_reports

        print_reports(reports, world().size, Console())
    return 0 if ok else 1


def _job(name: str, args: Namespace) -> _Job:
    path, known = Path(name), builtin.SCENARIOS.get(name)
    if not known and not path.is_dir() and not (path.suffix == ".py" and path.is_file()):
        raise ValueError(
            f"there is no scenario {name!r}: give {', '.join(builtin.SCENARIOS)}, "
            "an existing FILE.py, or a folder with a Hugging Face model"
        )
    is_model = name in builtin.LANGUAGE_MODELS if known else path.is_dir()
    flags = {flag: getattr(args, flag) for flag in _MODEL_FLAGS if getattr(args, flag)}
    if flags and not is_model:
        flag = next(iter(flags)).replace("_", "-")
        raise ValueError(f"--{flag} is for {_MODELS}, not for {name}")
    if known and args.shrink:
        raise ValueError(f"--shrink is for model folders: {name} is small already")
    if not known and not is_model:
        return _job_from_file(path, args)
    mesh = as_mesh((known.mesh if known else "dp=2,mp=2") if args.mesh is None else args.mesh)
    steps = args.steps or (5 if known and not args.inputs else 1)
    options = Options(mesh, steps, args.dtype or "float32", **flags)
    builds = known.builds(options) if known else language_models.from_folder(path, options)
    return _Job(name, mesh, steps, builds)


def _job_from_file(path: Path, args: Namespace) -> _Job:
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE.py` does
    with _blaming(path):
        found = runpy.run_path(str(path), run_name="scenario")
    if not callable(found.get("build")):
        raise ValueError(f"{path} must define build(mesh), which returns an sm.Scenario")
    mesh = found.get("MESH") if args.mesh is None else args.mesh
    if mesh is None:
        raise ValueError(f'{path} defines no MESH: add MESH = "dp=2,mp=2", or pass --mesh')
    return _Job(
        str(path), as_mesh(mesh), args.steps, Builds(found["build"], found.get("reference")), path
    )


def _verify(job: _Job, args: Namespace) -> Report:
    done = itertools.count(1)
    with progress_bar(job.name, job.steps) as progress, _blaming(job.file):
        return verify(
            job.builds.parallel,
            job.mesh,
            job.steps,
            job.builds.reference,
            name=job.name,
            seed=args.seed,
            dtype=args.dtype,
            precision=args.precision,
            device=args.device,
            dump=args.dump,
            on_step=lambda: progress(next(done), job.steps),
        )


@contextlib.contextmanager
def _blaming(file: Path | None) -> Iterator[None]:
    """An exception in a user's scenario is unusable input: one message, with the line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if file is None or isinstance(error, ProcessError):
            raise
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)
        ]
        where = f"{file}, line {lines[-1]}" if lines else str(file)
        blamed = ValueError(f"{where}: {type(error).__name__}: {error}")
        for note in getattr(error, "__notes__", []):
            blamed.add_note(note)
        raise blamed from None
