"""TopKGate's selection bias, groups, scale and losses: against a loop, and across meshes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.testing import meshes, placements
from tests.support import calls, put_together, slope

WIDTH = 3


def route_by_loop(logits, bias, topk, score, renormalize, scale, n_group, topk_group, group_best):
    """For logits [sequence, token, expert]: (dense weights, load, sequence-wise loss, z-loss)."""
    n_sequence, length, n_expert = logits.shape
    size, weights, balance, z_loss = n_expert // n_group, np.zeros_like(logits), 0, 0
    load = np.zeros(n_expert, int)
    for s in range(n_sequence):
        favoured, probability = np.zeros(n_expert), np.zeros(n_expert, logits.dtype)
        for t, z in enumerate(logits[s]):
            scores = 1 / (1 + np.exp(-z)) if score == "sigmoid" else np.exp(z) / np.exp(z).sum()
            biased = scores.real + bias
            worth = [sum(sorted(group)[-group_best:]) for group in biased.reshape(-1, size)]
            groups = sorted(range(n_group), key=lambda g: -worth[g])[:topk_group]
            allowed = [e for e in range(n_expert) if e // size in groups]
            chosen = sorted(allowed, key=lambda e: -biased[e])[:topk]
            weights[s, t, chosen] = scale * scores[chosen]
            weights[s, t] /= scores[chosen].sum() if renormalize else 1
            load[chosen] += 1
            favoured[np.argsort(-scores.real)[:topk]] += n_expert / (topk * length)
            probability += scores / scores.sum() / length
            z_loss += np.log(np.exp(z).sum()) ** 2 / (n_sequence * length)
        balance += (favoured * probability).sum() / n_sequence
    return weights, load, balance, z_loss


@st.composite
def routers(draw):
    """A mesh, the number of experts, and the gate's options."""
    names = draw(st.sampled_from([["ep"], ["dp", "ep"], ["ep", "cp"], ["dp", "ep", "mp"]]))
    mesh = draw(meshes(max_size=8, dim_names=names))
    n_expert = int(np.lcm(mesh.get_dim_size("ep"), draw(st.sampled_from([6, 4]))))
    n_group = draw(st.sampled_from([n for n in (3, 2, 1) if n_expert % n == 0]))
    topk_group = draw(st.integers(1, n_group))
    options = {
        "topk": draw(st.integers(1, min(3, topk_group * n_expert // n_group))),
        "score": draw(st.sampled_from(["sigmoid", "softmax_topk"])),
        "renormalize": draw(st.sampled_from(["before_drop", None])),
        "scale": draw(st.sampled_from([2.5, 1.0])),
        "n_group": n_group,
        "topk_group": topk_group,
        "group_best": draw(st.integers(1, 2)),
    }
    return mesh, n_expert, options


def make_gate(width, n_expert, options, **more):
    sm.seed(0)
    always = {"balance_loss": "sequence", "z_loss": True, "bias_update_rate": 0.05}
    gate = sm.moe.TopKGate(
        width, n_expert, selection_bias=True, dtype="float64", **options, **always, **more
    )
    gate.selection_bias.set_value(np.random.default_rng(0).normal(0, 0.2, n_expert))
    return gate


@settings(max_examples=settings().max_examples // 2)
@given(routers(), st.sampled_from([(3, 5), (1, 7), (4, 2)]), st.data())
def test_the_gate_equals_a_loop_over_tokens_on_any_mesh(router, tokens, data):
    mesh, n_expert, options = router
    gate, rng = make_gate(n_expert, n_expert, options), np.random.default_rng(1)
    gate.gate.weight.set_value(np.eye(n_expert))
    logits, cotangent, direction = rng.normal(size=(3, *tokens, n_expert))
    bias = gate.selection_bias.numpy()
    x = sm.shard_tensor(logits, mesh, data.draw(placements(mesh, 3, ["sum"])), requires_grad=True)
    weights, experts = gate(x)
    dense = (weights[..., None] * (experts[..., None] == np.arange(n_expert))).sum(-2)
    balance, z_loss = gate.get_loss(), gate.get_z_loss()
    ((dense * cotangent).sum() + balance + z_loss).backward()
    gate.update_selection_bias()

    expected, load, *losses = route_by_loop(logits, bias, **options)
    np.testing.assert_allclose(put_together(dense), expected, atol=1e-12)
    np.testing.assert_allclose([balance.item(), z_loss.item()], losses, rtol=1e-12)
    moved = bias + 0.05 * np.sign(load.mean() - load)
    np.testing.assert_array_equal(put_together(gate.selection_bias), moved)

    def loss(logits):
        weights, _, balance, z_loss = route_by_loop(logits, bias, **options)
        return (weights * cotangent).sum() + balance + z_loss

    numeric = slope(loss, [logits], 0, direction)
    np.testing.assert_allclose((put_together(x.grad) * direction).sum(), numeric, 1e-6, 1e-7)


def train(mesh, n_expert, options, micro_batches, capacity):
    """Every loss, gradient, weight and bias of three steps."""
    gate = make_gate(WIDTH, n_expert, options, capacity_factor=capacity)
    experts = [sm.nn.Linear(WIDTH, WIDTH, dtype="float64") for _ in range(n_expert)]
    layer, plan = sm.moe.MoELayer(WIDTH, experts, gate), {"": sm.ExpertParallel()}
    if "mp" in mesh.dim_names:
        plan[r"experts.\d+"] = sm.ColWiseParallel()
    optimizer = sm.optim.SGD(0.1, layer.parameters(), sm.moe.ClipGradForMOEByGlobalNorm(1.0))
    sm.parallelize(layer, optimizer, mesh, mp_config={"parallelize_plan": plan})
    layout = [{"cp": "S1", "mp": "R"}.get(name, "S0") for name in mesh.dim_names]

    def loss(model, x):
        return sm.nn.mse_loss(model(x), x) + 0.1 * gate.get_loss() + 0.1 * gate.get_z_loss()

    seen = []
    for batch in np.random.default_rng(2).normal(size=(3, 5, 4, WIDTH)):
        x = sm.shard_tensor(batch, mesh, layout)
        seen.append(sm.accumulate_gradients(layer, x, loss, micro_batches))
        seen += [put_together(parameter.grad) for parameter in layer.parameters()]
        optimizer.step()
        optimizer.clear_grad()
        sm.moe.update_selection_biases(layer)
        seen += [put_together(tensor) for tensor in layer.state_dict().values()]
    return seen


@settings(max_examples=settings().max_examples // 4)
@given(routers(), st.integers(1, 2), st.sampled_from([None, 0.8]))
def test_expert_parallel_training_equals_replicated(router, micro_batches, capacity):
    mesh, n_expert, options = router
    parallel = train(mesh, n_expert, options, micro_batches, capacity)
    # A capacity is that of one call, so with it the micro-batches are part of the maths.
    alone = train(mesh.single(), n_expert, options, micro_batches if capacity else 1, capacity)
    for ours, theirs in zip(parallel, alone, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-13)


def test_the_load_crosses_the_ranks_once_a_step_and_only_training_counts():
    gate = sm.moe.TopKGate(WIDTH, 4, score="sigmoid", selection_bias=True, balance_loss=None)
    x = sm.shard_tensor(np.ones((6, WIDTH), "float32"), "dp=3", "S0")
    gate.eval()(x)
    with sm.no_grad():
        gate.train()(x)
    gate.update_selection_bias()
    assert not gate.selection_bias.numpy().any()
    with sm.trace() as log:
        (_, experts), _ = gate(x), gate(x)
        gate.update_selection_bias()
        gate.update_selection_bias()
    assert calls(log) == [("all_reduce", "dp")]
    busy = np.isin(range(4), experts.numpy())
    np.testing.assert_array_equal(gate.selection_bias.numpy(), np.float32(1e-3) * (1 - 2 * busy))
    assert list(gate.state_dict()) == ["selection_bias", "gate.weight"]


def test_a_pooled_loss_is_topk_times_the_global_one_of_all_its_tokens():
    x = np.random.default_rng(0).normal(size=(11, WIDTH))
    pooled, whole = (
        sm.moe.TopKGate(WIDTH, 5, topk=3, balance_loss=kind, dtype="float64")
        for kind in ("pooled", "global")
    )
    pooled.set_state_dict(whole.state_dict())
    tallies = []
    for rows, mesh in (x[:4], sm.ProcessMesh([0, 1])), (x[4:], sm.ProcessMesh([2, 3])):
        pooled(sm.shard_tensor(rows, mesh, "S0"))
        tallies.append(pooled.tally)
    whole(x)
    assert sm.moe.pooled_balance_loss(tallies).item() == pytest.approx(3 * whole.get_loss().item())


@pytest.mark.one_process
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_group": 5}, "n_group is 5, which does not divide the 12 experts"),
        ({"n_group": 4, "topk_group": 1, "topk": 4}, "choose 4 experts.*hold only 3"),
        ({"n_group": 4, "topk_group": 5}, "topk_group is 5"),
        ({"n_group": 12, "topk_group": 6}, "best 2 experts.*only 1"),
        ({"scale": np.nan}, "scale is nan"),
        ({"score": "topk_softmax", "selection_bias": True}, "need scores to choose by"),
    ],
)
def test_bad_options_are_refused_with_the_numbers(options, message):
    with pytest.raises(ValueError, match=message):
        sm.moe.TopKGate(1, 12, **options)
