"""Scenarios as users write them. Each takes `bug`, which plants a fault in the parallel run."""

import numpy as np

import simmesh as sm
from simmesh import nn

WIDTH = 16
CASES = {}  # by name: the scenario, its mesh, and the tensor in which its bug first shows


def case(mesh, first):
    def register(scenario):
        CASES[scenario.__name__] = scenario, mesh, first
        return scenario

    return register


def build_of(scenario, bug=False):
    return lambda mesh: scenario(mesh, bug and mesh.size > 1)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def mse(model, x):
    return nn.mse_loss(model(x), x)


def mlp(middle=nn.SiLU):
    return nn.Sequential(nn.Linear(WIDTH, 32), middle(), nn.Linear(32, WIDTH))


def megatron(prefix=""):
    return {f"{prefix}0": sm.ColWiseParallel(), f"{prefix}2": sm.RowWiseParallel()}


def job(mesh, model, plan=None, optimizer=None, loss=mse, shape=(24, WIDTH), dims="dp", **config):
    optimizer = optimizer or sm.optim.SGD(0.1, model.parameters())
    sm.parallelize(model, optimizer, mesh, mp_config=plan and {"parallelize_plan": plan}, **config)
    batches = sm.shard_dataloader([normal(n, *shape) for n in range(2)], mesh, shard_dims=dims)
    return sm.Scenario(model, optimizer, batches, loss)


class Function(nn.Layer):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


@case("dp=2,mp=2", "1")
def sorted_features(mesh, bug):
    """The bug sorts each rank's own."""
    by_rank = sm.local_map(lambda own: np.sort(own, -1), "S0,S1", ["S0,S1"])
    middle = Function(by_rank if bug else lambda x: np.sort(x, -1))
    return job(mesh, nn.Sequential(nn.Linear(WIDTH, WIDTH), middle, mlp()), megatron("2."))


@case("dp=2,mp=2", "1")
def max_pooling(mesh, bug):
    """The bug takes the peak of each rank's own tokens."""

    def pool(x):
        return sm.where(x > 0.5 * x.max(0, keepdims=True), x, 0.1 * x)

    model = nn.Sequential(mlp(nn.ReLU), Function(sm.local_map(pool, "S0,R") if bug else pool))
    return job(mesh, model, megatron("0."))


class OwnGate(nn.Layer):
    def __init__(self, favourite):
        self.linear, self.favourite = nn.Linear(WIDTH, 4, bias=False), favourite

    def forward(self, x):
        scores = sm.sigmoid(self.linear(x))
        ids = (scores + self.favourite * (np.arange(4) == 0)).argmax(-1, keepdims=True)
        return np.take_along_axis(scores, ids, -1), ids


@case("ep=2,mp=2", "1.gate.0")
def own_gate(mesh, bug):
    moe = sm.moe.MoELayer(WIDTH, [mlp(nn.ReLU) for _ in range(4)], OwnGate(0.1 * bug))
    plan = megatron("0.") | {"1": sm.ExpertParallel()}
    return job(mesh, nn.Sequential(mlp(), moe), plan, shape=(96, WIDTH), dims="ep")


@case("dp=2,mp=2", "1")
def choice_in_numpy(mesh, bug):
    """The bug keeps one feature too many."""

    def keep_largest(x):
        values = x.numpy().astype(float)
        return x * (values >= np.sort(values, -1)[:, [-4 - bug]]).astype(x.dtype)

    model = nn.Sequential(mlp(), Function(keep_largest))
    return job(mesh, model, megatron("0."), shape=(128, WIDTH))


class RunningMean(nn.Layer):
    """Its buffer has no effect on training, as batch norm's has not."""

    def __init__(self, own_rows):
        self.own_rows = own_rows
        self.register_buffer("mean", sm.to_tensor(np.zeros(WIDTH, "f")))

    def forward(self, x):
        rows = x.locals()[0] if self.own_rows else x.numpy()
        self.mean.set_value(0.9 * self.mean.numpy() + 0.1 * rows.astype(float).mean(0))
        return x - x.mean(0)


@case("dp=2,mp=2", "buffer.1.mean")
def running_mean(mesh, bug):
    return job(mesh, nn.Sequential(mlp(), RunningMean(bug)), megatron("0."))


@case("dp=2,mp=2", "grad.0.weight")
def tied_weights(mesh, bug):
    """The bug leaves out the head's term of the gradient."""
    table = nn.Embedding(12, WIDTH)
    model = nn.Sequential(table, mlp())
    optimizer = sm.optim.AdamW(0.01, model.parameters())
    sm.parallelize(model, optimizer, mesh, mp_config={"parallelize_plan": megatron("1.")})

    def loss(model, ids):
        head = table.weight.detach() if bug else table.weight
        return nn.cross_entropy(model(ids) @ head.T, (ids + 1) % 12)

    ids = np.random.default_rng(0).integers(0, 12, (2, 24))
    return sm.Scenario(model, optimizer, sm.shard_dataloader(ids, mesh, shard_dims="dp"), loss)


@case("dp=2,mp=2", "weight.0.weight")
def frozen_weights(mesh, bug):
    """The bug decays a frozen weight."""
    model = mlp()
    frozen = model[0].weight
    frozen.stop_gradient = True
    scenario = job(mesh, model, megatron(), dp_config={"sharding_level": 3})
    scenario.after_step = lambda _: bug and frozen.set_value(frozen.numpy() * 0.98)
    return scenario


