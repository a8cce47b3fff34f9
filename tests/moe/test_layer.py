import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.models.llama import SwiGLU
from tests.moe.cases import GATES, WIDTH, MoECase, check_against_the_loop, edge_cases, moe_cases
from tests.support import calls, golden


def check_training(case):
    def build(mesh):
        layer, x = case.layer(mesh), case.arrays()[0]

        def loss(model, batch):
            y, balance = model(batch), model.gate.get_loss()
            return ((y - batch) ** 2).sum() + (0 if balance is None else balance)

        clip = sm.moe.ClipGradForMOEByGlobalNorm(1.0)
        batches = [sm.shard_tensor(rows, mesh, case.placements) for rows in (x, -x, 2 * x)]
        return sm.Scenario(
            layer, sm.optim.AdamW(0.05, layer.parameters(), grad_clip=clip), batches, loss
        )

    report = sm.verify(build, case.mesh)
    assert report.ok, report.first
    np.testing.assert_allclose(report.losses, report.reference_losses, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("kind", GATES)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_any_mesh_equals_a_loop_over_tokens_and_finite_differences(kind, data):
    check_against_the_loop(data.draw(moe_cases(kind)))


@pytest.mark.parametrize("kind", GATES)
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
def test_expert_parallel_training_equals_replicated(kind, data):
    check_training(data.draw(moe_cases(kind)))


@pytest.mark.parametrize("kind", GATES)
def test_idle_experts_empty_ranks_hot_experts_drops_ties_and_negative_logits(kind):
    for case, is_what_it_claims in edge_cases(kind):
        assert is_what_it_claims(check_against_the_loop(case)), case
        check_training(case)


def test_a_model_whose_every_gradient_is_noise_raises_no_alarm():
    # Every slot is dropped, and with two experts and top-2 the balance loss is a constant.
    mesh, options = sm.ProcessMesh.parse("ep=1,dp=2,mp=3"), {"capacity": (0.0, 0.0)}
    check_training(MoECase(mesh, "S0,S0,R", (2,), "gshard", 2, 1, 2, options, "negative"))


PADDLE = golden("paddle_moe.json")


def paddles_gate(case, **options):
    sizes = (3, case["num_expert"], case.get("world_size", 1), case.get("topk", 2))
    gate = GATES[case["gate"]](*sizes, **options)
    gate.set_state_dict({"gate.weight": case["weight"], "gate.bias": case["bias"]})
    return gate


@pytest.mark.parametrize("case", PADDLE["gates_unmodified"])
def test_gates_give_paddles_values(case):
    gate = paddles_gate(case)
    # Paddle's gate saw one worker's tokens, so every group here gets those.
    values, ids = gate(np.tile(np.float32(case["x"]), (case["world_size"], 1)))
    if case["gate"] == "gshard":
        np.testing.assert_allclose(gate.get_loss().item(), case["aux_loss"], rtol=1e-6)
        assert gate.get_loss() is None
        return
    order = np.argsort(-np.array(case["value"]), axis=1)  # Paddle's top-k is unsorted
    for found, name in ((values, "value"), (ids, "index")):
        expected = np.take_along_axis(np.array(case[name]), order, 1)
        np.testing.assert_allclose(found.numpy()[: len(order)], expected, atol=1e-6)


@pytest.mark.parametrize("mesh", ["ep=1", "ep=4", "dp=2,ep=2"])
@pytest.mark.parametrize("case", PADDLE["layers_with_stand_in_ops"]["cases"])
def test_layers_give_paddles_values_and_the_true_input_gradient(case, mesh):
    gate = paddles_gate(case, **({"capacity": case["capacity"]} if case["capacity"] else {}))
    gate.uniform = lambda shape: np.reshape(case["uniform"], shape)
    experts = [sm.nn.Linear(3, 3, bias=False) for _ in case["experts"]]
    for expert, weight in zip(experts, case["experts"], strict=True):
        expert.weight.set_value(weight)
    layer = sm.moe.MoELayer(3, experts, gate).train(case["training"])
    sm.ExpertParallel("ep").apply(layer, mesh)
    x = sm.to_tensor(case["x"], "float32", requires_grad=True)
    y = layer(x)
    y.backward(case["dy"])
    np.testing.assert_array_equal(np.sort(layer.routing.experts), np.sort(case["index"]))
    found = {
        "y": y,
        "x_grad_true": x.grad,
        "gate_weight_grad": gate.gate.weight.grad,
        "aux_loss": gate.get_loss(),
    }
    for name, tensor in found.items():
        if case[name] is not None:
            np.testing.assert_allclose(tensor.numpy(), case[name], rtol=1e-5, atol=1e-5)
    for expert, expected in zip(experts, case["expert_grads"], strict=True):
        np.testing.assert_allclose(expert.weight.grad.numpy(), expected or 0, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("placements", ["S0,S0", "S0,S1"])
def test_tokens_move_by_all_to_all_alone_and_the_bytes_follow_the_counts(kind, placements):
    mesh = sm.ProcessMesh.parse("dp=2,ep=3")
    capacity = {"capacity_factor": 0.5, "drop_policy": "score"} if kind == "topk" else {}
    experts = [SwiGLU(8, 4) for _ in range(6)]
    layer = sm.moe.MoELayer(8, experts, GATES[kind](8, 2, 3, **capacity), SwiGLU(8, 4))
    sm.ExpertParallel().apply(layer, mesh)
    x = sm.shard_tensor(np.random.default_rng(0).random((7, 5, 8), "f"), mesh, placements, True)
    with sm.trace() as log:
        (layer(x) ** 2).sum().backward()
    routing = layer.routing
    leaving = sum(
        counts[e]
        for rank, counts in routing.counts.items()
        for e in range(6)
        if rank not in routing.expert_ranks[e]
    )
    rows = [(c.kind, c.mesh_dim, c.bytes) for c in log.collectives if c.what.endswith("rows")]
    assert rows == [("all_to_all", "ep", leaving * 8 * 4)] * 4 and leaving
    assert {kind for kind, _ in calls(log)} == {"all_to_all", "all_reduce"}
    np.testing.assert_array_equal(sum(routing.counts.values()), routing.tokens_by_expert)
    assert routing.drops_by_expert.sum() == routing.dropped.sum()


def small_scenario(mesh, layer, x):
    sm.ExpertParallel().apply(layer, mesh)
    loader = sm.shard_dataloader([x], mesh, shard_dims=list(mesh.dim_names))
    return sm.Scenario(
        layer, sm.optim.SGD(0.1, layer.parameters()), loader, lambda m, b: (m(b) ** 2).mean()
    )


def test_any_layer_is_an_expert_and_recompute_repeats_its_draws():
    def build(recompute):
        def expert():
            return sm.nn.Sequential(sm.nn.RMSNorm(WIDTH, 0), sm.nn.Dropout(0.3), SwiGLU(WIDTH, 4))

        return lambda mesh: small_scenario(
            mesh,
            sm.moe.MoELayer(
                WIDTH, [expert() for _ in range(4)], {"type": "gshard"}, expert(), recompute
            ),
            np.random.default_rng(0).normal(size=(13, WIDTH)).astype("f"),
        )

    assert sm.verify(build(1), "dp=3,ep=2", steps=2, reference=build(0)).ok


@pytest.mark.parametrize(("nudge", "ok"), [(2e-7, True), (1e-2, False)])
def test_a_flip_within_rounding_is_followed_and_any_other_fails(nudge, ok):
    def build(mesh):
        gate = sm.moe.NaiveGate(WIDTH, 2, 1, topk=1)
        gate.set_state_dict({"gate.weight": np.ones((WIDTH, 2)), "gate.bias": np.zeros(2)})
        # Stands for another order of sums in the parallel run.
        tilt = np.float32([1, 1 + nudge * (mesh.size > 1)])
        gate.gate.register_forward_post_hook(lambda layer, args, logits: logits * tilt)
        layer = sm.moe.MoELayer(WIDTH, [sm.nn.Linear(WIDTH, WIDTH) for _ in range(2)], gate)
        return small_scenario(mesh, layer, np.ones((6, WIDTH), "f"))

    report = sm.verify(build, "ep=2")
    assert (report.ok, report.tie_flips) == (ok, 6 * ok)


class FixedGate(sm.nn.Layer):
    def __init__(self, ids):
        self.ids = np.array(ids)

    def forward(self, x):
        return np.ones(self.ids.shape), self.ids


def _layer(gate, n_expert=2, mesh="ep=2"):
    layer = sm.moe.MoELayer(1, [sm.nn.Linear(1, 1) for _ in range(n_expert)], gate)
    sm.ExpertParallel().apply(layer, mesh)
    return layer


BAD_INPUT = {
    "topk is 5, but there are only 4": lambda: sm.moe.NaiveGate(1, 2, 2, topk=5),
    "GShardGate is top-2": lambda: sm.moe.GShardGate(1, 4, 1, topk=1),
    r"capacity is \(-1, 1\)": lambda: sm.moe.SwitchGate(1, 4, 1, capacity=(-1, 1)),
    "capacity_factor is -1": lambda: sm.moe.TopKGate(1, 4, capacity_factor=-1),
    "score is 'relu'": lambda: sm.moe.TopKGate(1, 4, score="relu"),
    "pass all experts": lambda: _layer(sm.moe.NaiveGate(1, 2, 2)),
    "3 layers, which do not divide over ep=2": lambda: _layer(None, 3),
    "no dim 'ep'": lambda: _layer(None, mesh="dp=2"),
    r"scores\[1, 0\] is nan": lambda: _layer(None)(np.array([[1], [np.nan]])),
    r"experts\[1, 0\] is 2": lambda: _layer(FixedGate([[0], [2]]))(np.ones((2, 1))),
    "d_model=1": lambda: _layer(None)(np.ones((2, 3))),
    "reshard it there": lambda: _layer(None)(sm.shard_tensor(np.ones((2, 1)), "x=3", "R")),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_names_the_argument_and_the_value(message):
    with pytest.raises(ValueError, match=message):
        BAD_INPUT[message]()
