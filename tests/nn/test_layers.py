import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.testing import meshes, placements
from tests.support import distribute, put_together, slope
from tests.tensor.op_cases import check_expression, values


def test_parameters_are_leaves_that_need_a_gradient_each_once():
    model = sm.nn.Layer()
    model.first = sm.nn.Linear(2, 2)
    model.more = {"twice": [model.first, sm.nn.RMSNorm(2)], "tied": model.first.weight}
    model.constant, model.cached = sm.to_tensor(1.0), model.first.weight * 2
    assert list(dict(model.named_parameters())) == [
        "more.tied",
        "first.bias",
        "more.twice.1.weight",
    ]
    with pytest.raises(ValueError, match=r"lack \['more.tied'"):
        model.set_state_dict({})


def test_a_copy_of_a_layer_has_parameters_of_its_own():
    original, x = sm.nn.Linear(2, 2), sm.shard_tensor(np.ones((2, 2)), "mp=2", "R")
    copies = [pickle.loads(pickle.dumps(original)), copy.deepcopy(original)]
    sm.ColWiseParallel().apply(original, "mp=2")
    for twin in [*copies, copy.deepcopy(original)]:
        np.testing.assert_allclose(twin(x).numpy(), original(x).numpy())
        twin(x).sum().backward()
        assert twin.weight.grad is not None and original.weight.grad is None


@given(st.data())
def test_cross_entropy_on_any_layout(data):
    mesh, rng = data.draw(meshes(max_size=6)), np.random.default_rng(0)
    logits, labels = rng.integers(-64, 64, (3, 2, 5)) / 16, np.array([[4, -100], [0, 2], [-100, 1]])

    def expected(z):
        terms = [
            np.log(np.exp(z[at]).sum()) - z[at][n] for at, n in np.ndenumerate(labels) if n >= 0
        ]
        return np.mean(terms)

    x = distribute(logits, mesh, data.draw(placements(mesh, 3)), requires_grad=True)
    loss = sm.nn.cross_entropy(x, sm.shard_tensor(labels, mesh, data.draw(placements(mesh, 2, ()))))
    loss.backward()
    direction = rng.normal(size=logits.shape)
    np.testing.assert_allclose(loss.item(), expected(logits), rtol=1e-12)
    found = (put_together(x.grad) * direction).sum()
    np.testing.assert_allclose(found, slope(expected, [logits], 0, direction), rtol=1e-6)


def test_cross_entropy_never_gathers_the_vocabulary():
    logits = sm.shard_tensor(np.zeros((2, 50)), "mp=4", "S1", requires_grad=True)
    with sm.trace() as log:
        sm.nn.cross_entropy(logits, [3, 49]).backward()
    assert (log.counts(), log.bytes) == ({"all_reduce": 3}, 3 * 2 * 3 * 16)
    assert sm.nn.cross_entropy(logits, [-100, -100]).item() == 0
    with pytest.raises(ValueError, match="one is 50"):
        sm.nn.cross_entropy(logits, [0, 50])


def test_the_padding_row_gets_no_gradient():
    embedding = sm.nn.Embedding(3, 1, padding_idx=1)
    sm.RowWiseParallel().apply(embedding, "mp=2")
    embedding([[0, 1, 2, 2]]).sum().backward()
    assert embedding.weight.grad.numpy().ravel().tolist() == [1, 0, 2]


def layer_norm(x, weight, bias):
    axes = tuple(range(-weight.ndim, 0))
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(x.var(axes, keepdims=True) + 1e-5) * weight + bias


