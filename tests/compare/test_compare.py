"""The engine on arrays in memory: geometry, odd values, and what counts as rounding."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from simmesh.compare.measure import Yardstick
from simmesh.compare.verdict import Context, assert_matches, compare
from simmesh.layout import ProcessMesh, Shard
from tests.compare.cases import BF16, cut, normal, rounded_differently

pytestmark = pytest.mark.one_process
X = normal(0, (12, 16))


def halves(array):
    return dict(enumerate(np.array_split(array, 2)))


def finding(reference, result, name="x", context=None):
    return compare(name, reference, halves(result), "dp=2", "S0", context)


def off_by(array, error, seed=5):
    """With noise of this relative size, in the same dtype."""
    values = array.astype(np.float64)
    return (values + error * values.std() * normal(seed, array.shape)).astype(array.dtype)


def test_assert_matches_raises_the_diagnosis():
    assert_matches([1.0, 2.0], {0: [1.0], 1: [2.0]}, "tp=2")
    with pytest.raises(AssertionError, match=r"unreduced.*over tp.*all-reduce is missing"):
        assert_matches([1.0, 2.0], {0: [3.0, -1.0], 1: [-2.0, 3.0]}, "tp=2", "R")


@pytest.mark.parametrize(
    ("pieces", "placements", "options", "complaint"),
    [
        ({7: X}, "R", {}, "rank 7, outside of tp=2"),
        ({0: X}, "R,R", {}, "2 placement"),
        ({0: X}, "S2", {}, "out of range"),
        ([X, X], "R", {}, "dict of rank"),
        ({0: "text"}, "R", {}, "not an array of numbers"),
        ({0: X}, "R", {"tolerance": float("nan")}, "give a relative error"),
        ({0: X}, "R", {"precision": "int8"}, "not a floating-point precision"),
    ],
)
def test_bad_arguments(pieces, placements, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        assert_matches(X, pieces, "tp=2", placements, **options)


@pytest.mark.parametrize("placements", ["S0", None])
def test_any_contiguous_split(placements):
    assert compare("x", X, dict(enumerate(np.split(X, [1, 1, 9]))), "ep=4", placements).ok


def test_a_sub_mesh_is_inferred_and_a_gap_is_not_one():
    mesh = "pp=2,tp=2"
    assert compare("x", X, {2: X[:, :8], 3: X[:, 8:]}, mesh).placements == "R,S1"
    gap = compare("x", X, {0: X, 1: X, 2: X}, mesh)
    assert (gap.cause, gap.ranks) == ("shape", (3,))
    assert compare("x", X, {2: X[:, :8]}, mesh, "R,S1").cause == "shape"
    assert compare("x", X, {}, mesh).cause == "missing"


def test_a_wrong_declaration_is_told_the_right_one():
    assert 'declare x as "S0"' in compare("x", X, halves(X), "dp=2", "R").fix


def test_dims_of_one_size_are_all_candidates():
    found = compare("x", X, dict.fromkeys(range(4), 2 * X), "dp=2,tp=2")
    assert (found.cause, found.mesh_dim, found.factor) == ("scaled", None, 2)
    assert "dp or tp" in found.message


@pytest.mark.parametrize(
    ("value", "cause"), [(6.0, "scaled"), (1.0, "scaled"), (3.3, "unexplained")]
)
def test_a_scalar_is_scaled_only_by_a_groups_size(value, cause):
    assert compare("loss", np.float32(3), {0: np.float32([value])}, "dp=2,tp=3").cause == cause


def test_shared_replicas_are_measured_once(monkeypatch):
    calls, squares = Counter(), Yardstick._squares
    monkeypatch.setattr(Yardstick, "_squares", lambda *args: calls.update("x") or squares(*args))
    blocks = halves(X)
    found = compare("x", X, {r: blocks[r % 2] for r in range(4096)}, "dp=2048,tp=2", "R,S0")
    assert (found.ok, len(found.rank_errors), calls["x"]) == (True, 4096, 2)


@pytest.mark.parametrize("shape", [(3, 300, 300), (1 << 20 | 2,), (2, 70_000)])
def test_one_wrong_value_at_the_end_of_a_large_tensor(shape):
    reference = np.ones(shape, np.float32)
    result = reference.copy()
    assert finding(reference, result).ok
    result.flat[-1] = 2
    assert finding(reference, result).ranks == (1,)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 1e-30), ("float32", 1e30), ("float64", 1e-200), ("float64", 1e200)],
)
def test_values_whose_squares_are_out_of_range(dtype, size):
    reference = (X.astype("float64") * size).astype(dtype)
    assert finding(reference, rounded_differently(reference)).ok
    assert finding(reference, 2 * reference).factor == 2
    assert finding(reference, reference[::-1]).cause == "rows_permuted"


@pytest.mark.parametrize("mask", [-np.inf, np.finfo("float32").min, -1e9, -1e4])
def test_masks_hide_no_error(mask):
    def masked(array, k=1):
        return np.where(np.triu(np.ones(X.shape), k), mask, array).astype("float32")

    assert finding(masked(X), masked(rounded_differently(X))).ok
    assert finding(masked(X), masked(off_by(X, 0.001))).cause == "unexplained"
    assert finding(masked(X), masked(2 * X)).factor == 2
    assert not finding(masked(X), masked(X, k=2)).ok


def test_huge_tokens_hide_no_error_in_the_others():
    reference = (normal(0, (64, 16)) * np.where(np.arange(64) == 0, 1000, 1)[:, None]).astype(BF16)
    result = reference.copy()
    result[40] = normal(1, 16)
    assert "row 40" in finding(reference, result).message


def test_nan_in_both_runs_matches_with_a_note():
    reference = np.where(X > 2, np.nan, X)
    assert finding(reference, reference).message == "Both runs have NaN, in the same places."
    assert not finding(reference, X).ok


def test_a_zero_reference_allows_nothing():
    assert finding(0 * X, 0 * X).ok
    assert not finding(0 * X, 1e-9 * X).ok


def test_large_integers_are_not_compared_as_floats():
    reference = np.array([2**60, 5])
    assert not finding(reference, reference + np.array([1, 0])).ok


def test_partial_terms_that_cancel_bring_their_own_rounding():
    terms = {0: (X + 1000).astype("float16"), 1: np.full(X.shape, -1000, "float16")}
    assert compare("x", X.astype("float16"), terms, "tp=2", "P").ok
    assert not compare("x", (X + 5).astype("float16"), terms, "tp=2", "P").ok


def test_fp8_passes_its_rounding_and_not_a_factor():
    fp8 = ml_dtypes.float8_e4m3fn
    assert finding(X, X.astype(fp8)).ok
    assert finding(X, (X / 2).astype(fp8)).factor == 0.5


def test_overrides():
    result = off_by(X, 0.002)
    assert not finding(X, result).ok
    assert finding(X, result, context=Context(precision="bf16")).ok
    assert finding(X, result, context=Context(tolerance=0.01)).ok
    assert not finding(X, rounded_differently(X), context=Context(tolerance=0)).ok


def status(finding):
    return "match" if finding.matches else "undecided" if finding.ok else "wrong"


def test_what_rounding_could_reach_is_undecided_and_a_jump_is_wrong():
    x = X.astype(BF16)

    def statuses(*errors):
        context = Context()
        return [status(finding(x, off_by(x, error), "out", context)) for error in errors]

    assert statuses(0.02, 0.06, 0.9) == ["match", "undecided", "wrong"]
    assert statuses(0.002, 0.06) == statuses(0, 0, 0, 0.06)[2:] == ["match", "wrong"]
    with pytest.raises(AssertionError, match=r"undecided.*twin"):
        assert_matches(x, halves(off_by(x, 0.06)), "dp=2")


@pytest.mark.parametrize(("noise", "expected"), [(0.05, "match"), (0.005, "wrong")])
def test_a_twin_settles_it(noise, expected):
    x = X.astype(BF16)
    context = Context(twins={"x": off_by(X, noise, seed=9)})
    assert status(finding(x, off_by(x, 0.06), context=context)) == expected


def test_a_twin_shows_one_wrong_token_among_many():
    exact = normal(0, (4096, 16))
    result = rounded_differently(exact.astype(BF16))
    assert_matches(exact.astype(BF16), halves(result), "dp=2", twin=exact)
    result[77] = off_by(result[77], 0.1)
    with pytest.raises(AssertionError, match="row 77"):
        assert_matches(exact.astype(BF16), halves(result), "dp=2", twin=exact)


def test_float64_has_one_limit():
    x = normal(0, (12, 16), "float64")
    assert [status(finding(x, off_by(x, error))) for error in (5e-11, 2e-10)] == ["match", "wrong"]


def test_a_role_counts_and_a_name_does_not():
    x = X.astype(BF16)
    names = ("out", "x", "exp_avg.w", "upgrade", "a.grad.b", "grad.w", "w.grad")
    assert [finding(x, off_by(x, 0.06), name).matches for name in names] == [False] * 5 + [True] * 2
    assert finding(x, off_by(x, 0.06), context=Context(roles={"x": "gradient"})).matches
    assert finding(X, 1.01 * X, context=Context(roles={"x": "update"})).cause == "wrong_update"


@pytest.mark.parametrize("dtype", [BF16, "float16", "float32", "float64"])
def test_a_gradient_of_pure_noise_passes_and_a_small_scaled_one_fails(dtype):
    eps = float(ml_dtypes.finfo(dtype).eps)
    noise, other = ((normal(seed, 32) * eps).astype(dtype) for seed in (1, 2))
    context = Context(references={"grad.q.b": normal(0, 32, dtype), "grad.k.b": noise})
    found = finding(noise, other, "grad.k.b", context)
    assert found.ok and found.error <= found.tolerance and "noise" in found.message
    doubled = finding(noise, 2 * noise, "grad.k.b", context)
    assert doubled.cause == (None if dtype == "float64" else "scaled")
    assert not finding(noise, normal(3, 32, dtype) / 10, "grad.k.b", context).ok
    assert not finding(noise, other, "k.out", context).ok


def test_in_float32_a_switched_relu_must_be_seen():
    hidden, context = np.maximum(X, 0), Context()
    assert not finding(X, off_by(X, 0.01), "grad.w", context).ok
    switched = hidden.copy()
    switched.flat[hidden.argmin()] = 1e-8
    assert finding(hidden, switched, "relu.out", context).ok
    assert status(finding(X, off_by(X, 0.01), "grad.w", context)) == "undecided"
    context.straight = True
    assert status(finding(X, off_by(X, 0.3), "grad.w", context)) == "wrong"


@pytest.mark.parametrize("shape", [(100_000,), (500, 2), (40, 16)])
def test_unrelated_values_get_no_cause(shape):
    reference, result = normal(0, shape, BF16), normal(1, shape, BF16)
    assert finding(reference, result).cause == "unexplained"


def test_the_callers_arrays_are_left_alone():
    mesh = ProcessMesh.parse("dp=2")
    reference, pieces = X.copy(), cut(X[::-1], mesh, [Shard(0)])
    for array in (reference, *pieces.values()):
        array.flags.writeable = False
    assert compare("x", reference, pieces, mesh).cause == "rows_permuted"


@pytest.mark.parametrize("dtype", [BF16, "float32"])
def test_a_vectors_elements_are_its_rows(dtype):
    reference = normal(0, 2000, dtype)
    swapped, changed = reference.copy(), reference.copy()
    swapped[[3, 1500]], changed[[3, 1500]] = reference[[1500, 3]], reference[[8, 9]]
    assert finding(reference, rounded_differently(swapped)).cause == "rows_permuted"
    assert finding(reference, changed).cause == "unexplained"


def test_a_small_gradient_with_a_signal_is_not_excused_as_noise():
    small = (normal(1, 32) / 1000).astype(BF16)
    context = Context(references={"grad.w": normal(0, 32, BF16), "grad.b": small})
    dropped = np.where(np.arange(32) == np.abs(small).argmax(), 0, small).astype(BF16)
    assert finding(small, dropped, "grad.b", context).cause == "rows_dropped"
    replicas = {0: small, 1: off_by(small, 0.4)}
    assert not compare("grad.b", small, replicas, "dp=2", "R", context).matches
