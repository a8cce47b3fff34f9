import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simmesh as sm
from simmesh.testing import meshes
from tests.support import calls, put_together

COL, ROW = sm.ColWiseParallel, sm.RowWiseParallel


class FusedMLP(sm.nn.Layer):
    def __init__(self):
        self.gate_up = sm.nn.Linear(4, 10, dtype="float64")
        self.down = sm.nn.Linear(5, 4, dtype="float64")

    def forward(self, x):
        gate, up = sm.split(self.gate_up(x), 2, axis=-1)
        return self.down(sm.silu(gate) * up), "an extra"


class Net(sm.nn.Layer):
    def __init__(self):
        self.embed = sm.nn.Embedding(7, 4, dtype="float64")
        self.norm = sm.nn.RMSNorm(4, dtype="float64")
        self.layers = sm.nn.LayerList(FusedMLP() for _ in range(2))
        self.head = sm.nn.Linear(4, 7, dtype="float64")

    def forward(self, ids):
        x = self.norm(self.embed(ids))
        for layer in self.layers:
            x = x + layer(x)[0]
        return self.head(x)


def planned(mesh, plan, **configs):
    sm.seed(0)
    return sm.parallelize_model(Net(), mesh, mp_config={"parallelize_plan": plan}, **configs)


MEGATRON = {"layers.*.gate_up": COL(split_factor=2), "layers.*.down": ROW()}


def sequence_plan(transpose):
    return MEGATRON | {
        "embed": [ROW(), sm.SequenceParallelBegin(transpose)],
        r"layers.\d": sm.SequenceParallelDisable(transpose),
        "head": [COL(), sm.SequenceParallelEnd(transpose)],
    }


@st.composite
def plans(draw):
    styles = [
        COL(),
        COL(gather_output=True),
        COL(split_factor=2),
        ROW(),
        ROW(is_input_parallel=False),
        [],
    ]
    keys = [
        "embed",
        "layers.*.gate_up",
        "layers.*.down",
        draw(st.sampled_from(["head", "head.weight", "head.bias"])),
    ]
    plan = {key: draw(st.sampled_from(styles)) for key in keys}
    transpose = draw(st.booleans())
    extras = [{}, {"norm": sm.SequenceParallelEnable(transpose)}, sequence_plan(transpose)]
    extra = draw(st.sampled_from(extras))
    return extra if "embed" in extra else plan | extra


@given(
    st.sampled_from([["mp"], ["dp", "mp"], ["mp", "dp"]]).flatmap(
        lambda n: meshes(max_size=6, dim_names=n)
    ),
    plans(),
    st.sampled_from([(3, 5), (4,), (2, 2, 3)]),
)
def test_any_plan_on_inputs_of_any_rank_equals_the_plain_model(mesh, plan, shape):
    ids = np.random.default_rng(0).integers(0, 7, shape)
    (batch,) = sm.shard_dataloader([ids], mesh, shard_dims="dp" if "dp" in mesh.dim_names else None)
    sm.seed(0)
    plain, model = Net(), planned(mesh, plan)
    expected, found = plain(ids), model(batch)
    np.testing.assert_allclose(put_together(found), expected.numpy(), atol=1e-12)
    for logits in (expected, found):
        sm.nn.cross_entropy(logits, ids).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        np.testing.assert_allclose(put_together(ours.grad), theirs.grad.numpy(), atol=1e-12)


def test_plans_place_parameters_as_paddle_does():
    model = planned("dp=2,mp=2", MEGATRON | {"embed": COL(), "head.weight": COL()})
    found = {
        name: str(p.placements) for name, p in model.named_parameters() if "layers.1" not in name
    }
    assert found == {
        "embed.weight": "R,S1",
        "norm.weight": "R,R",
        "layers.0.gate_up.weight": "R,S1/2",
        "layers.0.gate_up.bias": "R,S0/2",
        "layers.0.down.weight": "R,S0",
        "layers.0.down.bias": "R,R",
        "head.weight": "R,S1",
        "head.bias": "R,R",
    }


def test_a_fused_weight_splits_without_communication():
    model = planned("mp=3", MEGATRON)
    with sm.trace() as log:
        model(np.zeros((2, 3), int))
    assert calls(log) == [("all_reduce", "mp")] * 2


