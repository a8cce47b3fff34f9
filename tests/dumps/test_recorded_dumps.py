"""Dumps of real PyTorch, JAX and Paddle runs get the verdicts that they are labelled with."""

import pytest

from simmesh.formats.layout_file import lookup, read_layout_file
from tests.dumps.folders import GOLDEN, check_folder, expected_of

pytestmark = pytest.mark.one_process
CASES = sorted(path.parent for path in GOLDEN.glob("dumps/*/expected.json"))
INFERABLE = [case for case in CASES if expected_of(case)["inferable"]]


def assert_as_expected(report, expected):
    first = report.first
    found = (first.name, first.cause, first.mesh_dim, first.factor) if first else (None,) * 4
    assert found == tuple(expected[key] for key in ("first", "cause", "mesh_dim", "factor"))
    assert {finding.name for finding in report.tensors if not finding.ok} == set(expected["wrong"])
    assert (report.ok, report.ordered) == (expected["ok"], expected["ordered"])


def test_all_the_cases_are_here():
    assert (len(CASES), len(INFERABLE)) == (27, 23)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_with_the_layout_file(case):
    assert_as_expected(check_folder(case), expected_of(case))


@pytest.mark.parametrize("case", INFERABLE, ids=lambda case: case.name)
def test_with_the_mesh_alone(case):
    layout = read_layout_file(case / "layout.toml")
    report = check_folder(case, layout.mesh)
    assert_as_expected(report, expected_of(case))
    for finding in report.tensors:
        if finding.ok:
            assert finding.placements == ",".join(
                map(repr, lookup(layout.placements, finding.name))
            )


@pytest.mark.parametrize(
    ("case", "cause", "advice"),
    [
        ("ok_jax_shard_order", "shard_order", "S0@1,S0@0"),
        ("ok_sp_fp16_partial", "unreduced", "S0,P"),
    ],
)
def test_what_is_never_inferred_comes_with_its_declaration(case, cause, advice):
    first = check_folder(GOLDEN / "dumps" / case, "dp=2,tp=3").first
    assert first.cause == cause
    assert f'as "{advice}"' in first.fix
