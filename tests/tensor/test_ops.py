import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.tensor.dispatch import Op
from simmesh.tensor.ops.ufuncs import BY_UFUNC
from simmesh.testing import cases
from tests.support import calls, distribute, put_together
from tests.tensor.op_cases import OP_CASES, check_op, placed


# MPI changes only how operands are resharded, which is the same for every op.
@pytest.mark.parametrize("name", OP_CASES)
@settings(max_examples=settings().max_examples // (2 if sm.process_count() == 1 else 6))
@given(data=st.data())
def test_an_op_on_any_placements_equals_numpy_and_finite_differences(name, data):
    check_op(data.draw(placed(name)))


@pytest.mark.one_process
def test_the_cases_reach_every_declared_op(monkeypatch):
    reached, run = set(), Op.__call__
    monkeypatch.setattr(
        Op, "__call__", lambda op, *a, **k: reached.add(op.name) or run(op, *a, **k)
    )
    mesh, x = sm.ProcessMesh([0, 1]), np.arange(1, 5) / 8
    arguments = {"axis": 0, "n": 2, "parts": 2, "shape": (2, 2), "axes": None, "key": slice(1)}
    arguments["subscripts"] = "i"
    for strategy, expression in OP_CASES.values():
        operands, given = find(strategy, lambda _: True, settings=settings(phases=[Phase.generate]))
        own = {key: arguments.get(key, False) for key in given}
        for placement in ("S0", "S0/2"):
            expression(sm, *[sm.shard_tensor(x, mesh, placement)] * len(operands), **own)
    sm.matmul(x[None, None], x[None, :, None])
    # The routing ops have their own tests, against a loop over tokens.
    modules = [m for name, m in sys.modules.items() if name.startswith("simmesh.tensor.")]
    found = [*(thing for m in modules for thing in vars(m).values()), *BY_UFUNC.values()]
    declared = {op.name for op in found if isinstance(op, Op)}
    assert declared - reached == set()


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i4", "f2", "f4", "c8"])
def test_dtypes_are_numpys(dtype):
    array = np.array([[100, 0, 100], [3, 2, 1]]).astype(dtype)
    expressions = [
        lambda x: x + x,
        lambda x: x * 1,
        lambda x: x * 0.5,
        lambda x: x / 4,
        lambda x: x + np.ones(3, "i2"),
        lambda x: x.sum(1),
        lambda x: x.mean(0),
        lambda x: x.max(0),
        lambda x: x[1:] @ x[1:].T,
    ]
    for placements in ("S0,S1", "P,S0"):
        tensor = sm.shard_tensor(array, "a=3,b=2", placements)
        for expression in expressions:
            np.testing.assert_array_equal(
                expression(tensor).numpy(), expression(array), strict=True
            )


def test_integer_terms_that_wrap_are_reduced_before_they_are_widened():
    terms = {0: np.int8([100]), 1: np.int8([100])}
    assert sm.dtensor_from_local(terms, "x=2", "P").sum().item() == np.int8(100 + 100 - 256)


def test_bfloat16_stays_bfloat16_and_sums_in_float32():
    ones = np.ones((2, 1000), ml_dtypes.bfloat16)
    x = sm.shard_tensor(ones, "x=2", "S0", requires_grad=True)
    y = sm.softmax(x * 2.0 @ ones.T).mean() + x.sum(1).max()
    y.backward()
    assert (y.dtype, x.grad.dtype, float(y)) == (ones.dtype, ones.dtype, 1000)


def test_the_mean_of_uneven_shards():
    assert sm.shard_tensor(np.arange(5.0), "x=2", "S0").mean().item() == 2


def test_ties_for_the_max_share_its_gradient():
    x = sm.shard_tensor([1.0, 3.0, 3.0], "x=4", "S0", requires_grad=True)
    x.max().backward()
    assert x.grad.numpy().tolist() == [0, 0.5, 0.5]


def test_ops_with_a_sharded_form_send_nothing():
    x = sm.shard_tensor(np.ones((4, 3, 12)), "dp=2,mp=2", "S0,S2")
    fused = sm.shard_tensor(np.ones((4, 18)), "dp=2,mp=2", "S0,S1/3")
    with sm.trace() as log:
        heads = x.reshape(12, 4, 3).transpose(1, 0, 2)[..., 1:]
        product = sm.stack(sm.split(fused, 3, axis=1)) @ np.ones((6, 5)) * 2 + 1
    assert (str(heads.placements), str(product.placements), calls(log)) == ("S1,S0", "S1,P", [])


def test_a_process_outside_the_mesh_knows_shapes_found_at_run_time():
    x = sm.shard_tensor(np.arange(6.0), sm.ProcessMesh([1]), "S0")
    assert x[x > 3].shape == sm.nonzero(x < 2)[0].shape == (2,)


@given(cases(), st.integers(0, 9))
def test_dropout_depends_on_seed_and_global_index_alone(case, seed):
    x = distribute(*case, requires_grad=True)
    y = sm.dropout(x, 0.5, seed)
    scales = sm.dropout(np.ones(case.array.shape), 0.5, seed).numpy()
    np.testing.assert_array_equal(put_together(y), case.array * scales)
    y.sum().backward()
    np.testing.assert_array_equal(put_together(x.grad), scales)


def test_dropout_drops_its_share_and_keeps_the_mean():
    first, second = (sm.dropout(np.ones(10_000), 0.25, seed).numpy() for seed in (0, 1))
    assert abs((first == 0).mean() - 0.25) < 0.02 and abs(first.mean() - 1) < 0.03
    assert (first != second).any() and not sm.dropout(np.ones(3), 1, 0).numpy().any()


def test_a_tensor_with_no_mesh_serves_several_meshes():
    w = sm.to_tensor([1.0, 2.0], requires_grad=True)
    for uses in (w, w * 1):
        left, right = (
            sm.shard_tensor(np.ones((3, 2)), sm.ProcessMesh(r), "S0") for r in ([0, 1], [2])
        )
        total = sm.reshard((left * uses).sum(), right.process_mesh, "R") + (2 * right * uses).sum()
        total.backward()
    assert w.grad.numpy().tolist() == [18, 18]


def test_a_long_tape_needs_no_recursion():
    x = y = sm.to_tensor(1.0, requires_grad=True)
    for _ in range(3000):
        y = y + x
    y.backward()
    assert x.grad.item() == 3001
    with sm.no_grad():
        assert not (x * 2).requires_grad


@pytest.mark.parametrize(
    ("error", "message", "misuse"),
    [
        (ValueError, "k is both 4 and 3", lambda x: x @ np.ones((3, 2))),
        (ValueError, "do not broadcast", lambda x: x + np.ones(3)),
        (ValueError, "cannot reshape", lambda x: x.reshape(5)),
        (ValueError, "out of bounds", lambda x: x.sum(2)),
        (ValueError, "3 equal sections", lambda x: sm.split(x, 3)),
        (ValueError, "k is 5", lambda x: sm.topk(x, 5)),
        (ValueError, "no elements", lambda x: x[:0].max()),
        (ValueError, "needs a gradient of that shape", lambda x: x.backward()),
        (ValueError, "requires_grad", lambda x: x.detach().sum().backward()),
        (ValueError, "complex", lambda x: abs(x * 1j).sum().backward()),
        (ValueError, "must lie in", lambda x: sm.dropout(x, 1.5, 0)),
        (IndexError, "one is 7", lambda x: x[sm.shard_tensor([0, 7], "x=2", "S0")]),
        (IndexError, "does not fit", lambda x: x[np.ones(3, bool)]),
        (TypeError, "lose the gradient", np.asarray),
    ],
)
def test_misuse_is_refused(error, message, misuse):
    with pytest.raises(error, match=message):
        misuse(sm.shard_tensor(np.ones((2, 4)), "x=2", "S1", requires_grad=True))