def attention(q, k, v, visible):
    """One query at a time. Query head h reads key head h // (query heads for each key head)."""
    y = np.zeros(q.shape)
    for b, i, h in np.ndindex(q.shape[:3]):
        keys, values = (x[b, visible[i], h * x.shape[2] // q.shape[2]] for x in (k, v))
        weights = np.exp(keys @ q[b, i, h] / np.sqrt(q.shape[3]))
        y[b, i, h] = weights @ values / (weights.sum() or 1)
    return y


def with_parameters(layer, x, **parameters):
    vars(layer).update(parameters)
    return layer(x)


VISIBLE = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)
LABELS = np.array([[1, -100], [0, 2]])
HEADS = [(2, 3, 4, 2), (2, 3, 2, 2), (2, 3, 2, 2)]
# The operands' shapes, the function on tensors, and the same in plain NumPy.
FUNCTIONS = {
    "LayerNorm": (
        [(3, 2, 5), (2, 5), (2, 5)],
        lambda x, w, b: with_parameters(sm.nn.LayerNorm([2, 5]), x, weight=w, bias=b),
        layer_norm,
    ),
    "causal attention": (
        HEADS,
        lambda *qkv: sm.nn.scaled_dot_product_attention(*qkv, is_causal=True),
        lambda *qkv: attention(*qkv, np.tri(3, dtype=bool)),
    ),
    "masked attention": (
        HEADS,
        lambda *qkv: sm.nn.scaled_dot_product_attention(*qkv, np.where(VISIBLE, 0, -np.inf)),
        lambda *qkv: attention(*qkv, VISIBLE),
    ),
    "MSELoss": (
        [(5, 2), (5, 2)],
        lambda x, y: sm.nn.MSELoss("none")(x, y) + sm.nn.MSELoss("sum")(x, y),
        lambda x, y: (x - y) ** 2 + ((x - y) ** 2).sum(),
    ),
    "a loss for each label": (
        [(2, 2, 3)],
        lambda x: sm.nn.CrossEntropyLoss(reduction="none")(x, LABELS),
        lambda x: (np.log(np.exp(x).sum(-1)) - (x * np.eye(3)[LABELS % 3]).sum(-1)) * (LABELS >= 0),
    ),
    "one_hot": (
        [(5, 3)],
        lambda x: sm.nn.one_hot(x.argmax(1), 3) * x,
        lambda x: np.eye(3)[x.argmax(1)] * x,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=settings().max_examples // 6)
@given(data=st.data())
def test_a_layer_on_any_placements_equals_numpy_and_finite_differences(name, data):
    shapes, ours, plain = FUNCTIONS[name]
    mesh, arrays = data.draw(meshes(max_size=6)), values(shapes, np.random.default_rng(0))
    layouts = [data.draw(placements(mesh, x.ndim, ["sum"])) for x in (*arrays, plain(*arrays))]
    check_expression(lambda xp, *xs: (ours if xp is sm else plain)(*xs), arrays, mesh, layouts)


def test_attention_by_heads_sends_one_all_reduce_each_way():
    layer = sm.nn.MultiHeadAttention(8, 4, dtype="float64")
    x = np.random.default_rng(0).normal(size=(2, 3, 8))
    q, k, v = (
        (x @ p.weight.numpy() + p.bias.numpy()).reshape(2, 3, 4, 2)
        for p in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    expected = layer.out_proj(attention(q, k, v, np.tri(3, dtype=bool)).reshape(x.shape)).numpy()
    plan = {"[qkv]_proj": sm.ColWiseParallel(), "out_proj": sm.RowWiseParallel()}
    sm.parallelize_model(layer, "mp=2", mp_config={"parallelize_plan": plan})
    with sm.trace() as log:
        y = layer(sm.shard_tensor(x, "mp=2", "R", requires_grad=True), is_causal=True)
        y.backward(x)
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-12)
    assert log.counts() == {"all_reduce": 2}


def test_buffers_are_state_that_is_not_trained():
    layer = sm.nn.Layer()
    layer.scale = layer.create_parameter([2], default_initializer=lambda shape: np.full(shape, 3))
    layer.shift = layer.create_parameter([2], is_bias=True)
    layer.register_buffer("mean", np.ones(2))
    layer.register_buffer("steps", np.arange(2), persistable=False)
    layer.to(dtype="float16")
    assert {name: (t.tolist(), t.dtype) for name, t in layer.state_dict().items()} == {
        "scale": ([3, 3], "f2"),
        "shift": ([0, 0], "f2"),
        "mean": ([1, 1], "f2"),
    }
    assert layer.parameters() == [layer.scale, layer.shift] and layer.steps.dtype == np.int64
    assert list(dict(layer.named_buffers())) == ["mean", "steps"]


def test_bias_attr_leaves_a_bias_out_or_gives_its_values():
    assert sm.nn.Linear(2, 3, bias_attr=False).bias is None
    assert sm.nn.Linear(2, 3, bias_attr=0.5).bias.tolist() == [0.5] * 3
    assert sm.nn.LayerNorm(2, weight_attr=False, bias_attr=False).parameters() == []


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        ("last axes of", lambda: sm.nn.LayerNorm(3)(np.ones((3, 2)))),
        ("3 heads", lambda: sm.nn.MultiHeadAttention(8, 3)),
        ("batch, sequence", lambda: sm.nn.scaled_dot_product_attention(*np.ones((3, 2, 2)))),
        ("one is 3", lambda: sm.nn.one_hot([3], 3)),
        ("the reduction is", lambda: sm.nn.MSELoss("avg")),
        ("approximate is", lambda: sm.nn.GELU("sigmoid")(np.ones(2))),
        ("first values of", lambda: sm.nn.Linear(2, 3, bias_attr=np.ones(2))),
        ("name of its own", lambda: sm.nn.Linear(2, 3).register_buffer("weight", 0)),
    ],
)
def test_misuse_is_refused(message, misuse):
    with pytest.raises(ValueError, match=message):
        misuse()
