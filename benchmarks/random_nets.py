"""Random scenarios for `verify`, each with a choice of faults to plant in its parallel run."""

from dataclasses import dataclass

import numpy as np

import simmesh as sm
from simmesh import nn
from simmesh.nn.checkpointing import recompute

ACTIVATIONS = {
    "relu": sm.relu,
    "abs": abs,
    "silu": sm.silu,
    "leaky": lambda x: sm.where(x > 0, x, 0.1 * x),
    "clamp": lambda x: sm.minimum(sm.maximum(x, -0.5), 0.5),
    "peak": lambda x: sm.tanh(x) * x.max(-1, keepdims=True),
}
GATES = {
    "topk": lambda d, n: sm.moe.TopKGate(d, n, renormalize="before_drop"),
    "by score": lambda d, n: sm.moe.TopKGate(d, n, capacity_factor=0.8, drop_policy="score"),
    "gshard": lambda d, n: sm.moe.GShardGate(d, n, 1),
    "switch": lambda d, n: sm.moe.SwitchGate(d, n, 1),
    "own": lambda d, n: OwnGate(d, n, 2),
    "argmax": lambda d, n: OwnGate(d, n, 1),
}
ROW_BY_ROW = ("own", "argmax")  # these give a token the same route in any batch


class OwnGate(nn.Layer):
    """Selects by sigmoid scores plus a bias, and drops a slot whose score is low."""

    def __init__(self, width, experts, k):
        self.linear, self.k, self.offset = nn.Linear(width, experts, bias=False), k, 0.0

    def forward(self, x):
        scores = sm.sigmoid(self.linear(x))
        experts = np.arange(scores.shape[-1])
        biased = scores + (self.offset * (-1.0) ** experts).astype(scores.dtype)
        ids = sm.topk(biased, 2)[1] if self.k == 2 else biased.argmax(-1, keepdims=True)
        weights = (scores[..., None, :] * (ids[..., None] == experts).astype(x.dtype)).sum(-1)
        return weights, sm.where(weights > 0.55, ids, -1)


class MLP(nn.Layer):
    def __init__(self, width, hidden, activation, autocast=None):
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)
        self.activation, self.autocast = ACTIVATIONS[activation], autocast

    def forward(self, x):
        hidden = self.activation(self.up(x))
        if self.autocast is None:
            return self.down(hidden)
        narrow = hidden.astype(self.autocast) @ self.down.weight.astype(self.autocast)
        return narrow.astype(x.dtype)


class ByRankMLP(nn.Layer):
    """Megatron's MLP, written for one rank's blocks."""

    def __init__(self, width, hidden, activation):
        self.first = nn.Linear(width, hidden).weight
        self.second = nn.Linear(hidden, width).weight
        self.activation = ACTIVATIONS["relu" if activation == "peak" else activation]

    def forward(self, x):
        def on(dp, mp):
            return [{"dp": dp, "mp": mp}.get(dim, sm.Replicate()) for dim in mesh.dim_names]

        mesh, rows, same = x.process_mesh, sm.Shard(0), sm.Replicate()
        claims = [on(rows, same), on(same, sm.Shard(1)), on(same, rows)]
        terms = sm.local_map(
            lambda a, u, d: self.activation(a @ u) @ d, on(rows, sm.Partial()), claims
        )(x, self.first, self.second)
        return sm.reshard(terms, mesh, on(rows, same))


class Attention(nn.Layer):
    def __init__(self, width):
        self.query, self.value = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        scores = self.query(x) @ x.swapaxes(1, 2) / x.shape[-1] ** 0.5
        return sm.softmax(sm.where(np.tri(x.shape[1], dtype=bool), scores, -1e4)) @ self.value(x)


class Block(nn.Layer):
    """A residual step. A fault is a function of its output."""

    def __init__(self, width, inner, recomputed, dropout):
        self.norm, self.inner, self.dropout = nn.RMSNorm(width), inner, nn.Dropout(dropout)
        self.recomputed, self.fault = recomputed, None

    def forward(self, x):
        normed = self.norm(x)
        y = recompute(self.inner, normed) if self.recomputed else self.inner(normed)
        return (self.fault or (lambda same: same))(x + self.dropout(y))


