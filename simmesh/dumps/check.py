"""Check a parallel run's dump against a reference run's, tensor by tensor."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from simmesh.compare.evidence import Evidence
from simmesh.compare.limits import Context
from simmesh.compare.verdict import by_shape, judge, learn, missing, nearest, untiled
from simmesh.dumps.flips import Flips
from simmesh.dumps.pairing import Pairing, pair_files
from simmesh.dumps.precision import is_widened_float32, run_precision
from simmesh.dumps.report import CheckReport
from simmesh.formats import DumpError, LazyArrays
from simmesh.formats.layout_file import LayoutFile, lookup, read_layout_file
from simmesh.formats.precision import lowest, precision_of
from simmesh.layout import Layout, LayoutError, ProcessMesh, as_mesh


def check(
    reference: str | os.PathLike[str],
    ranks: str | os.PathLike[str],
    mesh: ProcessMesh | str | None = None,
    layout: str | os.PathLike[str] | None = None,
    *,
    tolerance: float | None = None,
    precision: DTypeLike | None = None,
    rename: Mapping[str, str] | None = None,
    ignore: Iterable[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> CheckReport:
    """Compare the file of a single-device run with the folder of a parallel run's rank files.

    Give the `mesh`, to have the layouts inferred, or a `layout` file. The other arguments are the
    command's options; `progress` is told how many tensors are done, and of how many.
    """
    given = _layout(mesh, layout)
    given = replace(
        given,
        tolerance=given.tolerance if tolerance is None else tolerance,
        precision=given.precision if precision is None else precision_of(precision).name,
        rename=given.rename | dict(rename or {}),
        ignore=(*given.ignore, *([ignore] if isinstance(ignore, str) else ignore)),
    )
    pairing = pair_files(Path(reference), Path(ranks), given)
    _require_axes(pairing)
    context = _context(pairing)
    flips, findings = Flips(pairing, context), []
    unchecked = set(given.mesh.ranks)
    for name, stored in pairing.references.items():
        own = lookup(given.tolerances, name)
        context.tolerance = given.tolerance if own is None else own
        pieces, declared = pairing.pieces(name)
        unchecked.difference_update(pieces)
        finding = compare_declared(name, stored.load(), pieces, given.mesh, declared, context)
        findings.append(flips.review(finding))
        if progress:
            progress(len(findings), len(pairing.references))
    return CheckReport(
        given.mesh,
        tuple(flips.conclude(findings)),
        pairing.ordered,
        precision=str(context.precision),
        only_on_ranks=tuple(name for name in pairing.held if name not in pairing.references),
        ignored=pairing.ignored,
        unchecked_ranks=tuple(sorted(unchecked)),
    )


def _layout(mesh: ProcessMesh | str | None, path: str | os.PathLike[str] | None) -> LayoutFile:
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
        if placements := lookup(layout.placements, name):
            try:
                Layout(layout.mesh, placements, stored.shape)
            except LayoutError as error:
                raise DumpError(f"{layout.path}: {name!r}: {error}") from None


def _context(pairing: Pairing) -> Context:
    if pairing.layout.precision:
        ours = theirs = precision_of(pairing.layout.precision)
    else:
        references = list(pairing.references.values())
        pieces = [
            piece for name in pairing.references for piece in pairing.held.get(name, {}).values()
        ]
        ours, theirs = run_precision(pieces), run_precision(references)
        # Both runs must show it: if only one does, it has lost digits, and that is a finding.
        if ours.name == theirs.name == "float64" and is_widened_float32(references + pieces):
            ours = theirs = precision_of("float32")
    both = lowest([ours, theirs])
    return Context(both.name, pairing.layout.tolerance, LazyArrays(pairing.references))


def compare_declared(name, reference, pieces, mesh, declared, context):  # type: ignore[no-untyped-def]
    if not pieces:
        return missing(name, context, declared)
    with np.errstate(all="ignore"):
        evidence = Evidence(name, reference, pieces, mesh, context)
        if not (candidates := by_shape(evidence, declared)):
            return untiled(evidence, declared)
        suspects = nearest(evidence, candidates, inferred=None in declared)
        finding = judge(suspects)
        learn(suspects[0], finding)
        return finding
