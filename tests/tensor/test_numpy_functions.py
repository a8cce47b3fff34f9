"""NumPy's functions on tensors: its values and dtypes, their gradients, and what they send."""

import ml_dtypes
import numpy as np
import pytest

import simmesh as sm
from simmesh.tensor import numpy_api  # noqa: F401  it declares ops
from simmesh.tensor.dispatch import OPS
from tests.support import calls
from tests.tensor.numpy_cases import AXES, function
from tests.tensor.op_cases import check_expression, values

(X,) = values([(5, 3, 2)], np.random.default_rng(0))
# Over 4 ranks every axis is uneven, and has an empty shard.
MESH = sm.ProcessMesh.parse("a=4")


def sharded(array=X, placements="S0", **options):
    return sm.shard_tensor(array, MESH, placements, **options)


@pytest.mark.one_process
@pytest.mark.parametrize("text", AXES)
def test_a_call_is_numpys_and_communicates_only_along_its_own_axes(text):
    call = function(text)
    for placement in (sm.Shard(0), sm.Shard(1), sm.Shard(2), sm.Partial()):
        check_expression(lambda xp, x: call(x), [X], MESH, [[placement], [sm.Replicate()]])
    for axis in {0, 1, 2} - set(AXES[text]):
        x = sharded(X, f"S{axis}", requires_grad=True)
        with sm.trace() as log:
            y = call(x)
            if y.requires_grad:
                y.backward(y.detach())
        assert not log.collectives and y.placements[0].is_shard()
    for dtype in ("?", "u1", "f4"):
        array = (X * 3).astype(int).astype(dtype)
        with np.errstate(all="ignore"):
            try:
                expected = np.asarray(call(array))
            except (TypeError, OverflowError):
                continue
            found = call(sharded(array, "S1")).numpy()
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("np.var(x, 0)", ["all_reduce"] * 2),
        ("np.linalg.norm(x, axis=0)", ["all_reduce"]),
        ("np.prod(x, 0)", []),
        ("np.any(x, 0)", []),
        ("np.einsum('ijk,ijk->k', x, x)", []),
        ("np.sort(x, 0)", ["all_gather"]),
        ("np.diff(x, 2, 0)", ["all_gather"]),
        ("np.pad(x, 1)", ["all_gather"]),
    ],
)
def test_along_a_split_axis_a_reduction_sends_results_and_the_rest_gather_once(text, kinds):
    with sm.trace() as log:
        function(text)(sharded())
    assert calls(log) == [(kind, "a") for kind in kinds]


def test_heads_are_repeated_on_the_rank_that_holds_them():
    heads = np.arange(16.0).reshape(2, 8)
    with sm.trace() as log:
        repeated = np.repeat(sharded(heads, "S1"), 3, axis=1)
    assert not log.collectives and np.array_equal(repeated, np.repeat(heads, 3, axis=1))


@pytest.mark.parametrize(
    "text",
    ["x.cumsum(1)", "np.tril(x)", "np.pad(x, 1)", "np.roll(x, 1, 0)", "np.einsum('ijk,jl', x, W)"],
)
def test_a_linear_function_leaves_a_sum_pending(text):
    with sm.trace() as log:
        assert str(function(text)(sharded(X, "P")).placements) == "P"
    assert not log.collectives


def test_bfloat16_is_rounded_once_for_each_function():
    array = (X + 4).astype(ml_dtypes.bfloat16)
    for text in ("x.std(0)", "np.linalg.norm(x)", "x.cumsum(0)", "np.sin(x)", "np.sort(x, 0)"):
        call, x = function(text), sharded(array, requires_grad=True)
        call(x).sum().backward()
        assert x.grad.dtype == array.dtype
        expected = call(array.astype("f4")).astype(array.dtype)
        np.testing.assert_array_equal(call(x).numpy(), expected, strict=True)


def test_gradients_at_zeros_and_bounds():
    def gradient(call, values):
        x = sharded(np.array(values, float), requires_grad=True)
        call(x).sum().backward()
        return x.grad.tolist()

    assert gradient(np.prod, [2, 0, 3]) == [0, 6, 0] and gradient(np.prod, [0, 0, 3]) == [0, 0, 0]
    assert gradient(lambda x: x.clip(0, 1), [-1, 0, 1, 2]) == [0, 1, 1, 0]
    assert gradient(np.cumprod, [2, 0, 3]) == [1, 8, 0]
    assert gradient(np.linalg.norm, [0, 0]) == gradient(np.std, [1, 1]) == [0, 0]


@pytest.mark.parametrize(
    "text",
    [
        "np.median(x, axis=0)",
        "np.fft.rfft(x)",
        "np.linalg.norm(x[..., 0], 2)",
        "np.pad(x, 1, 'mean')",
        "np.logaddexp.reduce(x)",
        "np.modf(x)[0]",
        "np.spacing(x.astype('f2'))",
        "np.cumsum(x, 0, out=np.zeros(x.shape))",
        "np.multiply(x, 2, out=np.zeros(x.shape), where=MASK)",
    ],
)
def test_any_other_call_is_a_traced_gather_that_refuses_to_drop_a_gradient(text):
    call, parameter = function(text), sharded(requires_grad=True)
    with sm.trace() as log, sm.no_grad():
        np.testing.assert_array_equal(call(parameter), call(X), strict=True)
    assert calls(log) == [("all_gather", "a")]
    with pytest.raises(TypeError, match="would lose the gradient"):
        call(parameter)


