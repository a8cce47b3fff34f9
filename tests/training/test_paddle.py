"""Expert-parallel training against what real Paddle computed in one process."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simmesh as sm
from simmesh.models.demo import DemoNet
from simmesh.testing import meshes
from tests.support import golden

RECORDED = golden("paddle_train.json")["models"]


def make_optimizer(parameters, type, lr, clip_norm, **settings):
    clip = clip_norm and sm.optim.ClipGradByGlobalNorm(clip_norm)
    return getattr(sm.optim, type)(lr, parameters, grad_clip=clip, **settings)


@pytest.mark.parametrize("setting", ["sgd", "sgd_clip", "adamw_clip"])
@pytest.mark.parametrize(
    ("net", "mesh"),
    [
        ("plain", "ep=2"),
        ("shared", "ep=2"),
        ("shared", "ep=4 [3,1,0,2]"),
        ("plain", "dp=2,ep=2,mp=3"),
    ],
)
def test_demo_nets_give_paddles_losses_and_weights(net, mesh, setting):
    recorded, run = RECORDED[net], RECORDED[net]["runs"][setting]
    model = DemoNet(sm.ProcessMesh.parse(mesh), 4 if net == "shared" else 2, net == "shared")
    weights = {
        name.replace("s.", "").removesuffix(".weight"): p for name, p in model.named_parameters()
    }
    assert weights.keys() == recorded["initial_weights"].keys()
    for name, weight in weights.items():
        weight.set_value(recorded["initial_weights"][name])
    optimizer = make_optimizer(model.parameters(), **run["optimizer"])
    for batch, expected, norm in zip(
        recorded["batches"], run["losses"], run["grad_norms"], strict=True
    ):
        loss = sm.nn.mse_loss(model(np.float32(batch["x"])), np.float32(batch["label"]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        np.testing.assert_allclose(loss.item(), expected, rtol=1e-5)
        if optimizer.grad_clip:
            np.testing.assert_allclose(optimizer.grad_clip.norm.item(), norm, rtol=1e-5)
    for name, weight in weights.items():
        np.testing.assert_allclose(weight.numpy(), run["final_weights"][name], rtol=0, atol=1e-5)


class MLP(sm.nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = sm.nn.Linear(6, 5, bias=False, dtype="float64")
        self.down = sm.nn.Linear(5, 3, bias=False, dtype="float64")

    def redistribute(self, mesh):
        for linear in (self.up, self.down):
            linear.weight = sm.shard_tensor(linear.weight, mesh, [sm.Replicate()] * mesh.ndim)

    def forward(self, x):
        return self.down(sm.tanh(self.up(x)))


class SharedExpertNet(sm.nn.Layer):
    """As a Paddle user writes it. Each expert gets one row."""

    def __init__(self, mesh, dim, n_expert):
        super().__init__()
        self.mesh, self.dim = mesh, dim
        self.placements = [sm.Shard(0) if d == dim else sm.Replicate() for d in range(mesh.ndim)]
        self.gate = sm.nn.Linear(4, 6, dtype="float64")
        self.shared_gate = sm.nn.Linear(4, 6, dtype="float64")
        self.shared_expert = MLP()
        self.shared_expert.redistribute(mesh)
        self.per_rank = n_expert // mesh.shape[dim]
        self.experts = sm.nn.LayerList()
        for index in range(n_expert):
            self.experts.append(MLP())
            self.experts[index].redistribute(mesh.get_mesh_with_dim(dim, index // self.per_rank))

    def forward(self, x):
        local = sm.moe_sub_mesh_tensors(self.gate(x), self.mesh, self.dim, self.placements)
        outputs = []
        for i, rows in enumerate(local):
            pieces = sm.split(rows, self.per_rank, axis=0)
            results = [self.experts[i * self.per_rank + j](row) for j, row in enumerate(pieces)]
            outputs.append(sm.stack(results))
        y = sm.moe_global_mesh_tensor(outputs, self.mesh, self.placements, self.dim)
        return sm.squeeze(y, 1) + self.shared_expert(self.shared_gate(x))


def test_the_net_as_a_paddle_user_writes_it_equals_numpy():
    model = SharedExpertNet(sm.ProcessMesh([0, 1]), 0, 4)
    w = {name: p.numpy() for name, p in model.named_parameters()}
    x = np.random.default_rng(0).normal(size=(4, 4))

    def mlp(name, gate):
        hidden = x @ w[f"{gate}.weight"] + w[f"{gate}.bias"]
        return np.tanh(hidden @ w[f"{name}.up.weight"]) @ w[f"{name}.down.weight"]

    routed = np.stack([mlp(f"experts.{e}", "gate")[e] for e in range(4)])
    np.testing.assert_allclose(model(x).numpy(), routed + mlp("shared_expert", "shared_gate"))


SETTINGS = [run["optimizer"] for run in RECORDED["plain"]["runs"].values()]


@given(meshes(max_size=6), st.integers(0, 2), st.integers(1, 2), st.sampled_from(SETTINGS))
def test_expert_parallel_equals_replicated(mesh, dim, per_rank, setting):
    dim %= mesh.ndim
    n_expert = per_rank * mesh.shape[dim]

    def train(mesh):
        """Two runs on their own, with none of sm.verify's lockstep."""
        sm.seed(0)
        model, rng = SharedExpertNet(mesh, dim, n_expert), np.random.default_rng(0)
        optimizer, losses = make_optimizer(model.parameters(), **setting), []
        for _ in range(2):
            x = sm.shard_tensor(rng.normal(size=(n_expert, 4)), mesh, model.placements)
            losses.append(sm.nn.mse_loss(model(x), 5 * rng.normal(size=(n_expert, 3))))
            losses[-1].backward()
            optimizer.step()
            optimizer.clear_grad()
        return [tensor.numpy() for tensor in (*losses, *model.parameters())]

    for parallel, replicated in zip(train(mesh), train(mesh.single()), strict=True):
        np.testing.assert_allclose(parallel, replicated, rtol=1e-12, atol=1e-12)
