"""Public bug reports, each cut down to a small case: simmesh computes the right value, and the
oracle rejects what the buggy stack computed. The links are in each test's docstring."""

import numpy as np
import pytest

import simmesh as sm
from tests.moe.test_layer import FixedGate

pytestmark = pytest.mark.one_process

MESH = sm.ProcessMesh.parse("x=2")


def on_mesh(data, placements, requires_grad=False, mesh=MESH):
    return sm.shard_tensor(np.array(data, float), mesh, placements, requires_grad)


def judge(found, right, wrong, placements="R", cause="", mesh=MESH):
    """`wrong` is each rank's piece."""
    np.testing.assert_allclose(found, right, rtol=1e-3)
    pieces = {rank: np.array(piece, float) for rank, piece in enumerate(wrong)}
    with pytest.raises(AssertionError, match=f"^tensor: {cause}"):
        sm.assert_matches(np.array(found, float), pieces, mesh, placements)


def moe(gate, weights=(1, 1), **options):
    """Expert e is `weights[e] * x`, and lives on rank e."""
    experts = [sm.nn.Linear(1, 1, False, "float64") for _ in weights]
    for expert, weight in zip(experts, weights, strict=True):
        expert.weight.set_value([[weight]])
    layer = sm.moe.MoELayer(1, experts, gate, **options)
    sm.ExpertParallel("x").apply(layer, MESH)
    return layer


def expert_gradients(layer):
    return [expert.weight.grad.item() for expert in layer.experts]


