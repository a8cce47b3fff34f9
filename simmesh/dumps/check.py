"""Check a parallel run against a reference run, tensor by tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from simmesh.compare.finding import counted, listing
from simmesh.compare.limits import Context
from simmesh.dumps.comparison import Comparison
from simmesh.dumps.pairing import Pairing, pair
from simmesh.dumps.precision import is_widened_float32, run_precision
from simmesh.dumps.report import CheckReport
from simmesh.dumps.sources import PathLike, Ranks, Run, is_small, open_ranks, open_run
from simmesh.formats import DumpError, LazyArrays, RankFiles, Stored, TensorFile
from simmesh.formats.layout_file import LayoutFile, lookup, read_layout_file, rename_rule
from simmesh.formats.precision import lowest, precision_of
from simmesh.formats.recording import is_recording
from simmesh.layout import Layout, LayoutError, ProcessMesh, as_mesh


def check(
    reference: Run,
    ranks: Ranks,
    mesh: ProcessMesh | str | None = None,
    layout: PathLike | None = None,
    *,
    twin: Run | None = None,
    tolerance: float | None = None,
    precision: DTypeLike | None = None,
    rename: Mapping[str, str] | None = None,
    ignore: Iterable[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> CheckReport:
    """Compare a single-device run with a parallel one, and find the first tensor that is wrong.

    Input that cannot be used, or that has no value to compare, raises a ValueError.

    reference: a file or a folder, or `{name: value}` in execution order.
    ranks: the folder of the ranks' files, or `{rank: {name: value}}`.
    mesh: the parallel run's. Where each piece lies is then found from its shape and its values.
        Folders of `simmesh record` need none.
    layout: in its place, a TOML file with the mesh and what is declared about the tensors.
    twin: the reference run again in a higher precision, which measures each tensor's rounding.
    tolerance: a relative error to allow in every tensor, in place of the derived limits.
    precision: the lowest that the runs compute in, where their dtypes do not show it.
    rename: prefixes or globs of names on the ranks, each with the reference's for it.
    ignore: names or globs of tensors to leave out.
    progress: is told how many tensors are done, and of how many.

    >>> import simmesh as sm
    >>> x = np.arange(6.0).reshape(2, 3)
    >>> print(sm.check({"out": x}, {0: {"out": x[:1]}, 1: {"out": x[1:]}}, "dp=2"))
    1 tensor matches; no gradient was compared
    """
    if is_recording(reference) or is_recording(ranks):
        from simmesh.dumps.recordings import check_folders  # which comes back with their tensors

        options = {"tolerance": tolerance, "precision": precision, "rename": rename}
        return check_folders(
            reference, ranks, mesh, twin, layout=layout, ignore=ignore, progress=progress, **options
        )
    given = _layout(mesh, layout)
    given = replace(
        given,
        tolerance=given.tolerance if tolerance is None else tolerance,
        precision=given.precision if precision is None else precision_of(precision).name,
        rename=given.rename | {old: rename_rule(old, new) for old, new in (rename or {}).items()},
        ignore=(*given.ignore, *([ignore] if isinstance(ignore, str) else ignore)),
    )
    widen = is_small(reference)
    file = open_run(reference, "the reference", widen)
    files = open_ranks(ranks, given.mesh, reference, widen)
    with np.errstate(all="ignore"):
        pairing = pair(file, files, given)
        _require_axes(pairing)
        twins = {} if twin is None else _twins(open_run(twin, "the twin", widen), pairing)
        context = _context(pairing, twins)
        comparison = Comparison(pairing, context)
        for done, name in enumerate(pairing.references, 1):
            comparison.add(name)
            if progress:
                progress(done, len(pairing.references))
        findings, notes = comparison.conclude()
    report = CheckReport(
        given.mesh,
        tuple(findings),
        pairing.ordered,
        precision=str(context.precision),
        only_on_ranks=pairing.only_on_ranks,
        ignored=pairing.ignored,
        unchecked_ranks=() if files.whole else _unchecked(pairing),
        notes=(*notes, *_notes(pairing, twins, file, files)),
    )
    if report.first is None:
        _require_proof(report, comparison, files)
    return report


def _layout(mesh: ProcessMesh | str | None, path: PathLike | None) -> LayoutFile:
    if path is None:
        if mesh is None:
            raise DumpError("give the mesh, as in --mesh dp=2,tp=3, or a file, as in --layout FILE")
        return LayoutFile(as_mesh(mesh))
    layout = read_layout_file(path)
    if mesh is not None and str(as_mesh(mesh)) != str(layout.mesh):
        raise DumpError(f"{path}: it has the mesh {layout.mesh}, not {mesh}: give only one of them")
    return layout


def _require_axes(pairing: Pairing) -> None:
    layout = pairing.layout
    for name, stored in pairing.references.items():
        form = lookup(layout.pieces, name)
        try:
            if form:
                Layout(form.mesh, form.placements, (1,) if form.flat else stored.shape)
            elif placements := lookup(layout.placements, name):
                Layout(layout.mesh, placements, stored.shape)
        except LayoutError as error:
            raise DumpError(f"{layout.path}: {name!r}: {error}") from None


def _twins(twin: TensorFile, pairing: Pairing) -> dict[str, Stored]:
    """Its tensors, once it is seen to be the same run with other rounding."""
    twins = {name: twin.tensors[name] for name in pairing.references if name in twin.tensors}
    twins = {name: t for name, t in twins.items() if t.shape == pairing.references[name].shape}
    if not twins:
        raise DumpError(
            f"{twin.path}: no tensor of the twin has a name and a shape of the reference's. "
            "Record the reference again, from the same weights, in a higher precision."
        )
    pairs = ((tensor.load(), pairing.references[name].load()) for name, tensor in twins.items())
    if all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
        raise DumpError(
            f"{twin.path}: the twin equals the reference, so it shows no rounding. "
            "It must be computed in a higher precision, not only saved in one."
        )
    return twins


def _context(pairing: Pairing, twins: Mapping[str, Stored]) -> Context:
    if pairing.layout.precision:
        ours = theirs = precision_of(pairing.layout.precision)
    else:
        references = list(pairing.references.values())
        pieces = [piece for held in pairing.held.values() for piece in held.values()]
        ours, theirs = run_precision(pieces), run_precision(references)
        # Both runs must show it: if only one does, it has lost digits, and that is a finding.
        if ours.name == theirs.name == "float64" and is_widened_float32(references + pieces):
            ours = theirs = precision_of("float32")
    # Most layers run once for each micro-batch. A few run more often, or less.
    calls = sorted(
        max(holder.call for holder in pairing.pieces(name))
        for name, role in pairing.roles.items()
        if role == "activation" and pairing.pieces(name)
    )
    return Context(
        lowest([ours, theirs]).name,
        pairing.layout.tolerance,
        LazyArrays(pairing.references),
        twins=LazyArrays(twins),
        roles=pairing.roles,
        micro_batches=calls[len(calls) // 2] if calls else 1,
    )


def _unchecked(pairing: Pairing) -> tuple[int, ...]:
    checked = {holder.rank for held in pairing.held.values() for holder in held}
    return tuple(rank for rank in sorted(pairing.layout.mesh.ranks) if rank not in checked)


def _notes(
    pairing: Pairing, twins: Mapping[str, Stored], file: TensorFile, files: RankFiles
) -> Iterator[str]:
    if pairing.renames:
        label, theirs = min(pairing.renames.items())
        count = counted("tensor", len(pairing.renames))
        yield f"Found {count} under another name, such as {label}, which is {theirs}."
    if twins and (lacking := [name for name in pairing.references if name not in twins]):
        yield f"The twin lacks {listing('tensor', lacking, 3)}, whose rounding is not measured."
    skipped: dict[str, dict[str, None]] = {}
    for each in (file, *files.files.values()):
        for name, why in each.skipped.items():
            skipped.setdefault(why, {})[name] = None
    for why, names in skipped.items():
        yield f"Not read: {listing('entry', names, 4).replace('entrys', 'entries', 1)} ({why})."


def _require_proof(report: CheckReport, comparison: Comparison, files: RankFiles) -> None:
    if not comparison.saw_a_number:
        raise DumpError("the tensors in common have no finite value, so nothing was compared")
    ignored = set(report.ignored)
    strangers = [r for r in report.unchecked_ranks if files.files[r].tensors.keys() - ignored]
    if strangers:
        raise DumpError(
            f"nothing on {listing('rank', strangers)} has a name or a value of the reference, as "
            f"{next(iter(files.files[strangers[0]].tensors))!r} has not. Rename their tensors with "
            "--rename OLD=NEW, or leave them out with --ignore."
        )
