"""Check an exercise of the course: first its values, and then what it sends.

A complaint says what was seen. Its hint says where to look, and never what to write.
"""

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


class NotYet(Exception):
    """A complaint, and perhaps a hint."""


def require(condition, complaint, hint=None):
    if not condition:
        raise NotYet(f"{complaint}\nHint: {hint}" if hint else complaint)


def require_close(name, found, expected, hint):
    """simmesh would name the cause and the fix, which is the exercise."""
    found = found.numpy() if isinstance(found, sm.Tensor) else found
    require(found is not None, f"{name} is None.")
    shapes = f"{name} has the shape {np.shape(found)}, but should have {np.shape(expected)}."
    require(np.shape(found) == np.shape(expected), shapes, hint)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    require(error < 1e-5, f"{name} is off by {100 * error:.2g}%.", hint)


def require_equal(name, tensor, expected, placements, hint):
    require(isinstance(tensor, sm.Tensor), f"{name} is a {type(tensor).__name__}, not a tensor.")
    held = str(tensor.placements)
    require(held == placements, f"{name} is placed {held}, but should be {placements}.")
    right = sm.shard_tensor(expected, tensor.process_mesh, placements).locals()
    for rank, block in tensor.locals().items():
        require_close(f"{name} on rank {rank}", block, right[rank], hint)


def require_verified(report, hint):
    if not report.ok:
        require(False, f"It differs from one rank, first at {report.first.finding.name}.", hint)


def within(budget, log, hint):
    """The bytes that were sent, if they are few enough."""
    over = f"The values are right, but it sends {log.bytes:,} bytes and may send {budget:,}:"
    require(log.bytes <= budget, f"{over}\n{log}", hint)
    return log.bytes


# Each grader checks the values, and returns the bytes that were sent.


def placements(answer):
    mesh = sm.ProcessMesh.parse("dp=2,tp=3")
    arrays = {"BATCH": normal(6, 12), "SCALE": normal(12), "QKV": normal(6, 36)}
    placed = {name: sm.shard_tensor(x, mesh, getattr(answer, name)) for name, x in arrays.items()}
    hint = "draw your placements with `simmesh explain`, and compare that with the task."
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
            require(np.array_equal(held, block), f"Rank {rank} holds {fault}.", hint)
    with sm.trace() as log:
        q, k, v = sm.split(placed["QKV"], 3, axis=1)
        placed["BATCH"] * placed["SCALE"] + q * k + v
    return within(0, log, hint)


def reshard(answer):
    mesh, scores = sm.ProcessMesh.parse("sp=4"), normal(16, 8)
    with sm.trace() as log:
        result = answer.softmax_over_sequence(sm.shard_tensor(scores, mesh, "S0"), mesh)
    right = np.exp(scores) / np.exp(scores).sum(0)
    require_equal("The result", result, right, "S0", "which scores should add up to 1?")
    return within(768, log, "does one head's softmax need the scores of another?")


def matmul(answer):
    mesh, x, up, down = sm.ProcessMesh.parse("tp=4"), normal(8, 16), normal(16, 64), normal(64, 16)
    weights = [sm.shard_tensor(up, mesh, answer.UP), sm.shard_tensor(down, mesh, answer.DOWN)]
    for weight in weights:
        require(weight.placements[0].is_shard(), f"A rank has no room for all of {weight}.")
    with sm.trace() as log:
        result = answer.forward(sm.shard_tensor(x, mesh, "R"), *weights, mesh)
    require_equal("The result", result, np.maximum(x @ up, 0) @ down, "S0", "keep the maths.")
    return within(1536, log, "which rows of the matmul's table fit end to end, through a relu?")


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
        hint = f"along which dim do ranks hold the same {name}? Do they do the same work with it?"
        require_equal(f"grad.{name}", mine.grad, right.grad.numpy(), held, hint)
    return within(1256, log, "which of these gradients were already complete?")


def plan(answer):
    def build(mesh):
        model = given.Block()
        optimizer = sm.optim.SGD(0.1, model.parameters())
        sm.parallelize(model, optimizer, mesh, mp_config={"parallelize_plan": answer.PLAN})
        batches = list(normal(2, 2, 16, 16))
        return sm.Scenario(model, optimizer, batches, lambda net, x: sm.nn.mse_loss(net(x), x))

    report = sm.verify(build, "mp=4")
    require_verified(report, "a plan moves data, and must leave each axis where it is.")
    held = {finding.name: finding.placements for finding in report.findings}
    for name in ("mlp.gate_up.weight", "mlp.down.weight"):
        require(held[f"grad.{name}"].startswith("S"), f"Every rank holds all of {name}.")
    hint = "which layer makes the norm's input, and which is the first to need every token?"
    require(held["norm"] in ("S0", "S1"), f"The norm works on {held['norm']}.", hint)
    hint = "does a rank's part of gate meet its own part of up? Is any sum taken in full, and cut?"
    return within(38_000, report.trace, hint)


