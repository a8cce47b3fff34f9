"""Judge two folders of `simmesh record`: by their tensors, and by what their logs add."""

import os
from dataclasses import fields
from typing import Any

from simmesh.compare.finding import listing
from simmesh.dumps.check import check
from simmesh.dumps.explanations import explain
from simmesh.dumps.hangs import hang
from simmesh.dumps.report import CheckReport
from simmesh.dumps.run_report import RunReport
from simmesh.dumps.topology import mesh_of, traffic_of
from simmesh.formats import DumpError
from simmesh.formats.recording import Recording, is_recording, read_recording
from simmesh.layout import ProcessMesh, as_mesh


def check_folders(
    reference: object, ranks: object, mesh: ProcessMesh | str | None, twin: object, **options: Any
) -> RunReport:
    """`check`, where `ranks` is a recording. If that hung, the reference is not read."""
    parallel = _open(ranks)
    if (hung := report_hang(parallel, mesh)) is not None:
        return hung
    if reference == ranks:
        raise DumpError(f"{ranks}: its logs show no hang. To compare it, name the reference first.")
    return compare(
        _open(reference), parallel, mesh, None if twin is None else _open(twin), **options
    )


def _open(folder: object) -> Recording:
    if not isinstance(folder, str | os.PathLike) or not is_recording(folder):
        raise DumpError(f"{folder}: not a folder of `simmesh record`. Record both sides alike.")
    return read_recording(folder)


def report_hang(recording: Recording, mesh: ProcessMesh | str | None = None) -> RunReport | None:
    finding = None if recording.done and recording.steps else hang(recording.ranks)
    if finding is None:
        return None
    known = mesh_of(recording) if mesh is None else as_mesh(mesh)
    traffic = traffic_of(recording, known, finding.step + 1)
    report = RunReport(known, (finding,), True, recording.precision, (), (), traffic=traffic)
    return report.with_notes(_notes(recording))


def compare(
    reference: Recording,
    parallel: Recording,
    mesh: ProcessMesh | str | None = None,
    twin: Recording | None = None,
    **options: Any,
) -> RunReport:
    """`options` are those of `check`."""
    recordings = [reference, parallel, *filter(None, [twin])]
    _require_comparable(reference, parallel, recordings)
    steps = min(recording.steps for recording in recordings)
    if mesh is None and options.get("layout") is None:
        mesh = mesh_of(parallel)

    idle = parallel.idle_weights()

    def judge(unclip: bool) -> CheckReport:
        files = {r: j.tensors(steps, unclip, idle[r]) for r, j in parallel.ranks.items()}
        wide = twin.ranks[0].tensors(steps, unclip) if twin else None
        return check(reference.ranks[0].tensors(steps, unclip), files, mesh, twin=wide, **options)

    report, notes = judge(unclip=True), _notes(reference) + _notes(parallel)
    clipped = any(e.get("clipped", 1) != 1 for each in recordings for e in each.events("tensor"))
    exact = parallel.precision == "float64"
    # A script may average and clip by one factor. Then only the product can be compared.
    first = report.first
    scaled = first and first.cause == "scaled" and first.role != "update"
    if first and scaled and clipped and exact and (stepped := judge(unclip=False)).ok:
        notes.append(
            f"Gradients match only after clipping: before, the ranks' are {first.factor or 1:.4g} "
            "times the reference's. That is right if one factor both averages and clips them. If "
            "not, clipping hides a wrong scale."
        )
        report = stepped
    notes += [
        f"Rank {rank} holds {listing('weight', sorted(names), 3)}, which only other ranks use. Its "
        "copies were not compared."
        for rank, names in idle.items()
        if names
    ]
    if reference.steps != parallel.steps:
        notes.append(
            f"The reference took {reference.steps} of the steps and the parallel run "
            f"{parallel.steps}. Only the first {steps} could be compared."
        )
    given = {field.name: getattr(report, field.name) for field in fields(report)}
    traffic = traffic_of(parallel, report.mesh, steps)
    first, more = explain(report.first, reference, parallel)
    given["tensors"] = tuple(first if each is report.first else each for each in report.tensors)
    return RunReport(**given, steps=steps, traffic=traffic).with_notes(notes + more)


def _require_comparable(reference: Recording, parallel: Recording, every: list[Recording]) -> None:
    for each in every:
        if absent := [rank for rank in range(each.world) if rank not in each.ranks]:
            raise DumpError(
                f"{each.folder}: the job had {each.world} ranks, and nothing is here of "
                f"{listing('rank', absent)}. Copy every machine's files into one folder."
            )
        if not each.done or not each.steps:
            raise DumpError(
                f"{each.folder}: the job ended before its steps were recorded, and its logs show "
                "no hang. Record it again."
            )
        stepping = [j.rank for j in each.journals.values() if j.steps and j.world == each.world]
        if len(set(stepping)) < len(stepping):
            raise DumpError(
                f"{each.folder}: `{each.command}` trained in {len(stepping)} processes, but as "
                f"separate jobs of {each.world}. Each process must join one process group."
            )
        if each is not parallel and each.world > 1:
            raise DumpError(
                f"the reference must be one process, but `{each.command}` has {each.world}"
            )
    if (reference.precision == "native") != (parallel.precision == "native"):
        raise DumpError(
            f"{reference.folder} was recorded with --precision {reference.precision} and "
            f"{parallel.folder} with {parallel.precision}. A seed then gives other weights: "
            "record both alike."
        )


def _notes(recording: Recording) -> list[str]:
    notes = [event["text"] for event in recording.events("note")]
    for dtype, what in stayed_narrow(recording).items():
        notes.append(f"Not all of `{recording.command}` ran in float64: {what} stayed {dtype}.")
    return notes


def stayed_narrow(recording: Recording) -> dict[str, str]:
    """For each dtype that the promotion to float64 did not reach, the first thing in it."""
    found: dict[str, str] = {}
    for event in recording.events("tensor") if recording.precision != "native" else ():
        if "float" in event["dtype"] and event["dtype"] != "float64" and event["role"] != "buffer":
            found.setdefault(event["dtype"], event["stem"])
    for event in recording.events("narrow"):
        found.setdefault(event["dtype"], f"a tensor at {event['source']}")
    return found
