import numpy as np
import pytest

import simmesh as sm
from tests.support import put_together

X = np.arange(1.0, 7).reshape(3, 2)


def layer(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Mine", (sm.PyLayer,), methods)


class Products(sm.PyLayer):
    @staticmethod
    def forward(ctx, x, scale, *, w):
        ctx.save_for_backward(x, w)
        ctx.scale = scale
        return x * w * scale, x * x, x.argmax(1), "note"

    @staticmethod
    def backward(ctx, first, second, _):
        x, w = ctx.saved_tensor()
        return first * w * ctx.scale + second * 2 * x, (first * x * ctx.scale).sum(0)


@pytest.mark.parametrize("placements", ["R", "S0", "S1"])
def test_several_inputs_and_outputs_on_a_mesh(placements):
    x = sm.shard_tensor(X, "x=2", placements, requires_grad=True)
    w = sm.to_tensor([1.0, -1.0], requires_grad=True)
    y, _, best, note = Products.apply(x, 3, w=w)
    y.sum().backward()
    np.testing.assert_array_equal(put_together(x.grad), [[3, -3]] * 3)
    np.testing.assert_array_equal(w.grad.numpy(), 3 * X.sum(0))
    assert not best.requires_grad and note == "note"


def test_it_may_work_on_arrays_and_its_gradient_takes_the_dtype_of_the_input():
    x = sm.to_tensor(X, "float32", requires_grad=True)
    sine = layer(lambda ctx, x: np.sin(x.numpy()), lambda ctx, g: g.numpy() * np.cos(X))
    sine.apply(x).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), np.cos(X).astype("float32"), strict=True)


def test_unused_and_non_differentiable_outputs():
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(mask := x * 0)
        return [x, x, mask]

    x = sm.to_tensor(X, requires_grad=True)
    used, _, mask = layer(forward, lambda ctx, g, *rest: g * rest.count(None)).apply(x)
    used.sum().backward()
    assert not mask.requires_grad and (x.grad.numpy() == 2).all()


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: (g, None), r"Mine.backward returned 2 gradient\(s\), but .* 1 tensor"),
        (lambda ctx, g: (), r"returned 0 gradient\(s\)"),
        (lambda ctx, g: g[:1], r"shape \(1, 2\) for tensor 0 of forward, which has shape \(3, 2\)"),
    ],
)
def test_wrong_gradients_are_refused(backward, message):
    y = layer(lambda ctx, x, dim: x, backward).apply(sm.to_tensor(X, requires_grad=True), "tp")
    with pytest.raises(ValueError, match=message):
        y.sum().backward()


def test_it_is_applied_and_not_called():
    with pytest.raises(TypeError, match=r"Products.apply\("):
        Products()(X)
