"""Questions drawn from a seed, with the simulator's answers. See docs/conformance.md."""

from collections.abc import Callable, Collection, Iterator
from itertools import product

import numpy as np
from numpy.random import Generator

from simmesh import moe, nn
from simmesh.comm.processes import alone
from simmesh.conformance.encoding import FORMAT, Case, Json, encode, sixteenths
from simmesh.conformance.gates import gate_cases
from simmesh.formats.stored import Array
from simmesh.layout import Layout, ProcessMesh, Shape
from simmesh.tensor import Tensor
from simmesh.tensor.placing import dtensor_from_local, reshard, shard_tensor

_MESH_SHAPES = [(2,), (3,), (4,), (2, 2), (2, 3), (2, 2, 2)]
_SCORE_MARGIN = 0.25  # between a token's best scores, so that not even bf16 can flip a route


def make_vectors(seed: int = 0, kinds: Collection[str] = ()) -> Json:
    """Cases of these kinds, or of all, as plain data. Each kind draws from a stream of its own."""
    if seed < 0:
        raise ValueError(f"the seed is {seed}: give 0 or more")
    cases = []
    with alone():
        for stream, (kind, draw) in enumerate(KINDS.items()):
            drawn = (
                draw(np.random.default_rng([seed, stream])) if kind in chosen_kinds(kinds) else ()
            )
            for number, (given, expected) in enumerate(drawn):
                case = {
                    "id": f"{kind}-{number}",
                    "kind": kind,
                    "input": given,
                    "expected": expected,
                }
                cases.append(encode(case))
    # Without the newer kind, a program that knows only the first format can still read the file.
    version = FORMAT if "gate" in chosen_kinds(kinds) else 1
    return {"format": version, "seed": seed, "cases": cases}


def chosen_kinds(kinds: Collection[str]) -> Collection[str]:
    for kind in kinds:
        if kind not in KINDS:
            raise ValueError(f"there is no kind {kind!r}: choose from {', '.join(KINDS)}")
    return kinds or KINDS.keys()


def _draw_layout(random: Generator, mesh: ProcessMesh, shape: Shape) -> str:
    """Placements of any kind. Rare ones are rare here too, so that most cases suit most stacks."""
    shards = [f"S{axis}" for axis in range(len(shape))]
    entries = random.choice(["R", "P", *shards, *shards], mesh.ndim).tolist()
    if random.random() < 0.1:
        entries[0] = random.choice(["Pavg", "S0/2"]).item()
    elif entries.count("S0") == 2 and random.random() < 0.5:
        orders = iter("10")
        entries = [f"S0@{next(orders)}" if entry == "S0" else entry for entry in entries]
    return ",".join(entries)


def _draw_tensors(random: Generator, each: int) -> Iterator[tuple[ProcessMesh, Array]]:
    """Half split evenly. The others have uneven and empty pieces, and some have shuffled ranks."""
    for sizes, number in product(_MESH_SHAPES, range(each)):
        count = int(np.prod(sizes))
        ranks = random.permutation(count) if number % 4 == 3 else np.arange(count)
        shape = random.integers(1, 8, random.integers(1, 4)) if number % 2 else [2 * count, count]
        values = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
        yield ProcessMesh(ranks.reshape(sizes)), values


def _layouts(random: Generator) -> Iterator[Case]:
    for mesh, values in _draw_tensors(random, 8):
        placements = _draw_layout(random, mesh, values.shape)
        given = {"mesh": mesh.mesh.tolist(), "placements": placements.split(","), "array": values}
        yield given, {"locals": shard_tensor(values, mesh, placements).locals()}


def _reshards(random: Generator) -> Iterator[Case]:
    for mesh, values in _draw_tensors(random, 8):
        source, target = (_draw_layout(random, mesh, values.shape) for _ in range(2))
        layout = Layout(mesh, source, values.shape)
        pieces = {rank: values[layout.index(rank)] for rank in mesh.ranks}
        for dim, kind in layout.partials:  # terms of mixed sign, so that every one counts
            signs = [-1, *range(2, mesh.shape[dim] + 1)]
            scale = mesh.shape[dim] if kind == "avg" else 1  # keeps the mean whole
            pieces = {r: a * signs[mesh.coordinate(r)[dim]] * scale for r, a in pieces.items()}
        given = {
            "mesh": mesh.mesh.tolist(),
            "shape": list(values.shape),
            "src": source.split(","),
            "dst": target.split(","),
            "locals": pieces,
        }
        tensor = dtensor_from_local(pieces, mesh, source)
        yield given, {"locals": reshard(tensor, mesh, target).locals()}


