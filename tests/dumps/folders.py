"""Dump folders for the tests of `simmesh check`."""

import json
from pathlib import Path

import numpy as np

from simmesh.dumps.check import check
from simmesh.formats.dump import write_dump
from simmesh.layout import ProcessMesh, as_placements
from tests.compare.cases import cut

GOLDEN = Path(__file__).parents[2] / "golden"


def dump(folder, references, results=None, mesh="dp=2", placements=None, **options):
    """Write both runs, the second cut along axis 0 unless `placements` says otherwise."""
    mesh, results = ProcessMesh.parse(mesh), references | (results or {})
    placements = {name: "S0" if np.ndim(a) else "R" for name, a in results.items()} | (
        placements or {}
    )
    pieces = {
        name: cut(np.asarray(a), mesh, as_placements(placements[name]))
        for name, a in results.items()
    }
    write_dump(folder, references, pieces, mesh, placements, **options)
    return folder


def check_folder(folder, mesh=None, **options):
    layout = None if mesh else folder / "layout.toml"
    return check(next(folder.glob("reference.*")), folder / "ranks", mesh, layout, **options)


def verdicts(report):
    return {finding.name: (finding.ok, finding.cause) for finding in report.tensors}


def expected_of(case):
    return json.loads((case / "expected.json").read_text())