def test_a_refused_call_writes_nothing():
    total = np.zeros(X.shape)
    with pytest.raises(TypeError, match="would lose the gradient"):
        total += sharded(requires_grad=True)
    assert not total.any()


def test_what_has_no_gradient_to_lose_takes_a_parameter():
    x = sharded(requires_grad=True)
    with sm.trace() as log:
        assert (np.shape(x), np.result_type(x, "f4"), np.allclose(x, X)) == (X.shape, "f8", True)
    assert not log.collectives
    assert np.array_equal(np.digitize(x, [0, 1]), np.digitize(X, [0, 1]))


def fill_in(x):
    """What programs do with an array that NumPy has just made."""
    mask, totals, kept = np.zeros_like(x), [np.ones_like(x, "f4")], np.copy(x)
    np.put_along_axis(mask, np.argmax(x, 1, keepdims=True), 1, 1)
    np.add.at(mask, [0, 0], 2)
    kept[kept < 0] = 0
    kept[1] += x[2]
    kept.sort(0)
    other = kept.astype("f8")
    other -= 1
    for total in totals:
        total += x
    return mask, totals[0], kept, other, x


def test_a_new_result_can_be_filled_in_as_an_array_can():
    for found, expected in zip(fill_in(sharded()), fill_in(X), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def test_adding_in_place_keeps_the_gradient():
    x = sharded(requires_grad=True)
    total = np.zeros_like(x)
    for _ in range(3):
        total += x
    total.sum().backward()
    assert (x.grad.numpy() == 3).all()
    with pytest.raises(TypeError, match="would lose the gradient"):
        np.zeros_like(x)[0] = x[0]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__setitem__(0, 1),
        lambda x: x.sort(),
        lambda x: np.copyto(x, 1),
        lambda x: np.exp(x, out=x),
        lambda x: np.copy(x)[0].__setitem__(0, 1),
        lambda x: np.copy(x).ravel().__setitem__(0, 1),
    ],
)
def test_a_write_that_would_be_lost_is_refused(write):
    x = sharded()
    with pytest.raises(TypeError, match="cannot be changed in place"):
        write(x)
    assert np.array_equal(x, X)


def test_a_result_serves_where_an_array_or_a_number_did():
    def uses(x):
        norm, row = np.linalg.norm(x), np.argmax(x[:, 0, 0])
        return [
            (f"{norm:.3f}", round(norm, 2), bool(norm > 1), "abcde"[row], np.size(x), x.nbytes),
            (X[np.argsort(x[:, 0, 0])].tolist(), np.sort(x).tobytes(), X[1, 1, 1] in np.sort(x)),
            (np.where(x > 0, "up", "down").tolist(), norm == pytest.approx(np.linalg.norm(X))),
        ]

    assert uses(sharded()) == uses(X)


def test_values_on_different_meshes_are_gathered_but_parameters_are_refused():
    def parts(**options):
        return [sm.shard_tensor(X, sm.ProcessMesh(r), "S0", **options) for r in ([0, 1], [2])]

    assert np.array_equal(np.concatenate(parts()), np.concatenate([X, X]))
    with pytest.raises(sm.LayoutError, match="different meshes"):
        np.concatenate(parts(requires_grad=True))


BENT = """
    fabs floor ceil trunc rint sign round heaviside fmax fmin fmod copysign arctan2 clip_below
    clip_above
"""


@pytest.mark.one_process
@pytest.mark.parametrize("name", BENT.split())
def test_an_op_with_a_kink_or_a_jump_names_the_side_that_it_is_on(name):
    op, x = OPS[name], np.linspace(-2, 2, 4000)
    operands = [x, np.full_like(x, -0.7)][: len(op.gradients)]
    bends = np.abs(np.diff(op.kernel(*operands), 2)) > 1e-4
    sides = op.branch(*operands)
    assert bends.any() and (sides[2:] != sides[:-2])[bends].all()


def test_verify_follows_the_choices_that_rounding_tips():
    def loss(model, rows):
        x = model(rows)
        rough = (np.round(x * 8) + np.floor(x * 4) + np.greater(x, 0.25)) % 2 - 0.5
        return (rough * (np.sort(x) + np.clip(x, -0.5, 0.5))).mean()

    def build(mesh):
        model = sm.nn.Linear(32, 12)
        sm.RowWiseParallel().apply(model, mesh)
        rows = np.random.default_rng(0).normal(size=(256, 32)).astype(ml_dtypes.bfloat16)
        return sm.Scenario(model, sm.optim.SGD(0.01, model.parameters()), [rows], loss)

    report = sm.verify(build, "mp=4", dtype="bfloat16")
    ops = {"round", "floor", "elementwise", "argsort", "clip_below", "clip_above"}
    assert report.ok and ops <= set(report.coverage.choices)
