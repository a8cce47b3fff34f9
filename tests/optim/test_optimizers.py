import numpy as np
import pytest

import simmesh as sm
from tests.support import put_together

GRADIENTS = np.random.default_rng(0).normal(size=(3, 2, 5))  # by step and parameter


def train(optimizer, gradients):
    for of_each in gradients:
        for parameter, gradient in zip(optimizer.parameters, of_each, strict=True):
            parameter.backward(gradient)
        optimizer.step()
        optimizer.clear_grad()


def adamw(gradients, rate, decay, beta1=0.9):
    """A plain loop, from a weight of 1."""
    w, m, v = 1, 0, 0
    for t, g in enumerate(gradients, 1):
        m, v = beta1 * m + (1 - beta1) * g, 0.999 * v + 0.001 * g * g
        step = m / (1 - beta1**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        w = w - rate * (decay * w + step)
    return w


def pair(dtype="float64"):
    return [sm.shard_tensor(np.ones(5), "dp=4", "R", True, dtype=dtype) for _ in range(2)]


@pytest.mark.parametrize("stage", [None, sm.ShardingStage1, sm.ShardingStage3])
def test_a_group_has_settings_of_its_own(stage):
    first, second = pair()
    own = {"params": [first], "learning_rate": 0.5, "weight_decay": 0, "beta1": 0.5}
    optimizer = sm.optim.AdamW(0.1, [own, {"params": second}], weight_decay=0.2)
    train(sm.shard_optimizer(optimizer, stage and stage("dp")), GRADIENTS)
    np.testing.assert_allclose(put_together(first), adamw(GRADIENTS[:, 0], 0.05, 0, 0.5))
    np.testing.assert_allclose(put_together(second), adamw(GRADIENTS[:, 1], 0.1, 0.2))


def test_decay_is_chosen_by_name():
    norm = sm.nn.LayerNorm(5, dtype="float64", bias_attr=1)
    optimizer = sm.optim.AdamW(
        0.1, norm.parameters(), weight_decay=0.2, apply_decay_param_fun=lambda n: "bias" not in n
    )
    train(optimizer, GRADIENTS)
    np.testing.assert_allclose(norm.weight.numpy(), adamw(GRADIENTS[:, 0], 0.1, 0.2))
    np.testing.assert_allclose(norm.bias.numpy(), adamw(GRADIENTS[:, 1], 0.1, 0))


@pytest.mark.parametrize("stage", [None, sm.ShardingStage2])
def test_master_weights_add_up_what_bfloat16_would_lose(stage):
    ends = []
    for multi_precision in (False, True):
        weight, _ = pair("bfloat16")
        optimizer = sm.optim.AdamW(1e-3, [weight], multi_precision=multi_precision)
        train(sm.shard_optimizer(optimizer, stage and stage("dp")), np.ones((20, 1, 5)))
        ends.append(weight[0].item())
    exact = adamw(np.ones(20), 1e-3, 0.01)
    assert ends == [1, np.array(exact).astype(weight.dtype).item()] and ends[1] < 1
    np.testing.assert_allclose(optimizer.state[weight]["master_weight"].numpy(), exact, rtol=1e-6)


def test_a_new_value_outdates_the_master_weight():
    weight, _ = pair("bfloat16")
    optimizer = sm.optim.SGD(0.25, [weight], multi_precision=True)
    train(optimizer, np.ones((1, 1, 5)))
    weight.set_value(np.full(5, 8))
    train(optimizer, np.ones((1, 1, 5)))
    assert weight[0].item() == 7.75


def test_a_subclass_is_sharded_as_the_others_are():
    class Momentum(sm.optim.Optimizer):
        def update(self, parameter, weight, grad):
            state = self.state.setdefault(parameter, {})
            state["speed"] = self.option(parameter, "momentum") * state.get("speed", 0) + grad
            return weight - self.get_lr(parameter) * np.clip(state["speed"], -9, 9)

    weights = pair()
    optimizer = sm.shard_optimizer(Momentum(0.1, weights, momentum=0.5), sm.ShardingStage1("dp"))
    train(optimizer, GRADIENTS)
    expected = 1 - 0.1 * np.tensordot([1.75, 1.5, 1], GRADIENTS, 1)
    np.testing.assert_allclose([put_together(w) for w in weights], expected)
    assert str(optimizer.state[weights[0]]["speed"].placements) == "S0"


def test_cosine_decay_after_a_warm_up():
    schedule = sm.optim.LinearWarmup(sm.optim.CosineAnnealingDecay(0.5, 3, eta_min=0.1), 2)
    weight = sm.to_tensor(0.0, requires_grad=True)
    optimizer, path = sm.optim.SGD(schedule, [weight]), [0]
    for _ in range(6):
        train(optimizer, [[-1]])
        schedule.step()
        path.append(weight.item())
    np.testing.assert_allclose(np.diff(path), [0, 0.25, 0.5, 0.4, 0.2, 0.1])


@pytest.mark.parametrize(
    ("message", "groups"),
    [
        ("may have only", lambda w: [{"params": [w], "lr": 1}]),
        ("in two groups", lambda w: [{"params": [w]}, {"params": [w]}]),
        ("is a factor", lambda w: [{"params": [w], "learning_rate": -1}]),
        ("must lie in", lambda w: [{"params": [w], "beta1": 1}]),
    ],
)
def test_a_bad_group_is_refused(message, groups):
    with pytest.raises(ValueError, match=message):
        sm.optim.AdamW(0.1, groups(pair()[0]))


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
