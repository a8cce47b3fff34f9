"""The plans: against the one-rank run, and against the textbook's traffic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.models import (
    CausalLMLoss,
    Llama,
    LlamaConfig,
    causal_lm_loss,
    llama_config,
    next_token_labels,
    valid_tokens,
)
from simmesh.testing import meshes
from tests.support import calls

ATTENTIONS = [
    {},
    {"kv_lora_rank": 3, "q_lora_rank": 2, "qk_nope_head_dim": 1, "v_head_dim": 3},
    {"qk_norm": "whole", "clip_qkv": 1.0, "sliding_window": 2},
    {"qk_norm": "head", "rope_interleave": True, "lm_head_bias": True},
    {"positions": "learned"},
]
ROUTERS = [
    {"router_aux_loss_coef": 0.1},
    {
        "router": {"score": "sigmoid", "selection_bias": True, "balance_loss": "sequence"},
        "router_aux_loss_coef": 0.1,
        "router_z_loss_coef": 0.1,
        "n_shared_experts": 1,
    },
    {},
]


@st.composite
def jobs(draw):
    experts = draw(st.booleans())
    names = ["dp", draw(st.sampled_from(["mp", "tp"])), "pp", "cp", "ep"][: 4 + experts]
    mesh = draw(meshes(max_size=12, dim_names=draw(st.permutations(names))))
    config = LlamaConfig(
        vocab_size=7,
        hidden_size=4,
        intermediate_size=5,
        num_hidden_layers=mesh.get_dim_size("pp"),
        num_key_value_heads=2,
        head_dim=2,
        max_position_embeddings=3,
        attention_bias=draw(st.booleans()),
        tie_word_embeddings=draw(st.booleans()),
        num_local_experts=max(2, mesh.get_dim_size("ep")) if experts else 0,
        dtype="float64",
        **draw(st.sampled_from(ATTENTIONS)),
        **draw(st.sampled_from(ROUTERS)),
    )
    return (
        mesh,
        config,
        draw(st.booleans()),
        draw(st.integers(0, 3)),
        draw(st.integers(1, 3)),
        draw(st.booleans()),
    )


@settings(max_examples=settings().max_examples // 3)
@given(jobs())
def test_three_adamw_steps_equal_the_single_rank_run(job):
    mesh, config, sequence_parallel, level, micro_batches, in_two_calls = job
    rng = np.random.default_rng(0)
    batches = [(ids, next_token_labels(ids)) for ids in rng.integers(0, 7, (3, 5, 3))]
    for _, labels in batches:
        labels[rng.random(labels.shape) < 0.3] = -100

    def plain(_):
        model, rate = Llama(config), sm.optim.LinearWarmup(0.05, 2, 0.01)
        optimizer = sm.optim.AdamW(
            rate, model.parameters(), grad_clip=sm.optim.ClipGradByGlobalNorm(0.5)
        )
        update = sm.moe.update_selection_biases
        return sm.Scenario(model, optimizer, batches, causal_lm_loss, after_step=update)

    def parallel(mesh):
        scenario = plain(mesh)
        plan = llama_config(scenario.model, mesh, sequence_parallel, level)
        if in_two_calls:
            sm.parallelize_model(scenario.model, mesh, **plan)
            sm.parallelize_optimizer(scenario.optimizer)
        else:
            sm.parallelize(scenario.model, scenario.optimizer, mesh, plan)
        data_dims = [name for name in mesh.dim_names if name in ("dp", "ep")]
        scenario.batches = sm.shard_dataloader(batches, mesh, shard_dims=data_dims)
        scenario.micro_batches, scenario.weight = micro_batches, valid_tokens
        if config.num_local_experts and config.router_aux_loss_coef:
            parts = CausalLMLoss()
            scenario.loss, scenario.batch_loss = parts.tokens, parts.routers
        return scenario

    report = sm.verify(parallel, mesh, reference=plain)
    assert report.ok, report.first
    np.testing.assert_allclose(report.losses, report.reference_losses, rtol=1e-12)
    assert len(report.losses) == 3 and not set(report.not_compared) - {"model.embed_positions"}


def activation_traffic(blocks, sequence_parallel):
    """(forward, backward) counts of the collectives that are as large as an activation."""
    model = Llama(LlamaConfig(num_hidden_layers=blocks, num_key_value_heads=2))
    sm.parallelize(model, None, "mp=2", llama_config(model, "mp=2", sequence_parallel))
    ids = np.zeros((3, 6), int)
    with sm.trace() as forward:
        loss = causal_lm_loss(model, (ids, ids))
    with sm.trace() as backward:
        loss.backward()
    counts = []
    for log in (forward, backward):
        assert all("(3, 6, 32)" in c.what for c in log.collectives if c.kind != "all_reduce")
        log.collectives = [c for c in log.collectives if "(3, 6, 32)" in c.what]
        counts.append(log.counts())
    return counts


@pytest.mark.parametrize("blocks", [1, 3])
def test_the_trace_is_the_textbooks(blocks):
    n = 2 * blocks + 1  # and one for the embedding, or the head
    assert activation_traffic(blocks, False) == [{"all_reduce": n}] * 2
    assert activation_traffic(blocks, True) == [{"all_gather": n, "reduce_scatter": n}] * 2


def test_stage_2_reduce_scatters_every_gradient():
    model = Llama(LlamaConfig())
    sm.parallelize(model, None, "dp=2", llama_config(model, "dp=2", sharding_level=2))
    ids = sm.shard_tensor(np.zeros((2, 3), int), "dp=2", "S0")
    loss = causal_lm_loss(model, (ids, ids))
    with sm.trace() as log:
        loss.backward()
    assert calls(log) == [("reduce_scatter", "dp")] * len(model.parameters())


def test_context_parallelism_gathers_keys_and_values_and_nothing_else():
    model, mesh = Llama(LlamaConfig(num_hidden_layers=1)), "cp=2,tp=2"
    sm.parallelize(model, None, mesh, llama_config(model, mesh, sequence_parallel=True))
    between_layers = []
    model.model.layers[0].register_forward_post_hook(lambda _, args, y: between_layers.append(y))
    with sm.trace() as forward:
        logits = model(np.zeros((3, 8), int))
    assert {block.shape for block in between_layers[0].locals().values()} == {(3, 2, 32)}
    assert str(logits.placements) == "S1,S2"
    assert [kind for kind, dim in calls(forward) if dim == "cp"] == ["all_gather"] * 2
    with sm.trace() as backward:
        logits.leaf_gradients(np.ones(logits.shape))
    assert [kind for kind, dim in calls(backward) if dim == "cp"] == ["reduce_scatter"] * 2


def test_valid_tokens_are_counted_by_a_traced_all_reduce():
    labels = sm.shard_tensor(next_token_labels(np.ones((3, 5), int)), "dp=2", "S0")
    with sm.trace() as log:
        assert valid_tokens((None, labels)) == 12
    assert calls(log) == [("all_reduce", "dp")]