class Lars(sm.optim.Optimizer):
    """Scales each update by the weight's norm. With `by_rank`, by that of a rank's own piece."""

    def update(self, parameter, weight, grad):
        def step(w, g):
            return w - self.get_lr() * sm.sqrt((w * w).sum() / ((g * g).sum() + 1e-6)) * g

        return (sm.local_map(step, weight.placements) if self.by_rank else step)(weight, grad)


@case("dp=2,mp=2", "weight.0.weight")
def own_optimizer(mesh, bug):
    model = mlp()
    optimizer = Lars(0.1, model.parameters(), by_rank=bug)
    return job(mesh, model, megatron(), optimizer, dp_config={"sharding_level": 1})


@case("dp=2,mp=2", ("weight.0.", "master.0."))
def master_weights(mesh, bug):
    """The bug has another momentum, which shows from the second step."""
    model, beta1 = mlp(), 0.5 if bug else 0.9
    clip = sm.optim.ClipGradByGlobalNorm(0.1)
    optimizer = sm.optim.AdamW(
        1e-5, model.parameters(), beta1, grad_clip=clip, multi_precision=True
    )
    return job(mesh, model, megatron(), optimizer, dp_config={"sharding_level": 2})


class SumOverRanks(sm.PyLayer):
    @staticmethod
    def forward(ctx, term, both_ways):
        ctx.both_ways = both_ways
        return sm.dist.all_reduce(term, "mp")

    @staticmethod
    def backward(ctx, grad):
        return sm.dist.all_reduce(grad, "mp") if ctx.both_ways else grad


class ByRankMLP(nn.Layer):
    def __init__(self, both_ways):
        self.up, self.down = nn.Linear(WIDTH, 32).weight, nn.Linear(32, WIDTH).weight
        self.both_ways = both_ways

    def forward(self, x):
        def on_rank(x, up, down):
            return SumOverRanks.apply(sm.relu(x @ up) @ down, self.both_ways)

        placements, gradients = ["S0,R", "R,S1", "R,S0"], ["S0,P", "P,S1", "P,S0"]
        return sm.local_map(on_rank, "S0,R", placements, gradients)(x, self.up, self.down)


@case("dp=2,mp=2", "grad.1.")
def rank_collectives(mesh, bug):
    """The bug all-reduces in the backward pass too."""
    return job(mesh, nn.Sequential(mlp(), ByRankMLP(bug)), megatron("0."))


class Quantise(sm.PyLayer):
    @staticmethod
    def forward(ctx, x, clipped):
        ctx.passed = abs(x) < (1 if clipped else np.inf)
        return np.round(4 * x) / 4

    @staticmethod
    def backward(ctx, grad):
        return sm.where(ctx.passed, grad, 0)


@case("dp=2,mp=2", "grad.0.")
def straight_through(mesh, bug):
    """The bug lets the gradient of large values through too."""
    middle = Function(lambda x: Quantise.apply(4 * x, not bug))
    return job(mesh, nn.Sequential(mlp(), middle), megatron("0."))


@case("dp=2,mp=2", "1")
def dropout(mesh, bug):
    """The bug gives every rank the same mask."""
    same = sm.local_map(lambda own: sm.dropout(own, 0.2, seed=1), "S0,S1")
    middle = Function(same if bug else lambda x: sm.dropout(x, 0.2, seed=1))
    return job(mesh, nn.Sequential(*mlp(lambda: middle), nn.Dropout(0.1)), megatron())


@case("dp=2,mp=2,pp=2", ("loss", "grad.1.2."))
def pipeline(mesh, bug):
    """The reference takes the batch whole. The bug takes the mean of the micro-batches' means."""
    model, split = nn.Sequential(mlp(nn.ReLU), mlp()), {"split_spec": {"0": sm.SplitPoint.END}}

    scenario = job(mesh, model, megatron(r"\d."), shape=(5, WIDTH), pp_config=split)
    if mesh.size > 1:
        scenario.micro_batches, scenario.weight = 3, (lambda _: 1) if bug else len
    return scenario


@case("dp=2,mp=2", "grad.0.")
def tiny_gradient(mesh, bug):
    """One branch weighs a millionth of the other. The bug doubles its gradient."""

    def loss(model, x):
        faint = mse(model[0], x).astype("float32")
        return mse(model[1], x) + 1e-6 * (2 * faint - faint.detach() if bug else faint)

    return job(mesh, nn.LayerList([mlp(), mlp()]), megatron(r"\d."), loss=loss)


@case("dp=2,mp=2", "0.q_proj")
def attention(mesh, bug):
    """The keys' bias has a gradient of zero, which is all rounding. The bug changes the input."""
    model = nn.Sequential(nn.MultiHeadAttention(WIDTH, 4), nn.LayerNorm(WIDTH))
    plan = {"0.[qkv]_proj": sm.ColWiseParallel(), "0.out_proj": sm.RowWiseParallel()}
    return job(mesh, model, plan, loss=lambda m, x: mse(m, x * (1 + bug / 8)), shape=(6, 5, WIDTH))
