"""Layers and optimizers, sharded in simmesh, against the real ones on one device."""

import sys

import numpy as np

import simmesh as sm
from tests.stacks import launch

MESH = sm.ProcessMesh.parse("dp=2,mp=2")
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(2, 3, 5, 8))
LABELS = np.where(rng.random((3, 5)) < 0.2, -100, rng.integers(0, 8, (3, 5)))
CAUSAL = np.triu(np.full((5, 5), -1e9), 1)


def train(lib, functional, prepare):
    """One program, in the names that both libraries have. It returns all that it computed."""

    class Block(lib.nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm, self.attention = lib.nn.LayerNorm(8), lib.nn.MultiHeadAttention(8, 2)
            self.up, self.down = lib.nn.Linear(8, 12), lib.nn.Linear(12, 8, bias_attr=False)
            self.exact, self.approximate = lib.nn.GELU(), lib.nn.GELU(approximate=True)
            self.gain = self.create_parameter([8], is_bias=True)
            self.register_buffer("offset", lib.to_tensor(Y[0, 0]))

        def forward(self, x):
            x = x + self.attention(self.norm(x), attn_mask=lib.to_tensor(CAUSAL))
            side = self.approximate(x) + self.offset
            side.stop_gradient = True
            return self.down(self.exact(self.up(x))) + side * self.gain + self.approximate(x)

    model, first = Block(), np.random.default_rng(1)
    model.to(dtype="float64")
    named = dict(sorted(model.named_parameters()))
    for parameter in named.values():
        parameter.set_value(first.normal(size=tuple(parameter.shape)) / 2)
    model.up.bias.stop_gradient = True
    optim = getattr(lib, "optim", None) or lib.optimizer
    schedules = getattr(optim, "lr", optim)
    schedule = schedules.LinearWarmup(schedules.CosineAnnealingDecay(0.1, 4, 0.01), 2, 0.02, 0.1)
    inner = [p for name, p in named.items() if name.startswith("attention")]
    outer = [p for name, p in named.items() if not name.startswith("attention")]
    decayed = {p.name for name, p in named.items() if name.endswith("weight")}
    optimizer = optim.AdamW(
        schedule,
        parameters=[
            {"params": outer},
            {"params": inner, "learning_rate": 0.5, "weight_decay": 0.3},
        ],
        epsilon=1e-3,
        weight_decay=0.1,
        apply_decay_param_fun=decayed.__contains__,
    )
    x, found = prepare(model, optimizer), {}
    for step in range(5):
        y = model(x)
        each = functional.cross_entropy(y, lib.to_tensor(LABELS), reduction="none")
        hot = functional.one_hot(lib.to_tensor(LABELS % 8), 8).astype("float64")
        mean = lib.nn.CrossEntropyLoss(ignore_index=3)(y, lib.to_tensor(LABELS % 8))
        loss = each.mean() + mean + lib.nn.MSELoss()(y, hot)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        found[f"losses.{step}"], found[f"loss.{step}"] = each.numpy(), loss.numpy()
    return found | {name: value.numpy() for name, value in model.state_dict().items()}


def test_a_paddle_program_trains_alike_when_it_is_sharded_here(tmp_path):
    def prepare(model, optimizer):
        plan = {".*(up|[qkv]_proj)": sm.ColWiseParallel(), ".*(down|t_proj)": sm.RowWiseParallel()}
        config = {"mp_config": {"parallelize_plan": plan}, "dp_config": {"sharding_level": 2}}
        sm.parallelize(model, optimizer, MESH, config)
        return sm.shard_tensor(X, MESH, "S0,R")

    launch.one_process(__file__, tmp_path / "paddle.npz")
    ours = train(sm, sm.nn, prepare)
    with np.load(tmp_path / "paddle.npz") as theirs:
        assert set(ours) == set(theirs)
        for name, value in ours.items():
            np.testing.assert_allclose(value, theirs[name], rtol=1e-5, atol=1e-6, err_msg=name)


if __name__ == "__main__":
    import paddle

    paddle.set_default_dtype("float64")
    np.savez(sys.argv[1], **train(paddle, paddle.nn.functional, lambda *_: paddle.to_tensor(X)))
