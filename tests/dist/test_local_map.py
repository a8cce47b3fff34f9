import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simmesh as sm
from simmesh.testing import meshes, placements
from tests.support import calls, distribute, put_together

RNG = np.random.default_rng(0)
X, W, G = RNG.normal(size=(5, 7)), RNG.normal(size=(7, 3)), RNG.normal(size=(5, 3))
# Right claims for a matmul on one mesh dim: x, w, and the result.
ROWS = [("S0", "R", "S0"), ("R", "S1", "S1"), ("S1", "S0", "P"), ("P", "R", "P"), ("R", "R", "R")]


@given(st.data())
def test_right_claims_give_the_right_value_and_gradients(data):
    mesh = data.draw(meshes(max_size=6))
    claims = [data.draw(st.sampled_from(ROWS)) for _ in range(mesh.ndim)]
    for_x, for_w, for_y = (",".join(column) for column in zip(*claims, strict=True))
    x, w = (distribute(a, mesh, data.draw(placements(mesh, 2, ["sum"])), True) for a in (X, W))
    y = sm.local_map(lambda a, b: a @ b, for_y, [for_x, for_w])(x, w)
    y.backward(distribute(G, mesh, data.draw(placements(mesh, 2, ["sum"]))))
    for found, expected in ((y, X @ W), (x.grad, G @ W.T), (w.grad, X.T @ G)):
        np.testing.assert_allclose(put_together(found), expected, atol=1e-12)


def test_several_results_and_plain_arguments():
    x = sm.shard_tensor(X[:4], "dp=2", "S0", requires_grad=True)
    w = sm.to_tensor(W, requires_grad=True)

    def both(a, b, power, scale=1):
        return [(a @ b).mean() * scale, b**power, a.argmax(1)]

    mean, cubes, best = sm.local_map(both, ["Pavg", "R", "S0"])(x, w, 3, scale=2)
    (mean + cubes.sum()).backward()
    np.testing.assert_allclose(mean.item(), 2 * (X[:4] @ W).mean())
    np.testing.assert_allclose(put_together(w.grad), X[:4].sum(0)[:, None] / 6 + 3 * W**2)
    np.testing.assert_array_equal(best.numpy(), X[:4].argmax(1))


def test_false_claims_are_believed():
    x, w = sm.shard_tensor(X, "mp=2", "S1"), sm.shard_tensor(W, "mp=2", "S0")
    with sm.trace() as log:
        y = sm.local_map(lambda a, b: a @ b, "R")(x, w) * 2
        on_rank_1 = sm.reshard(y, y.process_mesh[1], "R")
    assert calls(log) == []
    np.testing.assert_allclose(y.locals()[0] + y.locals()[1], 2 * X @ W)
    np.testing.assert_array_equal(on_rank_1.numpy(), y.locals()[1])


def test_a_false_gradient_claim_leaves_the_gradient_unreduced():
    x, w = sm.shard_tensor(X, "dp=2", "S0"), sm.shard_tensor(W, "dp=2", "R", requires_grad=True)
    sm.local_map(lambda a, b: a @ b, "S0", in_grad_placements=[None, "R"])(x, w).backward(G)
    np.testing.assert_allclose(w.grad.locals()[1], X[3:].T @ G[3:])


def test_every_rank_draws_from_the_same_random_state():
    y = sm.local_map(lambda a: sm.dropout(a, 0.5), "R")(sm.shard_tensor(X, "x=3", "R"))
    assert (put_together(y) == 0).any()


def test_a_result_that_went_through_numpy_has_no_gradient():
    x = sm.shard_tensor(X, "x=2", "S0", requires_grad=True)
    results = sm.local_map(lambda a: (a.numpy() * 2, a * 2), ["S0", "S0"])(x)
    assert [y.requires_grad for y in results] == [False, True]