def one_token(y, size):
    factors = np.ones((*y.shape[:-1], 1))
    factors[0, 0] += size
    return y * factors.astype(y.dtype)


def backward_scaled(y, size):
    return y + size * (y - y.detach())


OUTPUT_FAULTS = {
    "activation": lambda y, size: y + size * y,
    "token": one_token,
    "gradient": backward_scaled,
}


@dataclass(frozen=True)
class Net:
    """The scenario that a seed stands for. `fault` is None, "rate", "route" or an output's."""

    seed: int
    autocast: str | None = None
    fault: str | None = None
    size: float = 0.0

    @property
    def mesh(self):
        meshes = ["dp=2,mp=2,pp=1", "dp=3,mp=2,pp=1", "dp=1,mp=4,pp=2", "dp=2,mp=2,pp=2"]
        return f"{meshes[self.seed % 4]},ep={1 + self.seed // 4 % 2}"

    def __call__(self, mesh):
        rng, parallel = np.random.default_rng(self.seed), mesh.size > 1

        def pick(*options):
            return options[rng.integers(len(options))]

        width, micro_batches = pick(8, 16, 32, 64), pick(1, 1, 2, 3)
        whole_batch = micro_batches > 1 and pick(False, True)  # in the reference
        shape = (pick(12, 13, 24), pick(4, 7, 16), width)
        blocks, plan = [], {}
        for n in range(pick(2, 3, 4, 6)):
            kind = pick("mlp", "mlp", "moe", "by rank", "attention")
            if n == 0 and self.fault == "route":
                kind = "moe"
            elif self.autocast and n == (self.fault == "route"):
                kind = "mlp"
            hidden, activation = pick(12, 32, 128), pick(*ACTIVATIONS)
            if kind == "moe":
                gate = pick(*ROW_BY_ROW if whole_batch or self.fault == "route" else GATES)
                experts = [MLP(width, hidden, activation) for _ in range(pick(2, 4, 8) + 2)]
                gate = GATES[gate](width, len(experts))
                inner = sm.moe.MoELayer(width, experts, gate, recompute_interval=pick(0, 1))
                plan[f"{n}.inner"] = sm.ExpertParallel()
            elif kind == "mlp":
                inner = MLP(width, hidden, activation, self.autocast)
            else:
                inner = (
                    ByRankMLP(width, hidden, activation) if kind == "by rank" else Attention(width)
                )
            if kind in ("mlp", "moe"):
                plan[rf"{n}\.inner.*up"] = sm.ColWiseParallel()
                plan[rf"{n}\.inner.*down"] = sm.RowWiseParallel()
            dropout = 0.0 if whole_batch else pick(0.0, 0.0, 0.1)
            blocks.append(Block(width, inner, kind != "moe" and pick(False, True), dropout))
        if parallel and self.fault == "route":
            blocks[0].inner.gate.offset = self.size
        elif parallel and self.fault in OUTPUT_FAULTS:
            victim = blocks[self.seed % len(blocks)]
            victim.fault = lambda y: OUTPUT_FAULTS[self.fault](y, self.size)

        model = nn.Sequential(*blocks)
        kind, rate = pick((sm.optim.SGD, 0.05), (sm.optim.AdamW, 3e-3))
        rate *= 1 + self.size * (parallel and self.fault == "rate")
        clip = pick(None, sm.optim.ClipGradByGlobalNorm(0.5))
        optimizer = kind(rate, model.parameters(), grad_clip=clip)
        config = {
            "mp_config": {"parallelize_plan": plan},
            "dp_config": {"sharding_level": pick(0, 1, 2, 3)},
            "pp_config": {"split_spec": {"0": sm.SplitPoint.END}} if "pp=2" in self.mesh else None,
        }
        sm.parallelize(model, optimizer, mesh, config)
        data = [tuple(rng.standard_normal((2, *shape), np.float32)) for _ in range(2)]
        return sm.Scenario(
            model,
            optimizer,
            sm.shard_dataloader(data, mesh, shard_dims=pick("dp", ["dp", "ep"], ["ep", "dp"])),
            lambda net, batch: nn.mse_loss(net(batch[0]), batch[1]),
            1 if whole_batch and not parallel else micro_batches,
        )
