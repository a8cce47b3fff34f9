"""Check an exercise of the course: first its values, and then what it sends."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import given
import numpy as np

import simmesh as sm

COURSE = Path(__file__).parent


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def require(condition, complaint):
    if not condition:
        raise AssertionError(complaint)


def require_equal(name, tensor, expected, placements):
    held = str(tensor.placements)
    require(held == placements, f"{name} is placed {held}, but should be {placements}.")
    sm.assert_matches(expected, tensor.locals(), tensor.process_mesh, placements, name=name)


# Each grader checks the values, and returns the trace with the bytes that it may have.


def placements(answer):
    mesh = sm.ProcessMesh.parse("dp=2,tp=3")
    arrays = {"BATCH": normal(6, 12), "SCALE": normal(12), "QKV": normal(6, 36)}
    placed = {name: sm.shard_tensor(x, mesh, getattr(answer, name)) for name, x in arrays.items()}
    for rank in mesh.ranks:
        dp, tp = mesh.coordinate(rank)
        rows, columns = slice(3 * dp, 3 * dp + 3), slice(4 * tp, 4 * tp + 4)
        wanted = {
            "BATCH": arrays["BATCH"][rows, columns],
            "SCALE": arrays["SCALE"][columns],
            "QKV": np.hstack([part[rows, columns] for part in np.hsplit(arrays["QKV"], 3)]),
        }
        for name, block in wanted.items():
            held = placed[name].locals()[rank]
            shapes = f"a {held.shape} block of {name}, but should hold a {block.shape} block"
            fault = shapes if held.shape != block.shape else f"the wrong part of {name}"
            require(np.array_equal(held, block), f"Rank {rank} holds {fault}.")
    with sm.trace() as log:
        q, k, v = sm.split(placed["QKV"], 3, axis=1)
        placed["BATCH"] * placed["SCALE"] + q * k + v
    return log, 0


def reshard(answer):
    mesh, scores = sm.ProcessMesh.parse("sp=4"), normal(16, 8)
    with sm.trace() as log:
        result = answer.softmax_over_sequence(sm.shard_tensor(scores, mesh, "S0"), mesh)
    require_equal("The result", result, np.exp(scores) / np.exp(scores).sum(0), "S0")
    return log, 768


def matmul(answer):
    mesh, x, up, down = sm.ProcessMesh.parse("tp=4"), normal(8, 16), normal(16, 64), normal(64, 16)
    weights = [sm.shard_tensor(up, mesh, answer.UP), sm.shard_tensor(down, mesh, answer.DOWN)]
    for weight in weights:
        require(weight.placements[0].is_shard(), f"A rank has no room for all of {weight}.")
    with sm.trace() as log:
        result = answer.forward(sm.shard_tensor(x, mesh, "R"), *weights, mesh)
    require_equal("The result", result, np.maximum(x @ up, 0) @ down, "S0")
    return log, 1536


def gradients(answer):
    def layer(x, w, gain):
        return sm.tanh(x @ w) * gain

    arrays = {"x": normal(8, 6), "w": normal(6, 9), "gain": np.float32(0.5)}
    plain = [sm.to_tensor(array, requires_grad=True) for array in arrays.values()]
    layer(*plain).sum().backward()
    forward = ["S0,R", "R,S1", "R,R"]
    placed = [sm.shard_tensor(t, "dp=2,tp=3", p) for t, p in zip(plain, forward, strict=True)]
    claims = [answer.X_GRAD, answer.W_GRAD, answer.GAIN_GRAD]
    with sm.trace() as log:
        sm.local_map(layer, "S0,S1", in_grad_placements=claims)(*placed).sum().backward()
    for name, mine, right, held in zip(arrays, placed, plain, forward, strict=True):
        require_equal(f"grad.{name}", mine.grad, right.grad.numpy(), held)
    return log, 1256


def plan(answer):
    def build(mesh):
        model = given.Block()
        optimizer = sm.optim.SGD(0.1, model.parameters())
        sm.parallelize(model, optimizer, mesh, mp_config={"parallelize_plan": answer.PLAN})
        batches = list(normal(2, 2, 16, 16))
        return sm.Scenario(model, optimizer, batches, lambda net, x: sm.nn.mse_loss(net(x), x))

    report = sm.verify(build, "mp=4")
    require(report.ok, report.first)
    held = {finding.name: finding.placements for finding in report.findings}
    for name in ("mlp.gate_up.weight", "mlp.down.weight"):
        require(held[f"grad.{name}"].startswith("S"), f"Every rank holds all of {name}.")
    require(held["norm"] in ("S0", "S1"), f"The norm works on {held['norm']}: split the sequence.")
    return report.trace, 38_000


def optimizer(answer):
    mesh, terms = sm.ProcessMesh.parse("dp=4"), normal(4, 16, 8)
    weight, velocity = normal(2, 16, 8)
    grad = sm.dtensor_from_local(dict(enumerate(terms)), mesh, "P")
    with sm.trace() as log:
        placed = sm.shard_tensor(weight, mesh, "R"), grad, sm.shard_tensor(velocity, mesh, "S0")
        new_weight, new_velocity = answer.step(*placed, mesh)
    velocity = 0.9 * velocity + terms.sum(0)
    require_equal("The velocity", new_velocity, velocity, "S0")
    require_equal("The weight", new_weight, weight - 0.1 * velocity, "R")
    return log, 3072


def experts(answer):
    report = sm.verify(answer.build, "ep=4")
    require(report.ok, report.first)
    loads = list(report.routing.values())
    require([len(load.tokens) for load in loads] == [8], "Keep one MoELayer of 8 experts.")
    require(sum(loads[0].drops), "No slot is dropped: keep the capacity.")
    held = max(report.memory["parameters"].values())
    require(held < 10_000, f"A rank holds {held:,} bytes of weights: more than its two experts.")
    return report.trace, 12_000


def bug_hunt(answer):
    mesh, x = sm.ProcessMesh.parse("dp=2,tp=3"), normal(32, 8)
    weights = {"scale": normal(8), "gate_up": normal(8, 24) / 3, "down": normal(12, 8)}
    reference, folder = "build/bug_hunt/reference.safetensors", "build/bug_hunt/ranks"
    recorder = sm.Recorder()
    given.reference_step(x, weights, recorder.add)
    recorder.save(reference)
    ranks = {rank: sm.Recorder() for rank in mesh.ranks}
    steps = {r: answer.step(*mesh.coordinate(r), x, weights, ranks[r].add) for r in mesh.ranks}
    with sm.trace() as log:
        given.run_ranks(steps, mesh)
    for rank, recorder in ranks.items():
        recorder.save(f"{folder}/rank{rank}.safetensors")
    layout = COURSE / "exercises" / "8_layout.toml"
    command = f"simmesh check {reference} {folder} --layout {os.path.relpath(layout)}"
    require(sm.check(reference, folder, layout=layout), f"The runs differ. Ask why:\n{command}")
    return log, 7000


GRADERS = [placements, reshard, matmul, gradients, plan, optimizer, experts, bug_hunt]


def grade(number, file):
    """Prints the verdict, and returns the exit status."""
    answer = SimpleNamespace(**runpy.run_path(str(file)))
    try:
        log, budget = GRADERS[number - 1](answer)
        over = f"The values are right, but it sends {log.bytes:,} bytes and may send {budget:,}:"
        require(log.bytes <= budget, f"{over}\n{log}")
    except (AssertionError, sm.LayoutError) as complaint:
        print(f"Not yet. {complaint}")
        return 1
    print(f"Solved: the values are right, and it sends {log.bytes:,} bytes.")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number", type=int, choices=range(1, len(GRADERS) + 1))
    parser.add_argument("file", nargs="?", type=Path, help="by default, the one in exercises/")
    args = parser.parse_args()
    file = args.file or next(COURSE.glob(f"exercises/{args.number}_*.py"))
    if not file.is_file():
        parser.error(f"there is no file {file}")
    sys.exit(grade(args.number, file))
