"""Each row of the table in docs/moe.md, run beside the code of the stack that it names.

A row is run on random logits, and must give that stack's weights and its gradient of the logits,
with the balance losses added.
"""

import importlib

import numpy as np
import pytest
import torch
import transformers

import simmesh as sm

EXPERTS, SEQUENCES, LENGTH, TRIALS = 12, 3, 7, 20
RENORMALIZED = {"renormalize": "before_drop"}


def our_gate(topk, **options):
    gate = sm.moe.TopKGate(EXPERTS, EXPERTS, topk=topk, **options)
    gate.gate.weight.set_value(np.eye(EXPERTS))
    return gate


def compare(gate, their_routing, our_losses=lambda gate: 0, their_bias=None):
    """`their_routing(logits)` gives weights [sequence, token, expert], and a loss to add."""
    rng = np.random.default_rng(0)
    for _ in range(TRIALS):
        logits, cotangent = rng.normal(size=(2, SEQUENCES, LENGTH, EXPERTS)).astype("float32")
        if their_bias is not None:
            bias = rng.normal(0, 0.2, EXPERTS).astype("float32")
            gate.selection_bias.set_value(bias)
            their_bias.data[:] = torch.tensor(bias)
        theirs = torch.tensor(logits, requires_grad=True)
        their_weights, their_loss = their_routing(theirs)
        ((their_weights * torch.tensor(cotangent)).sum() + their_loss).backward()

        ours = sm.to_tensor(logits, requires_grad=True)
        weights, experts = gate(ours)
        dense = (weights[..., None] * (experts[..., None] == np.arange(EXPERTS))).sum(-2)
        ((dense * cotangent).sum() + our_losses(gate)).backward()
        np.testing.assert_allclose(dense.numpy(), their_weights.detach(), atol=2e-6)
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad, atol=1e-5)


SIGMOID = {"score": "sigmoid", "selection_bias": True, "scale": 2.5, "n_group": 4, "topk_group": 2}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


@pytest.mark.parametrize(
    ("family", "router", "keys", "options"),
    [
        ("mixtral", "MixtralTopKRouter", {}, RENORMALIZED),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": True}, RENORMALIZED),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": False}, {}),
        ("deepseek_v3", "DeepseekV3TopkRouter", GROUPS, SIGMOID | RENORMALIZED),
        ("deepseek_v3", "DeepseekV3TopkRouter", GROUPS | {"norm_topk_prob": False}, SIGMOID),
        (
            "ernie4_5_moe",
            "Ernie4_5_MoeTopKRouter",
            {"moe_norm_min": 0.3},
            RENORMALIZED | {"selection_bias": True, "min_sum": 0.3},
        ),
    ],
)
def test_transformers(family, router, keys, options):
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    experts = "n_routed_experts" if family == "deepseek_v3" else "num_experts"
    sizes = {"hidden_size": EXPERTS, experts: EXPERTS, "num_experts_per_tok": 3}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    layer = getattr(code, router)(transformers.AutoConfig.for_model(family, **sizes, **keys))
    layer.weight.data = torch.eye(EXPERTS)
    balance = getattr(code, "load_balancing_loss_func", lambda *_: 0)

    def routing(x):
        logits, weights, chosen = layer(x.view(-1, EXPERTS))
        dense = torch.zeros_like(logits).scatter(1, chosen, weights).view(x.shape)
        return dense, balance((logits,), EXPERTS, 3)

    def pooled(gate):
        return sm.moe.pooled_balance_loss([gate.tally]) if family != "deepseek_v3" else 0

    bias = next((t for name, t in layer.state_dict().items() if "e_score" in name), None)
    compare(our_gate(3, balance_loss="pooled", **options), routing, pooled, bias)