def _routing(random: Generator) -> Iterator[Case]:
    """Skewed choices, so that some experts overflow and some stay idle."""
    for tokens, experts, workers in [(1, 2, 1), (6, 2, 2), (16, 4, 1), (33, 2, 3), (70, 4, 2)]:
        total = experts * workers
        ids = random.choice(total, (tokens, 2), p=random.dirichlet(np.ones(total)))
        some_dropped = np.where(random.random(ids.shape) < 0.2, -1, ids)
        counts = moe.number_count(some_dropped, total)
        quota = random.integers(0, 1 + 3 * tokens // total, total)
        inputs: dict[str, Json] = {
            "number_count": {"numbers": some_dropped, "upper_range": total},
            "assign_pos": {"x": some_dropped, "cum_count": counts.cumsum()},
            "limit_by_capacity": {
                "expert_count": counts,
                "capacity": quota[:experts],
                "n_worker": workers,
            },
            "prune_gate_by_capacity": {
                "gate_idx": ids.ravel(),
                "expert_count": quota,
                "n_expert": experts,
                "n_worker": workers,
            },
            "random_routing": {
                "topk_idx": ids,
                "topk_value": sixteenths(random, ids.shape),
                "prob": np.abs(sixteenths(random, (tokens,))),
                "topk": 2,
            },
        }
        for op, args in inputs.items():
            yield {"op": op, "args": args}, {"output": getattr(moe, op)(**args)}


def _moe_layers(random: Generator) -> Iterator[Case]:
    for tokens, experts, top_k in [(8, 4, 1), (12, 4, 2), (3, 8, 2), (24, 6, 3)]:
        width, inner = 8, 12
        gate = sixteenths(random, (width, experts))
        candidates = sixteenths(random, (200 * tokens, width))
        best = np.sort(candidates @ gate)[:, -top_k - 1 :]
        x = candidates[np.argsort(np.diff(best).min(axis=1) < _SCORE_MARGIN, stable=True)[:tokens]]
        given = {
            "top_k": top_k,
            "x": x,
            "gate": gate,
            "up": sixteenths(random, (experts, width, inner)),
            "down": sixteenths(random, (experts, inner, width)),
            "dy": sixteenths(random, x.shape),
        }
        yield given, _run_moe(given)


def _run_moe(given: Json) -> Json:
    """In float64, so that the answer serves a stack of any precision."""

    def linear(weight: Array) -> nn.Linear:
        layer = nn.Linear(len(weight), weight.shape[1], bias=False, dtype="float64")
        layer.weight.set_value(weight)
        return layer

    ups, downs = ([linear(weight) for weight in given[name]] for name in ("up", "down"))
    experts = [nn.Sequential(up, nn.SiLU(), down) for up, down in zip(ups, downs, strict=True)]
    width = given["x"].shape[1]
    gate = moe.TopKGate(width, len(experts), topk=given["top_k"], balance_loss=None)
    gate.gate = linear(given["gate"])
    x = shard_tensor(given["x"].astype(np.float64), "ep=1", "R", requires_grad=True)
    y = moe.MoELayer(width, experts, gate)(x)
    y.backward(given["dy"].astype(np.float64))

    def gradient(tensor: Tensor) -> Array:
        assert tensor.grad is not None
        return tensor.grad.numpy()

    return {
        "y": y.numpy(),
        "grad.down": np.stack([gradient(layer.weight) for layer in downs]),
        "grad.up": np.stack([gradient(layer.weight) for layer in ups]),
        "grad.gate": gradient(gate.gate.weight),
        "grad.x": gradient(x),
    }


KINDS: dict[str, Callable[[Generator], Iterator[Case]]] = {
    "layout": _layouts,
    "reshard": _reshards,
    "routing": _routing,
    "moe": _moe_layers,
    "gate": gate_cases,
}
