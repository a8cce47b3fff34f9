import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simmesh as sm
from simmesh.testing import meshes, placements
from tests.support import distribute, put_together, slope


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


@pytest.mark.parametrize("clip", [sm.optim.ClipGradByGlobalNorm, sm.moe.ClipGradForMOEByGlobalNorm])
def test_every_parameter_counts_once_in_the_norm(clip):
    mesh = sm.ProcessMesh.parse("ep=2,mp=2")
    homes = {
        3.0: (mesh, "R,R"),
        4.0: (mesh[0], "R,S0"),
        12.0: (mesh[1], "R,R"),
        99.0: (mesh, "R,R"),
    }
    weights = [sm.shard_tensor([0.0], *home, requires_grad=True) for home in homes.values()]
    weights[-1].need_clip = False
    for weight, gradient in zip(weights, homes, strict=True):
        weight.backward([gradient])
    optimizer = sm.optim.SGD(1, weights + weights[:1], clip(1.0))
    optimizer.step()
    assert optimizer.grad_clip.norm.item() == 13
    np.testing.assert_allclose([w.item() for w in weights], [-3 / 13, -4 / 13, -12 / 13, -99])


def test_linear_warmup():
    schedule, rates = sm.optim.LinearWarmup(0.5, 2, start_lr=0.1, end_lr=0.3), []
    for _ in range(4):
        rates.append(schedule.get_lr())
        schedule.step()
    assert rates == pytest.approx([0.1, 0.2, 0.5, 0.5])


def test_an_optimizer_refuses_what_it_could_not_train():
    weight = sm.nn.Linear(1, 1).weight
    for parameters in ([], [weight * 2], [weight.detach()]):
        with pytest.raises(ValueError, match="parameter"):
            sm.optim.SGD(0.1, parameters)