def optimizer(answer):
    mesh, terms = sm.ProcessMesh.parse("dp=4"), normal(4, 16, 8)
    weight, velocity = normal(2, 16, 8)
    grad = sm.dtensor_from_local(dict(enumerate(terms)), mesh, "P")
    with sm.trace() as log:
        placed = sm.shard_tensor(weight, mesh, "R"), grad, sm.shard_tensor(velocity, mesh, "S0")
        new_weight, new_velocity = answer.step(*placed, mesh)
    velocity = 0.9 * velocity + terms.sum(0)
    require_equal("The velocity", new_velocity, velocity, "S0", "keep the maths.")
    require_equal("The weight", new_weight, weight - 0.1 * velocity, "R", "keep the maths.")
    return within(3072, log, "how much of the summed gradient does a rank use?")


def experts(answer):
    report = sm.verify(answer.build, "ep=4")
    hint = "build is called for ep=4 and for one rank. Does it make the same model both times?"
    require_verified(report, hint)
    loads = list(report.routing.values())
    require([len(load.tokens) for load in loads] == [8], "Keep one MoELayer of 8 experts.")
    require(sum(loads[0].drops), "No slot is dropped: keep the capacity.")
    held = max(report.memory["parameters"].values())
    complaint = f"A rank holds {held:,} bytes of weights: more than its two experts."
    require(held < 10_000, complaint, "what spread the experts at the start of the lesson?")
    return within(12_000, report.trace, "tokens should travel, and weights should not.")


def rank_program(answer):
    x, weight = normal(12, 16), sm.to_tensor(normal(16, 8) / 4, requires_grad=True)
    loss = (sm.tanh(x @ weight) ** 2).sum()
    loss.backward()

    def own(array):
        return np.split(array, 4)[sm.dist.get_rank()]

    def step():
        return answer.step(own(x), sm.to_tensor(own(weight.numpy()), requires_grad=True))

    with sm.trace() as log:
        results = sm.spawn(step, "dp=4")
    require_close("The loss", results[0][1], loss.item(), "every rank's rows count.")
    for rank, right in enumerate(np.split(weight.grad.numpy(), 4)):
        hint = "whose rows of the batch met this piece of the weight?"
        require_close(f"The gradient on rank {rank}", results[rank][0], right, hint)
    return within(3100, log, "how much of the summed gradient does a rank keep?")


def context(answer):
    ids, losses = np.random.default_rng(0).permutation(12), normal(12) ** 2
    following = np.append(ids[1:], answer.IGNORE)
    shares = sm.spawn(lambda: answer.share(ids), "cp=3")
    held = sorted(token for inputs, _, _ in shares.values() for token in inputs)
    require(held == sorted(ids), "The ranks must hold each token once between them.")
    places = {rank: np.argsort(ids)[inputs] for rank, (inputs, _, _) in shares.items()}
    for rank, (_, positions, _) in shares.items():
        complaint = f"Rank {rank} has the positions {np.asarray(positions)}."
        hint = "what position would one rank give these same tokens?"
        require(np.array_equal(positions, places[rank]), complaint, hint)
    for rank, (_, _, labels) in shares.items():
        complaint = f"Rank {rank} has the labels {np.asarray(labels)} of the sequence {ids}."
        hint = "which rank holds the token that follows a chunk's last?"
        require(np.array_equal(labels, following[places[rank]]), complaint, hint)
    pairs = [int((own + 1).sum()) for own in places.values()]
    complaint = f"The ranks work on {pairs} pairs of query and key."
    require(len(set(pairs)) == 1, complaint, "how many keys does the query at position p see?")

    def step():
        own = places[sm.dist.get_rank()]
        return answer.mean_loss(losses[own], following[own])

    with sm.trace() as log:
        means = sm.spawn(step, "cp=3")
    for mean in means.values():
        require_close("The loss", mean, losses[:-1].mean(), "count each rank's labels.")
    return within(64, log, "how few numbers does a mean need from each rank?")


def bug_hunt(answer):
    mesh, x = sm.ProcessMesh.parse("dp=2,tp=3"), normal(32, 8)
    weights = {"scale": normal(8), "gate_up": normal(8, 24) / 3, "down": normal(12, 8)}
    reference, folder = "build/bug_hunt/reference.safetensors", "build/bug_hunt/ranks"
    recorder = sm.Recorder()
    given.reference_step(x, weights, recorder.add)
    recorder.save(reference)

    def step():
        recorder = sm.Recorder()
        answer.step(x, weights, recorder.add)
        recorder.save(f"{folder}/rank{sm.dist.get_rank()}.safetensors")

    with sm.trace() as log:
        sm.spawn(step, mesh)
    layout = COURSE / "exercises" / "10_layout.toml"
    command = f"simmesh check {reference} {folder} --layout {os.path.relpath(layout)}"
    require(sm.check(reference, folder, layout=layout), f"The runs differ. Ask why:\n{command}")
    return within(7000, log, "is there a smaller tensor to reduce, later on?")


GRADERS = [placements, reshard, matmul, gradients, plan, optimizer, experts]
GRADERS += [rank_program, context, bug_hunt]


def grade(number, file):
    """Prints the verdict, and returns the exit status."""
    answer = SimpleNamespace(**runpy.run_path(str(file)))
    try:
        sent = GRADERS[number - 1](answer)
    except (NotYet, sm.LayoutError, sm.DeadlockError) as complaint:
        print(f"Not yet. {complaint}")
        return 1
    print(f"Solved: the values are right, and it sends {sent:,} bytes.")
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