@pytest.mark.parametrize(
    ("transpose", "inside"), [(True, "(6, 2, 4) S1,S0"), (False, "(2, 6, 4) S0,S1")]
)
def test_sequence_parallelism_splits_the_sequence(transpose, inside):
    model, seen = planned("dp=2,mp=3", sequence_plan(transpose)), []
    model.norm.register_forward_post_hook(
        lambda layer, args, y: seen.append(f"{y.shape} {y.placements}")
    )
    with sm.trace() as log:
        logits = model(sm.shard_tensor(np.zeros((2, 6), int), "dp=2,mp=3", "S0,R"))
    assert (seen, logits.shape) == ([inside], (2, 6, 7))
    assert log.counts() == {"reduce_scatter": 3, "all_gather": 3}


def test_a_reference_without_the_transposes_still_verifies():
    def scenario(model):
        batches = [np.arange(9).reshape(3, 3) % 7]
        return sm.Scenario(
            model,
            sm.optim.SGD(0.1, model.parameters()),
            batches,
            lambda m, ids: sm.nn.cross_entropy(m(ids), ids),
        )

    assert sm.verify(
        lambda m: scenario(planned(m, sequence_plan(True))),
        "mp=2",
        reference=lambda _: scenario(Net()),
    )


def test_prepare_plans_and_shard_layer():
    def shard_input(process_mesh):
        return lambda layer, args: sm.shard_tensor(args[0], process_mesh, "S0")

    def gather_output(process_mesh):
        return lambda layer, args, output: sm.reshard(output, process_mesh, "R")

    model = planned(
        "dp=2",
        {"embed": sm.PrepareLayerInput(shard_input), "head": sm.PrepareLayerOutput(gather_output)},
    )
    with sm.trace() as log:
        assert model([1, 2]).placements == [sm.Replicate()]
    assert calls(log) == [("all_gather", "dp")]

    def by_columns(name, layer, mesh):
        if name == "head":
            layer.weight = sm.shard_tensor(layer.weight, mesh, "S1")

    model = Net()
    before, expected = model.parameters(), model([1, 2]).numpy()
    sm.shard_layer(model, "mp=2", by_columns, output_fn=lambda y, mesh: sm.unshard_dtensor(y))
    assert [str(p.placements) for p in before[-3:]] == ["R", "S1", "R"]
    assert model([1, 2]).process_mesh is None
    np.testing.assert_allclose(model([1, 2]).numpy(), expected)


def test_a_batch_that_does_not_divide_loses_no_rows():
    mesh, rows = sm.ProcessMesh.parse("pp=2,dp=2"), np.arange(5)
    loader = sm.shard_dataloader([{"y": rows, "x": rows}], [mesh[0], mesh[1]], ["x", "y"], "dp")
    for _ in range(2):
        (batch,) = loader()
        assert {r: b.tolist() for r, b in batch["y"].locals().items()} == {2: [0, 1, 2], 3: [3, 4]}
        assert batch["x"].process_mesh == mesh[0]


@pytest.mark.parametrize(
    ("message", "configs"),
    [
        (
            "nearest names are layers.0.down, layers.1.down",
            {"mp_config": {"parallelize_plan": MEGATRON | {"down": ROW()}}},
        ),
        ("nearest names are head", {"mp_config": {"parallelize_plan": {"haed": COL()}}}),
        ("not globs", {"mp_config": {"parallelize_plan": {"*.down": ROW()}}}),
        (
            "two plans disagree",
            {"mp_config": {"parallelize_plan": MEGATRON | {"layers.1.down": COL()}}},
        ),
        ("not a RMSNorm", {"mp_config": {"parallelize_plan": {"norm": COL()}}}),
        ("no dim 'tp'", {"mp_config": {"parallelize_plan": {"head": COL(mesh_dim="tp")}}}),
        ("not a plan", {"mp_config": {"parallelize_plan": {"head": COL}}}),
        ("no dim 'dp'", {"dp_config": {"sharding_level": 1}}),
        ("must be 0, 1, 2 or 3", {"dp_config": {"sharding_level": 4}}),
        ("knows only sharding_level", {"dp_config": {"level": 1}}),
        ("knows only dp_config", {"config": {"cp_config": {"on": True}}}),
        ("cannot fill pp=3", {"pp_config": {"split_spec": "layers"}}),
        ("makes 2 stages", {"pp_config": {"split_spec": {"norm": sm.SplitPoint.END}}}),
        ("nearest names are layers", {"pp_config": {"split_spec": "layer"}}),
    ],
)
def test_a_bad_config_is_refused_and_changes_nothing(message, configs):
    model = Net()
    with pytest.raises(ValueError, match=message):
        sm.parallelize(model, mesh="pp=3,mp=2", **configs)
    assert model([1]).process_mesh is None
