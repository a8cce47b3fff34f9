"""Recordings made without a framework. As a script, this is a job that trains one weight."""

import json
import os
import sys
from dataclasses import asdict

import numpy as np

from simmesh.capture.journal import VARIABLE, JournalWriter
from simmesh.formats.recording import FORMAT, MANIFEST, Collective


def journals(folder, world, precision="float64"):
    folder.mkdir(exist_ok=True)
    manifest = {"format": FORMAT, "command": "train.py", "precision": precision}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return [JournalWriter(str(folder), rank, world) for rank in range(world)]


def enter(journal, op, line, step=0, size=4, members=None, **more):
    members = members or tuple(range(journal.world))
    source = f"train.py:{line}"
    call = Collective(op, str(members), members, (size,), "float64", 8 * size, step, source, **more)
    journal.log("collective", **asdict(call))


def train(journal, steps=2, bug=None):
    """Least squares under data parallelism. The all-reduce is worked out from the whole batch."""
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((6, 5))

    def add(value, role, stem, source=None, **fields):
        journal.add(
            np.asarray(value), None, role=role, stem=stem, step=step, source=source, **fields
        )

    for step in range(steps):
        batch = rng.standard_normal((12, 6))
        x = np.split(batch, journal.world)[0 if bug == "same_data" else journal.rank]
        call = {"call": step, "forward": step, "leaf": ""}
        if step == 0:
            add(weight, "parameter", "layer.weight")
        add(x, "input", "input", "train.py:7", **call)
        add(x @ weight, "activation", "layer.out", "train.py:8", **call)
        journal.log("reached", forward=step)
        if journal.world > 1:
            enter(journal, "all_reduce", 9, step, weight.size)
        gradient = batch.T @ batch @ weight * (journal.world if bug == "summed" else 1)
        norm = np.linalg.norm(gradient[journal.rank] if bug == "local_clip" else gradient)
        clip = 1 / (norm + 1e-6)
        add(clip * gradient, "gradient", "layer.weight", clipped=clip, clipped_at="train.py:10")
        weight = weight - clip * gradient
        add(weight, "update", "layer.weight", "train.py:11")
    journal.mark_done(steps)
    journal.close()


if __name__ == "__main__":
    settings, world = json.loads(os.environ[VARIABLE]), int(os.environ["WORLD_SIZE"])
    print("the script's own output")
    journal = JournalWriter(settings["folder"], int(os.environ["RANK"]), world)
    train(journal, settings["steps"], sys.argv[1] if world > 1 and sys.argv[1:] else None)