def gate_for_signs(**options):
    """A token of 1 scores the two experts at 0.9 and 0.1, and a token of -1 the other way round."""
    gate = sm.moe.TopKGate(1, 2 // options.get("world_size", 1), topk=1, dtype="float64", **options)
    gate.gate.weight.set_value([[np.log(3), -np.log(3)]])
    return gate


def clipped(*gradients):
    """The norm, and each gradient after clipping to 1. Each is (values, mesh, placements)."""
    pairs = [(sm.to_tensor(0.0), on_mesh(values, p, mesh=mesh)) for values, mesh, p in gradients]
    clip = sm.optim.ClipGradByGlobalNorm(1.0)
    return [grad.numpy() for _, grad in clip(pairs)], clip.norm.item()


def test_expert_gradients_too_large_by_the_ep_size():
    """https://github.com/deepspeedai/DeepSpeed/pull/6546"""
    layer = moe(FixedGate([[0], [1], [0], [1]]))
    layer(on_mesh([[1], [2], [3], [4]], "S0")).mean().backward()
    judge(expert_gradients(layer), [1, 1.5], [[2], [3]], "S0", "scaled")


def test_gradients_averaged_twice():
    """https://github.com/pytorch/torchtitan/pull/2323"""
    w = on_mesh(1, "R", True)
    (w * on_mesh([1, 2, 3, 4], "S0")).mean().backward()
    judge(w.grad.item(), 2.5, [1.25] * 2, cause="scaled")


def test_a_mean_of_means_under_accumulation():
    """https://github.com/huggingface/transformers/pull/34191"""
    w, batch = on_mesh(1, "R", True), np.array([[4.0, 0, 0], [1, 1, 1]])
    loss = sm.accumulate_gradients(
        w, batch, lambda w, b: (w * b[b > 0]).mean(), 2, np.count_nonzero
    )
    judge(loss, 1.75, [2.5] * 2)


def test_an_accumulator_that_doubles_in_a_group_of_one():
    """https://github.com/NVIDIA/Megatron-LM/issues/6660"""
    w = on_mesh(1, "R", True, MESH[0])
    for _ in range(3):
        (w * 1).backward()
    judge(w.grad.item(), 3, [7])


def test_replicated_parameters_counted_once_for_each_rank():
    """https://github.com/PaddlePaddle/Paddle/pull/35713"""
    judge(clipped(([1, 2], MESH, "S0"), ([2], MESH, "R"))[1], 3, [3.606] * 2)


def test_a_global_norm_that_is_local_to_a_rank():
    """https://github.com/hpcaitech/ColossalAI/issues/2192"""
    gradients, norm = clipped(([3], MESH, "R"), ([4], MESH[0], "R"), ([12], MESH[1], "R"))
    judge(norm, 13, [5, 12.369], cause="replicas_differ")
    judge(gradients[0], [0.2308], [[0.6], [0.243]], cause="replicas_differ")


def test_norms_averaged_over_ranks():
    """https://github.com/deepspeedai/DeepSpeed/issues/8475"""
    judge(clipped(([3], MESH[0], "R"), ([4], MESH[1], "R"))[1], 5, [3.5] * 2)


def test_a_balance_loss_from_each_ranks_own_statistics():
    """https://github.com/NVIDIA/Megatron-LM/issues/1498"""
    losses = {}
    for scope in ("global", "group"):
        gate = gate_for_signs(world_size=2, balance_loss=scope)
        gate(on_mesh([[1], [1], [-1], [-1]], "S0"))
        losses[scope] = gate.get_loss().item()
    assert losses["group"] == pytest.approx(1.8)
    judge(losses["global"], 1, [losses["group"]] * 2)


def test_a_global_balance_loss_too_small_by_the_dp_size():
    """https://github.com/NVIDIA/Megatron-LM/issues/3672"""
    gate, x = gate_for_signs(balance_loss="global"), on_mesh([[1], [1], [1], [-1]], "S0", True)
    gate(x)
    loss = gate.get_loss()
    loss.backward()
    judge(loss.item(), 1.2, [0.6] * 2, cause="scaled")
    slope = (0.375 - 0.125) * 0.9 * 0.1 * 2 * np.log(3)  # through the softmax and the gate
    judge(x.grad.numpy(), [[slope]] * 4, [[[slope / 2]] * 2] * 2, "S0", "scaled")


def test_a_capacity_that_is_never_enforced():
    """https://github.com/huggingface/transformers/issues/48293"""
    _, ids = gate_for_signs(capacity_factor=1)(on_mesh([[1], [1], [1], [-1]], "S0"))
    judge(ids.numpy().ravel() >= 0, [1, 1, 0, 1], [[1, 1]] * 2, "S0")
    chosen = [0, 0, 0, 1]
    arguments = {"gate_idx": chosen, "expert_count": [2, 2], "n_expert": 2, "n_worker": 1}
    assert not sm.moe.is_legal("prune_gate_by_capacity", chosen, **arguments)


def test_a_capacity_shared_by_the_ranks_in_place_of_each_ones_own():
    """https://github.com/laekov/fastmoe/pull/141"""
    kept = {}
    for scope in ("group", "shared"):
        gate = gate_for_signs(world_size=2, capacity_factor=1, capacity_scope=scope)
        kept[scope] = (gate(on_mesh([[1], [1], [-1], [-1]], "S0"))[1] >= 0).sum().item()
    assert kept["shared"] == 4
    judge(kept["group"], 2, [kept["shared"]] * 2)


def test_a_tie_that_breaks_the_other_way_on_recompute():
    """https://github.com/pytorch/torchtitan/pull/3600"""
    gate = gate_for_signs()
    gate.gate.weight.set_value([[0, 0]])
    layer = moe(gate, recompute_interval=1)
    layer(np.array([[3.0]])).sum().backward()
    judge(expert_gradients(layer), [1.5, 0], [[0], [1.5]], "S0")


def test_a_rank_with_no_tokens_still_takes_part_in_backward():
    """https://github.com/PaddlePaddle/PaddleFormers/pull/3010"""
    layer, x = moe(FixedGate([[0]] * 4), (2, 5)), on_mesh([[1]] * 4, "S0", True)
    with sm.trace() as log:
        layer(x).sum().backward()
    assert sum(c.what.endswith("rows") for c in log.collectives) == 4
    judge(x.grad.numpy(), [[2]] * 4, [[[2]] * 2, [[0]] * 2], "S0", "rows_dropped")


def test_unused_experts_that_shift_the_reduce_buffer():
    """https://github.com/pytorch/pytorch/pull/174862"""
    layer = sm.moe.MoELayer(2, [sm.nn.Linear(2, 1, False) for _ in "AB"], FixedGate([[0], [1]]))
    layer(on_mesh([[1, 2], [10, 20]], "S0")).sum().backward()
    for expert, right in zip(layer.experts, ([1, 2], [10, 20]), strict=True):
        judge(expert.weight.grad.numpy().ravel(), right, [[11, 22]] * 2)


def test_ranks_that_compute_different_capacities():
    """https://github.com/microsoft/Tutel/issues/173"""
    agreed = dict.fromkeys(MESH.ranks, (2, 2))
    received = sm.moe.global_scatter(dict.fromkeys(MESH.ranks, np.ones((4, 1))), agreed, agreed)
    assert [len(rows) for rows in received.values()] == [4, 4]
    own = {0: [2, 2], 1: [1, 1]}
    with pytest.raises(ValueError, match="sender and receiver must agree"):
        sm.moe.global_scatter({0: np.ones((4, 1)), 1: np.ones((2, 1))}, own, own)


def test_a_global_shape_guessed_from_the_local_shard():
    """https://github.com/pytorch/pytorch/issues/110762"""
    tensor = sm.dtensor_from_local(dict(enumerate(map(np.ones, [3, 3, 3, 1]))), "x=4", "S0")
    # The guesses differ, and their mean is the true length.
    judge(tensor.shape, [10], [[12], [12], [12], [4]], cause="unreduced", mesh="x=4")


def test_a_bias_added_on_every_rank():
    """https://github.com/PaddlePaddle/Paddle/pull/35186"""
    y = on_mesh([1, 2], "S0") @ on_mesh([3, 4], "S0") + 10
    judge(y.item(), 21, [3 + 10, 8 + 10], "P")


def test_sequence_parallel_norm_gradients_that_are_not_summed():
    """https://github.com/NVIDIA/Megatron-LM/issues/1446"""
    norm = sm.nn.RMSNorm(2, 0, "float64")
    norm(on_mesh([[1, -1], [-1, 1]], "S0")).backward([[1, 2], [3, 5]])
    judge(norm.weight.grad.numpy(), [-2, 3], [[1, -2], [-3, 5]], cause="unreduced")
    judge(norm.weight.grad.numpy(), [-2, 3], [[-1, 1.5]] * 2, cause="scaled")


def test_a_router_gradient_that_is_partial_but_labelled_replicate():
    """https://github.com/pytorch/torchtitan/pull/2416"""
    w = on_mesh(1, "R", True)
    (w * 2 * sm.dtensor_from_local({0: 3.0, 1: 5.0}, MESH, "P")).backward()
    judge(w.grad.item(), 16, [6, 10], cause="unreduced")


def test_the_backward_of_an_all_reduce():
    """https://github.com/jax-ml/jax/issues/3970"""
    w = on_mesh(1, "R", True)
    sm.reshard(((w**2 + 1) * on_mesh([0, 1], "S0")).sum(), MESH, "R").backward()
    judge(w.grad.item(), 2, [0, 4])


def test_two_cuts_of_one_axis_gathered_in_the_wrong_order():
    """https://github.com/pytorch/pytorch/issues/129229"""
    mesh = sm.ProcessMesh.parse("dp=2,tp=2")
    gathered = sm.reshard(on_mesh(range(4), "S0@1,S0@0", mesh=mesh), mesh, "R,R").numpy()
    judge(gathered, [0, 1, 2, 3], [[0], [2], [1], [3]], "S0,S0", "shard_order", mesh)


def test_a_fused_weight_split_as_one_block():
    """https://github.com/deepspeedai/DeepSpeed/pull/3844"""
    gate, up = sm.split(on_mesh([1, 2, 3, 4], "S0/2"), 2)
    judge((sm.relu(gate) * up).numpy(), [3, 8], [[2], [12]], "S0")


def test_tied_embeddings_combined_after_a_reduce_scatter():
    """https://github.com/NVIDIA/Megatron-LM/issues/844"""
    mesh = sm.ProcessMesh.parse("pp=2,dp=2")
    w = on_mesh([1], "R,R", True, mesh[0])
    sm.shard_optimizer(sm.optim.SGD(1, [w]), sm.ShardingStage2("dp"))
    for stage, uses in zip(mesh, ([1, 3], [10, 30]), strict=True):
        (sm.reshard(w, stage, "R,R") * on_mesh(uses, "R,S0", mesh=stage)).mean().backward()
    judge(w.grad.numpy(), [22], [[32], [21]], cause="replicas_differ")


def test_a_sharding_dim_guessed_from_the_mp_placements():
    """https://github.com/PaddlePaddle/Paddle/pull/69214"""
    w = on_mesh(np.ones((4, 2)), "R", True)
    optimizer = sm.shard_optimizer(sm.optim.AdamW(0, [w]), sm.ShardingStage1("x", MESH))
    w.sum().backward()
    optimizer.step()
    assert optimizer.state[w]["moment1"].locals()[1].shape == (2, 2)
    judge(w.locals()[1], np.ones((4, 2)), [np.ones((2, 2))] * 2, cause="shape")
