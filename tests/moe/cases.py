"""MoE layers as plain data, for Hypothesis."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import simmesh as sm
from simmesh.testing import meshes, placements
from tests.moe import token_loop
from tests.support import put_together, slope

WIDTH = 3
GATES = {
    "naive": sm.moe.NaiveGate,
    "gshard": sm.moe.GShardGate,
    "switch": sm.moe.SwitchGate,
    "topk": sm.moe.TopKGate,
}
ROUTERS = ["random", "tied", "one expert", "negative"]


class MoECase(NamedTuple):
    mesh: sm.ProcessMesh
    placements: list
    tokens: tuple
    kind: str
    n_local: int
    n_group: int
    k: int
    options: dict
    router: str = "random"
    recompute: int = 0

    def arrays(self):
        """x, the gate's weight and bias, and the experts' weights."""
        rng, n_expert = np.random.default_rng(sum(self.tokens)), self.n_local * self.n_group
        x, weight = rng.normal(size=(*self.tokens, WIDTH)), rng.normal(size=(WIDTH, n_expert))
        bias = rng.normal(size=n_expert)
        if self.router == "tied":  # small dyadic values, which no order of sums rounds
            x, weight, bias = np.round(x * 2) / 2, np.round(weight / 2), np.zeros(n_expert)
        bias[0] += 12 * (self.router == "one expert")
        bias -= 20 * (self.router == "negative")
        return [x, weight, bias, rng.normal(size=(n_expert, WIDTH, WIDTH))]

    def layer(self, mesh):
        _, weight, bias, matrices = self.arrays()
        extra = {"bias": True} if self.kind == "topk" else {}
        gate = GATES[self.kind](
            WIDTH, self.n_local, self.n_group, self.k, dtype="float64", **self.options, **extra
        )
        gate.set_state_dict({"gate.weight": weight, "gate.bias": bias})
        experts = [
            sm.nn.Sequential(sm.nn.Linear(WIDTH, WIDTH, False, "float64"), sm.nn.Tanh())
            for _ in matrices
        ]
        for expert, matrix in zip(experts, matrices, strict=True):
            expert[0].weight.set_value(matrix)
        layer = sm.moe.MoELayer(WIDTH, experts, gate, recompute_interval=self.recompute)
        plan = {"": sm.ExpertParallel()}
        if "mp" in mesh.dim_names:
            plan[r"experts.\d+.0"] = sm.ColWiseParallel()
        return sm.parallelize_model(layer, mesh, mp_config={"parallelize_plan": plan})


@st.composite
def moe_cases(draw, kind):
    names = draw(
        st.sampled_from([["ep"], ["dp", "ep"], ["ep", "mp"], ["ep", "dp", "mp"], ["a", "ep", "b"]])
    )
    mesh = draw(meshes(max_size=8, dim_names=names))
    n_expert = max(mesh.get_dim_size("ep"), 2) * draw(st.integers(1, 2))
    n_group = draw(st.sampled_from([n for n in range(n_expert, 0, -1) if n_expert % n == 0]))
    k = {"gshard": 2, "switch": 1}.get(kind) or draw(st.integers(1, min(3, n_expert)))
    rate, options = draw(st.sampled_from([0.5, 0.25, 1.0, 2.0, 0.0])), {}
    if kind in ("gshard", "switch"):
        options = {"capacity": (rate, rate)}
    if kind == "topk":
        choices = {
            "score": ["softmax_topk", "topk_softmax", "sigmoid"],
            "renormalize": [None, "before_drop", "after_drop"],
            "capacity_factor": [rate, rate, None],
            "capacity_scope": ["group", "shared"],
            "drop_policy": ["position", "score"],
            "balance_loss": ["group", "global"],
        }
        options = {name: draw(st.sampled_from(values)) for name, values in choices.items()}
    tokens = draw(st.sampled_from([(11,), (3, 4), (8,), (5, 2), (2,), (1, 5), (0,)]))
    by_rows = [sm.Replicate() if name == "mp" else sm.Shard(0) for name in names]
    layout = draw(st.just(by_rows) | placements(mesh, len(tokens) + 1, ["sum"]))
    router, recompute = draw(st.sampled_from(ROUTERS)), draw(st.integers(0, 1))
    return MoECase(
        mesh, layout, tokens, kind, n_expert // n_group, n_group, k, options, router, recompute
    )


def edge_cases(kind):
    """What Hypothesis may miss in a short run, each with a test of the routing that it gives."""
    k, mesh = 1 if kind == "switch" else 2, sm.ProcessMesh.parse("dp=2,ep=2")

    def case(tokens, router, rate=1.0):
        capacity = {"topk": {"capacity_factor": rate, "capacity_scope": "group"}, "naive": {}}
        options = capacity.get(kind, {"capacity": (rate, rate)})
        return MoECase(mesh, [sm.Shard(0)] * 2, tokens, kind, 2, 2, k, options, router)

    return [
        (case((1,), "random"), lambda r: 0 in r.tokens_by_expert and not r.counts[3].any()),
        (case((9,), "one expert"), lambda r: (r.chosen[:, 0] == 0).all()),
        (case((9,), "random", 0.0), lambda r: r.dropped.all() or kind == "naive"),
        (case((9,), "tied"), lambda r: k == 1 or (r.weights[:, 0] == r.weights[:, 1]).any()),
        (case((9,), "negative"), lambda r: (r.weights < 0).all() or kind in ("switch", "topk")),
    ]


def check_against_the_loop(case, xp=np):
    arrays, layer, rng = case.arrays(), case.layer(case.mesh), np.random.default_rng(1)
    draws = rng.random((*case.tokens, len(layer.experts)) if case.kind == "switch" else case.tokens)
    layer.to("cpu" if xp is np else "cuda")
    layer.gate.uniform = lambda shape: draws
    settings = (case.kind, case.n_local, case.n_group, case.k, draws)
    expected, kept, balance = token_loop.layer(*arrays, *settings, **case.options)

    x = sm.shard_tensor(xp.asarray(arrays[0]), case.mesh, case.placements, requires_grad=True)
    y, aux = layer(x), layer.gate.get_loss()
    np.testing.assert_array_equal(layer.routing.experts, kept)
    np.testing.assert_allclose(put_together(y), expected, atol=1e-12)
    np.testing.assert_allclose(0 if aux is None else aux.item(), balance, atol=1e-12)

    def loss(*arrays):
        y, _, balance = token_loop.layer(*arrays, *settings, **case.options)
        return (y * cotangent).sum() + balance

    cotangent = rng.normal(size=y.shape)
    ((y * cotangent).sum() + (0 if aux is None else aux)).backward()
    gradients = [put_together(t.grad) for t in (x, *layer.parameters())]
    for n, gradient in enumerate([*gradients[:3], np.stack(gradients[3:])]):
        if n == 3 or case.router != "tied":  # at a tie, the slightest step changes the route
            direction = rng.normal(size=gradient.shape)
            numeric = slope(loss, arrays, n, direction)
            np.testing.assert_allclose((gradient * direction).sum(), numeric, rtol=1e-5, atol=1e-6)
    return layer.routing
