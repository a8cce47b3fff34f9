"""Over random layouts and dtypes, correct pieces pass, and each planted fault is named."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simmesh.layout import Partial, ProcessMesh, R, Shard
from tests.compare.cases import EXACT, any_cases, cut, normal, plain_cases, wide

pytestmark = pytest.mark.one_process
either = st.booleans()  # whether the placements are declared


def verdict(finding):
    return finding.ok, finding.cause, finding.mesh_dim


def some_dim(data, case):
    return data.draw(st.integers(0, case.mesh.ndim - 1))


def some_row(data, case):
    return tuple(data.draw(st.integers(0, n - 1)) for n in case.reference.shape[:-1])


def holders(pieces):
    return sorted(rank for rank, piece in pieces.items() if piece.size)


@given(any_cases())
def test_correct_pieces_pass(case):
    finding = case.compare(case.cut(case.result))
    assert verdict(finding) == (True, None, None)
    assert finding.error <= finding.tolerance
    assert set(finding.rank_errors) == set(case.mesh.ranks)


@given(any_cases())
def test_other_values_fail(case):
    other = ~case.reference if case.reference.dtype == bool else 3 * wide(case.reference) + 50
    assert case.compare(case.cut(other)).ok == (case.reference.size == 0)


@given(plain_cases())
def test_plain_layouts_are_inferred(case):
    finding = case.compare(case.cut(case.result), declared=False)
    assert (finding.ok, finding.placements) == (True, ",".join(map(repr, case.placements)))


@given(plain_cases(), either, either, st.data())
def test_scaled_by_a_dims_size(case, declared, inverse, data):
    dim = some_dim(data, case)
    factor = case.mesh.shape[dim] ** (-1.0 if inverse else 1.0)
    finding = case.compare(case.cut(wide(case.result) * factor), declared)
    assert verdict(finding) == (False, "scaled", case.mesh.dim_names[dim])
    assert finding.factor == pytest.approx(factor)


@given(plain_cases(), either, st.sampled_from([-1, 0.8, 0.965, 1.25, 1000]))
def test_scaled_by_anything(case, declared, factor):
    finding = case.compare(case.cut(wide(case.result) * factor), declared)
    assert verdict(finding) == (False, "scaled", None)
    assert finding.factor == pytest.approx(factor, rel=0.01)


@given(plain_cases(), either, st.sampled_from(["sum", "avg"]), st.data())
def test_unreduced(case, declared, kind, data):
    dim = some_dim(data, case)
    case.placements[dim] = Partial(kind)
    pieces = case.cut(case.result)
    case.placements[dim] = R
    assert verdict(case.compare(pieces, declared)) == (False, "unreduced", case.mesh.dim_names[dim])


@given(plain_cases(), either, st.data())
def test_replicas_differ(case, declared, data):
    dim = some_dim(data, case)
    case.placements[dim] = R
    pieces, drifted = case.cut(case.result), case.cut(normal(777, case.reference.shape))
    stray = {rank: drifted[rank] for rank in case.mesh.sub_meshes(dim)[-1].ranks}
    finding = case.compare(pieces | stray, declared)
    assert verdict(finding) == (False, "replicas_differ", case.mesh.dim_names[dim])
    assert set(finding.ranks) <= set(holders(stray))


@given(plain_cases(), either, st.data())
def test_ranks_in_another_order(case, declared, data):
    dim = some_dim(data, case)
    case.placements[dim] = Shard(0)
    turned = ProcessMesh(np.roll(case.mesh.mesh, 1, dim))
    pieces = cut(case.result, turned, case.placements)
    finding = case.compare(pieces, declared)
    # Where only an empty piece changes places, the pieces are a legal, uneven split.
    assert finding.cause == "shard_order" or (finding.ok and len(holders(pieces)) < len(pieces))
    if declared and len({piece.shape for piece in pieces.values()}) == 1:
        assert not finding.ok


@given(plain_cases(), either, st.sampled_from([2, 3]), st.data())
def test_another_split_factor(case, declared, factor, data):
    case.reference = normal(0, (30 * factor, 8), case.reference.dtype)
    dim = some_dim(data, case)
    case.placements = [Shard(0, factor) if d == dim else R for d in range(case.mesh.ndim)]
    pieces = case.cut(case.result)
    case.placements[dim] = Shard(0)
    finding = case.compare(pieces, declared)
    assert verdict(finding) == (False, "shard_order", None)
    assert f"S0/{factor}" in finding.fix


@given(plain_cases(), either, st.data())
def test_addend_repeated(case, declared, data):
    dim, shape = some_dim(data, case), case.reference.shape
    addend_shape = data.draw(st.sampled_from([shape, shape[-1:]]))
    bias, decoy = (normal(seed, addend_shape, case.reference.dtype) for seed in (500, 501))
    pieces = case.cut(wide(case.result) + (case.mesh.shape[dim] - 1) * wide(bias))
    finding = case.compare(pieces, declared, bias=bias, decoy=decoy)
    assert verdict(finding) == (False, "addend_repeated", case.mesh.dim_names[dim])
    assert "bias" in finding.message
    assert case.compare(pieces, declared, decoy=decoy).cause == "unexplained"


@given(plain_cases(), either)
def test_rows_permuted(case, declared):
    rows = case.result.reshape(-1, case.reference.shape[-1]).copy()
    rows[[0, 2, -1]] = rows[[2, -1, 0]]
    finding = case.compare(case.cut(rows.reshape(case.reference.shape)), declared)
    assert finding.cause == "rows_permuted" or (finding.cause == "shard_order" and len(rows) < 15)


@given(plain_cases(), either, st.data())
def test_rows_dropped(case, declared, data):
    result = case.result
    result[some_row(data, case)] = 0
    assert verdict(case.compare(case.cut(result), declared)) == (False, "rows_dropped", None)


@given(plain_cases(), either, st.data())
def test_one_wrong_row_has_no_cause_but_has_a_place(case, declared, data):
    result, row = case.result, some_row(data, case)
    result[row] = wide(result[row]) + np.sign(normal(900, result.shape[-1]))
    marks = np.zeros(result.shape)
    marks[row] = 1
    finding = case.compare(case.cut(result), declared)
    assert verdict(finding) == (False, "unexplained", None)
    assert set(finding.ranks) == {rank for rank, piece in case.cut(marks).items() if piece.any()}


@given(plain_cases(), either, st.sampled_from([np.nan, np.inf, -np.inf]), st.data())
def test_nonfinite(case, declared, value, data):
    pieces = case.cut(case.result)
    rank = data.draw(st.sampled_from(holders(pieces)))
    pieces[rank].flat[0] = value
    finding = case.compare(pieces, declared)
    assert (finding.ok, finding.cause, finding.ranks) == (False, "nonfinite", (rank,))


@given(plain_cases(), either)
def test_padding_that_leaks(case, declared):
    pieces = case.cut(np.concatenate([case.result, 0 * case.result[:1]]))
    assert verdict(case.compare(pieces, declared)) == (False, "shape", None)


@given(plain_cases(EXACT), either, st.data())
def test_integers_compare_exactly(case, declared, data):
    result, at = case.reference.copy(), (*some_row(data, case), 0)
    assert case.compare(case.cut(result), declared).ok
    result[at] ^= True
    assert verdict(case.compare(case.cut(result), declared)) == (False, "unexplained", None)
