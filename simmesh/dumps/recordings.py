"""Judge two folders of `simmesh record`: by their tensors, and by what their logs add."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from simmesh.compare.finding import Finding, listing
from simmesh.dumps.check import check
from simmesh.dumps.hangs import hang, mispairing
from simmesh.dumps.report import CheckReport
from simmesh.dumps.topology import Traffic, mesh_of, traffic_of
from simmesh.formats import DumpError
from simmesh.formats.dtensor import with_whole_norms
from simmesh.formats.recording import Recording, is_recording, read_recording
from simmesh.layout import ProcessMesh, as_mesh

_ONE_BATCH = (
    "Both runs must see the same global batch. Draw it from one seed that does not depend on the "
    "rank or on their number, and give each data-parallel rank its own part, as "
    "batch.chunk(world)[rank] does. With a DistributedSampler, use it in the reference too, and "
    "keep batch size x accumulation steps x ranks the same."
)


@dataclass(frozen=True)
class RunReport(CheckReport):
    """A `CheckReport` on recorded jobs.

    steps: how many were compared.
    traffic: the parallel job's collectives in those steps, by group.
    """

    steps: int = 0
    traffic: tuple[Traffic, ...] = ()

    def with_notes(self, notes: Iterable[str]) -> "RunReport":
        return replace(self, notes=tuple(dict.fromkeys([*notes, *self.notes])))

    def to_json(self) -> dict[str, Any]:
        collectives = [asdict(row) | {"ranks": list(row.ranks)} for row in self.traffic]
        return super().to_json() | {"steps": self.steps, "collectives": collectives}


def check_folders(
    reference: object, ranks: object, mesh: ProcessMesh | str | None, twin: object, **options: Any
) -> RunReport:
    """`check`, where `ranks` is a recording. If that hung, no reference is needed."""
    parallel = _open(ranks)
    if hung := report_hang(parallel, mesh):
        return hung
    if reference is None:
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
    return report.with_notes(["The job hung, so no tensors were compared.", *_notes(recording)])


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

    def judge(unclip: bool) -> CheckReport:
        files = with_whole_norms({r: j.tensors(steps, unclip) for r, j in parallel.ranks.items()})
        wide = twin.ranks[0].tensors(steps, unclip) if twin else None
        return check(reference.ranks[0].tensors(steps, unclip), files, mesh, twin=wide, **options)

    report, notes = judge(unclip=True), _notes(reference) + _notes(parallel)
    clipped = any(e.get("clipped", 1) != 1 for each in recordings for e in each.events("tensor"))
    exact = parallel.precision == "float64"
    # A script may average and clip by one factor. Then only the product can be compared.
    scaled = report.first and report.first.cause == "scaled" and report.first.role != "update"
    if scaled and clipped and exact and (stepped := judge(unclip=False)).ok:
        report = stepped
        notes.append("Gradients were compared after clipping, which here also rescales them.")
    if reference.steps != parallel.steps:
        notes.append(
            f"The reference took {reference.steps} of the steps and the parallel run "
            f"{parallel.steps}. Only the first {steps} could be compared."
        )
    given = {field.name: getattr(report, field.name) for field in fields(report)}
    traffic = traffic_of(parallel, report.mesh, steps)
    return _explained(RunReport(**given, steps=steps, traffic=traffic), parallel).with_notes(notes)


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
    if where := stayed_narrow(recording):
        notes.append(f"Not all of `{recording.command}` ran in float64: {where} stayed narrow.")
    return notes


def stayed_narrow(recording: Recording) -> str | None:
    """The first thing that the promotion to float64 did not reach."""
    if recording.precision == "native":
        return None
    for event in recording.events("tensor"):
        narrow = "float" in event["dtype"] and event["dtype"] != "float64"
        if narrow and event["role"] not in ("input", "buffer"):
            return f"{event['stem']} ({event['dtype']})"
    return next((f"a tensor written at {e['source']}" for e in recording.events("narrow")), None)


def _explained(report: RunReport, parallel: Recording) -> RunReport:
    """Say what the values alone cannot: that the data differs, or that calls paired wrongly."""
    first, (wrong, mixed) = report.first, mispairing(parallel.ranks) or (None, set())
    if first is None:
        return report.with_notes([f"{wrong.message} No value shows it."] if wrong else [])
    if first.role == "input":
        message = f"The two runs read different data. {first.message}"
        return _with_first(report, replace(first, message=message, fix=_ONE_BATCH))
    if wrong is None or wrong.step > first.step:
        return report
    if wrong.step == first.step and mixed and first.name.rpartition("/")[2] not in mixed:
        return report.with_notes([wrong.message])
    told = {key: getattr(wrong, key) for key in ("cause", "ranks", "message", "fix", "source")}
    return _with_first(report, replace(first, **told, factor=None))


def _with_first(report: RunReport, finding: Finding) -> RunReport:
    first = report.first
    return replace(report, tensors=tuple(finding if f is first else f for f in report.tensors))
