import numpy as np
import pytest

import simmesh as sm
from tests.parallel.test_plans import MEGATRON, Net, planned
from tests.support import calls

IDS = np.arange(10).reshape(5, 2) % 7


def step(model, optimizer, mesh):
    (batch,) = sm.shard_dataloader([IDS], mesh, shard_dims="dp")
    with sm.trace() as log:
        sm.nn.cross_entropy(model(batch), batch).backward()
        optimizer.step()
    return log


def stored_bytes(tensor):
    """What the ranks' buffers hold, whether or not a block is a view of one."""

    def owner(array):
        return owner(array.base) if isinstance(array.base, np.ndarray) else array

    return sum(owner(block).nbytes for block in tensor.locals().values())


@pytest.mark.one_process
@pytest.mark.parametrize("level", [1, 2, 3])
def test_each_rank_really_holds_only_its_share(level):
    model = Net()
    optimizer = sm.optim.AdamW(0.1, model.parameters())
    sm.shard_optimizer(optimizer, getattr(sm, f"ShardingStage{level}")("dp", "dp=3"))
    kinds = {kind for kind, _ in calls(step(model, optimizer, "dp=3"))}
    assert ("reduce_scatter" in kinds, "all_gather" in kinds) == (level >= 2, True)
    for p in model.parameters():
        copies = [stored_bytes(t) / (8 * p.size) for t in (*optimizer.state[p].values(), p.grad, p)]
        assert copies == [1, 1, 1 if level >= 2 else 3, 1 if level == 3 else 3]


def test_the_mesh_dim_is_the_one_named_and_the_axis_the_first_that_is_free():
    model = planned("mp=2,dp=2", MEGATRON, dp_config={"sharding_level": 3})
    layer = model.layers[0]
    weights = [model.norm.weight, layer.gate_up.weight, layer.down.weight, layer.gate_up.bias]
    assert [str(w.placements) for w in weights] == ["R,S0", "S1/2,S0", "S0,S1", "S0/2,S0"]


@pytest.mark.parametrize("level", [1, 2, 3])
def test_an_optimizer_that_has_already_stepped_carries_on(level):
    weights = []
    for config in ({}, {"sharding_level": level, "sharding_mesh_dim": "mp"}):
        model = planned("dp=2,mp=3", {"head": sm.ColWiseParallel()})
        optimizer = sm.optim.AdamW(0.1, model.parameters(), epsilon=1e-3)
        step(model, optimizer, "dp=2,mp=3")
        sm.parallelize_optimizer(optimizer, dp_config=config)
        step(model, optimizer, "dp=2,mp=3")
        weights.append(np.concatenate([p.numpy().ravel() for p in model.parameters()]))
    np.testing.assert_allclose(*weights, atol=1e-12)


def test_stages_by_split_points_and_a_layer_that_belongs_to_none():
    spec = {"split_spec": {"embed": sm.SplitPoint.END, "head": sm.SplitPoint.BEGINNING}}
    model = planned("pp=3,dp=2", {}, pp_config=spec)
    assert [layer.parameters()[0].process_mesh.ranks for _, layer in model.named_children()] == [
        (0, 1), (2, 3), (2, 3), (4, 5),
    ]  # fmt: skip
    with sm.trace() as log:
        model(sm.shard_tensor(IDS, "pp=3,dp=2", "R,S0")).sum().backward()
    assert [c.bytes for c in log.collectives if c.kind == "send_recv"] == [IDS.size * 4 * 8] * 4
    model = planned("pp=2", {}, pp_config={"split_spec": "layers", "global_spec": "norm"})
    assert model.norm.weight.process_mesh is None


def test_residuals_and_a_tied_weight_cross_stages_in_the_parents_own_code():
    class Tied(Net):
        def forward(self, ids):
            return super().forward(ids) + self.layers[1](self.embed(ids))[0] @ self.embed.weight.T

    def build(mesh):
        model = Tied()
        optimizer = sm.optim.AdamW(0.1, model.parameters())
        if mesh.size > 1:
            config = {"pp_config": {"split_spec": "layers"}, "dp_config": {"sharding_level": 3}}
            sm.parallelize(model, optimizer, mesh, config)
        batches = sm.shard_dataloader([(IDS, np.ones((5, 2, 7)))], mesh, shard_dims="dp")
        return sm.Scenario(model, optimizer, batches, lambda m, b: sm.nn.mse_loss(m(b[0]), b[1]))

    assert sm.verify(build, "dp=2,pp=2", steps=2).ok
    with pytest.raises(sm.LayoutError, match="different meshes"):  # but not outside the model
        sm.shard_tensor(1, "pp=1 [0]", "R") + sm.shard_tensor(1, "pp=1 [1]", "R")


def test_micro_batches_are_weighted_and_reduced_once():
    labels = np.where(np.arange(10).reshape(5, 2) % 3, IDS, -100)
    labels[4] = -100
    whole, model = planned("dp=1", {}), planned("dp=2", {})
    expected = sm.models.causal_lm_loss(whole, (IDS, labels))
    expected.backward()
    (batch,) = sm.shard_dataloader([(IDS, labels)], "dp=2", shard_dims="dp")
    with sm.trace() as log:
        loss = sm.accumulate_gradients(
            model, batch, sm.models.causal_lm_loss, 3, sm.models.valid_tokens
        )
    np.testing.assert_allclose(loss, expected.item())
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), atol=1e-14)
    reductions = [c for c in log.collectives if c.kind == "all_reduce" and "()" not in c.what]
    assert len(reductions) == len(model.parameters())