@pytest.fixture
def megatron(monkeypatch):
    """Makes Megatron's own TopKRouter, on the CPU and in a world of one."""
    from megatron.core import parallel_state
    from megatron.core.transformer.moe import moe_utils, router
    from megatron.core.transformer.transformer_config import TransformerConfig

    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()

    def make(**options):
        sizes = {"num_layers": 1, "hidden_size": EXPERTS, "num_attention_heads": 2}
        config = TransformerConfig(
            **sizes, num_moe_experts=EXPERTS, add_bias_linear=False, **options
        )
        return router.TopKRouter(config, moe_utils.get_default_pg_collection())

    with torch.compiler.set_stance("force_eager"):
        yield make
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def routed_by(layer):
    """Megatron takes [token, sequence, expert], and attaches its losses to the backward pass."""

    def routing(logits):
        weights, _ = layer.routing(logits.transpose(0, 1).contiguous())
        return weights.view(LENGTH, SEQUENCES, EXPERTS).transpose(0, 1), 0

    return routing


@pytest.mark.parametrize("capacity", [None, 0.7])
@pytest.mark.parametrize(
    ("topk", "theirs", "ours"),
    [
        (3, {}, {"score": "topk_softmax"}),
        (3, {"moe_router_pre_softmax": True}, {"score": "softmax_topk"}),
        (3, {"moe_router_score_function": "sigmoid"}, {"score": "sigmoid"} | RENORMALIZED),
        (1, {"moe_router_score_function": "sigmoid"}, {"score": "sigmoid"}),
        (
            3,
            {"moe_router_pre_softmax": True, "moe_router_num_groups": 3}
            | {"moe_router_group_topk": 2},
            {"n_group": 3, "topk_group": 2, "group_best": 3 // 2},
        ),
    ],
)
def test_megatron(megatron, topk, theirs, ours, capacity):
    layer = megatron(
        moe_router_topk=topk, moe_aux_loss_coeff=0.5, moe_expert_capacity_factor=capacity, **theirs
    )
    gate = our_gate(topk, capacity_factor=capacity, drop_policy="score", **ours)
    compare(gate, routed_by(layer), lambda gate: 0.5 * gate.get_loss())


@pytest.mark.parametrize("capacity", [None, 0.7])
def test_megatron_with_bias_groups_sequence_loss_and_z_loss(megatron, capacity):
    from megatron.core.transformer.moe.moe_utils import get_updated_expert_bias

    layer = megatron(
        moe_router_topk=6,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_num_groups=3,
        moe_router_group_topk=2,
        moe_router_topk_scaling_factor=2.5,
        moe_router_load_balancing_type="seq_aux_loss",
        moe_aux_loss_coeff=0.5,
        moe_z_loss_coeff=0.25,
        moe_expert_capacity_factor=capacity,
    )
    options = SIGMOID | RENORMALIZED | {"n_group": 3, "group_best": 6 // 2}
    options |= {"capacity_factor": capacity, "drop_policy": "score"}
    gate = our_gate(6, balance_loss="sequence", z_loss=True, bias_update_rate=0.01, **options)
    compare(
        gate,
        routed_by(layer),
        lambda gate: 0.5 * gate.get_loss() + 0.25 * gate.get_z_loss(),
        layer.expert_bias,
    )
    # Both have added up the load of all the trials, as of micro-batches.
    updated = get_updated_expert_bias(layer.local_tokens_per_expert, layer.expert_bias, 0.01)
    gate.update_selection_bias()
    np.testing.assert_array_equal(gate.selection_bias.numpy(), updated)
    assert (updated != layer.expert_bias).any()


@pytest.mark.parametrize(("theirs", "ours"), [("probs", "score"), ("position", "position")])
@pytest.mark.parametrize(("factor", "least"), [(0.7, 0), (0.1, 3)])
def test_deepspeed(theirs, ours, factor, least):
    from deepspeed.moe.sharded_moe import topkgating

    def routing(x):
        with torch.compiler.set_stance("force_eager"):
            loss, combine, *_ = topkgating(
                x.view(-1, EXPERTS), 3, factor, least, drop_policy=theirs
            )
        return combine.sum(-1).view(x.shape), loss

    capacity = {"capacity_factor": factor, "min_capacity": least, "drop_policy": ours}
    compare(our_gate(3, renormalize="after_drop", **capacity), routing, lambda g: g.get_loss())