def _fails_on_the_last_rank(block):
    if len(block) == 2:
        raise ValueError("the user's own")
    return block


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("the user's own", (_fails_on_the_last_rank, "S0")),
        (r"rank 1 has \(2, 7\)", (lambda a: a, "R")),
        ("needs 2 entries", (lambda a: (a, a), "S0")),
        ("2 entries for 1 arguments", (lambda a: a, "S0", ["S0", "R"])),
        ("Pass it as an argument", (lambda a: a @ sm.to_tensor(W, requires_grad=True), "S0")),
        ("only its own rank's", (lambda a: sm.shard_tensor(X, "x=2", "R"), "S0")),
        ("correct in_grad_placements", (lambda a: a, "S0", None, ["R"])),
        ("only P and Pavg", (lambda a: a.max(), "Pmax")),
    ],
)
def test_misuse_is_refused_on_every_process(message, arguments):
    x = sm.shard_tensor(X, "x=2", "S0", requires_grad=True)
    with pytest.raises(ValueError, match=message):
        sm.local_map(*arguments)(x).sum().backward()


class CopyToRanks(sm.PyLayer):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: sm.dist.all_reduce(grad, "mp"))


class SumOverRanks(sm.PyLayer):
    forward = staticmethod(lambda ctx, x: sm.dist.all_reduce(x, "mp"))
    backward = staticmethod(lambda ctx, grad: grad)


def test_collectives_run_inside_forward_and_backward():
    def mlp(x, up, down):
        return SumOverRanks.apply(sm.tanh(CopyToRanks.apply(x) @ up) @ down)

    arrays, claims = (X, W, W.T), ["S0,R", "R,S1", "R,S0"]
    plain = [sm.to_tensor(array, requires_grad=True) for array in arrays]
    (sm.tanh(plain[0] @ plain[1]) @ plain[2]).backward(X)
    placed = [sm.shard_tensor(t, "dp=3,mp=2", c) for t, c in zip(plain, claims, strict=True)]
    with sm.trace() as log:
        sm.local_map(mlp, "S0,R")(*placed).backward(X)
    assert calls(log) == [("all_reduce", "mp")] * 2 + [("all_reduce", "dp")] * 2
    for mine, right in zip(placed, plain, strict=True):
        np.testing.assert_allclose(put_together(mine.grad), right.grad.numpy())


def test_a_deadlock_in_the_backward_pass():
    def lopsided(block):
        return CopyToRanks.apply(block) if sm.dist.get_rank("mp") else block

    y = sm.local_map(lopsided, "S0")(sm.shard_tensor(X, "mp=2", "S0", requires_grad=True))
    with pytest.raises(sm.DeadlockError, match=r"the backward pass of local_map\(lopsided\)"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("mesh", "claim"),
    [
        ("a=4", "S0"),
        ("a=3,b=2", "R,S0"),
        ("a=2,b=2", "S0,S0"),
        ("a=2,b=3 [5,3,1,0,2,4]", "S0@1,S0@0"),
        ("a=2,b=2,c=2", "S0,R,S0"),
    ],
)
def test_results_may_be_ragged(mesh, claim):
    values = np.random.default_rng(1).normal(size=(17, 2))
    keep = values[:, 0] > 0
    x = sm.shard_tensor(values, mesh, claim, requires_grad=True)
    y = sm.local_map(lambda a: a[np.flatnonzero(a.numpy()[:, 0] > 0)], claim)(x)
    np.testing.assert_array_equal(y.numpy(), values[keep])
    order = np.arange(keep.sum())[:, None]
    (y * y * order).sum().backward()
    expected = np.zeros_like(values)
    expected[keep] = 2 * values[keep] * order
    np.testing.assert_allclose(put_together(x.grad), expected)


def test_a_ragged_result_stays_where_it_is_and_may_be_mapped_again():
    x = sm.shard_tensor(X, "a=3", "R")
    with sm.trace() as log:
        y = sm.local_map(lambda a: a[: sm.dist.get_rank(), :2], "S0")(x)
        lengths = sm.local_map(lambda a: np.array([len(a)]), "S0")(y * 2)
    assert lengths.numpy().tolist() == [0, 1, 2] and calls(log) == []
    with pytest.raises(sm.LayoutError, match="do not fit"):
        sm.local_map(lambda a: a[:, : sm.dist.get_rank()], "S0")(x)
