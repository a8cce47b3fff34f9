"""Draw every picture of the docs again, with simmesh's own drawing code."""

import runpy
from pathlib import Path

import numpy as np

import simmesh as sm
from simmesh.layout import Layout
from simmesh.show import layout_figures, run_figures, svg, tiles
from simmesh.show.timeline_figure import timeline_figure
from simmesh.tensor.rules import dual

FOLDER = Path(__file__).parent / "pictures"
ROOT = Path(__file__).resolve().parents[2]
DUMP = ROOT / "golden" / "dumps" / "sp_norm_grad_unreduced"


def explain(shape, mesh, *placements, dtype="float32"):
    """What `simmesh explain --svg` draws."""
    layouts = [Layout(sm.ProcessMesh.parse(mesh), each, shape) for each in placements]
    draw = layout_figures.layout_figure if len(layouts) == 1 else layout_figures.reshard_figure
    return draw(*layouts, np.dtype(dtype))


def gradients():
    """Each placement above that of its gradient, as the simulator's own rule gives it."""

    def ranks(layout):
        name = svg.text(repr(layout.placements[0]), "accent", 14, bold=True)
        return svg.row([name, layout_figures.ranks_figure(layout, layout)])

    forward = [Layout(sm.ProcessMesh.parse("dp=2"), each, (4, 4)) for each in ("S0", "R", "P")]
    backward = [dual(layout, keep_whole=[False]) for layout in forward]
    rows = {"a tensor": forward, "its gradient": backward}
    return svg.grid([[svg.text(name), *map(ranks, row)] for name, row in rows.items()], 28, 14, ">")


def routing():
    """The layer of lesson 7."""
    sm.seed(0)
    gate = sm.moe.TopKGate(8, num_expert=4, topk=1, capacity_factor=1.0)
    layer = sm.moe.MoELayer(8, [sm.nn.Linear(8, 8) for _ in range(4)], gate)
    sm.ExpertParallel("ep").apply(layer, sm.ProcessMesh.parse("ep=2"))
    layer(np.random.default_rng(0).standard_normal((12, 8), dtype=np.float32))
    return run_figures.routing_figure(layer.routing)


def zero():
    """What rank 0 holds after a step of lesson 6's model, at each stage."""

    def memory(stage):
        def build(mesh):
            model = sm.nn.Sequential(*(sm.nn.Linear(32, 32, bias=False) for _ in range(2)))
            optimizer = sm.optim.AdamW(0.01, model.parameters())
            sm.parallelize(model, optimizer, mesh, dp_config={"sharding_level": stage})
            loader = sm.shard_dataloader([np.ones((8, 32), np.float32)], mesh, shard_dims="dp")
            return sm.Scenario(model, optimizer, loader, lambda net, x: net(x).mean())

        return [held[0] for held in sm.verify(build, "dp=4").memory.values()]

    rows = []
    for stage, sizes in enumerate(map(memory, range(4))):
        bars = [svg.box(n / 80, 22, c) for n, c in zip(sizes, tiles.COLOURS, strict=False)]
        total = svg.text(f"{sum(sizes):,} bytes", "dim")
        rows.append([svg.text(f"stage {stage}"), svg.row([svg.row(bars, 2), total])])
    samples = [svg.box(12, 12, colour, radius=2) for colour in tiles.COLOURS]
    key = svg.key(*zip(samples, ["weights", "gradients", "optimizer state"], strict=False))
    return svg.titled("What one of 4 ranks holds", svg.grid(rows, 12, 6, "<"), key)


def pipeline():
    step = runpy.run_path(str(ROOT / "examples" / "ranks" / "pipeline_1f1b.py"))["step"]
    return timeline_figure(sm.spawn(step, "pp=3").timeline)


def deadlock():
    """The ring of lesson 8, as if it were saved in a file of its own."""
    send = compile("sm.dist.send(np.ones((4, 5)), (sm.dist.get_rank() + 1) % 3)", "ring.py", "eval")
    try:
        sm.spawn(lambda: eval(send), "pp=3")
    except sm.DeadlockError as error:
        return timeline_figure(error.timeline)


def ring_attention(tokens):
    """The work of lesson 9's ring, where rank r holds `tokens[r]`."""

    def ring():
        rank = sm.dist.get_rank()
        for hop in range(3):
            if hop:
                sm.dist.shift(0)
            if pairs := np.greater_equal.outer(tokens[rank], tokens[rank - hop]).sum():
                sm.dist.mark(str(pairs), pairs)

    return timeline_figure(sm.spawn(ring, "cp=3").timeline)


def error_map():
    report = sm.check(DUMP / "reference.pt", DUMP / "ranks", layout=DUMP / "layout.toml")
    return run_figures.error_map(report.tensors, report.mesh)


def pictures():
    """Each file's name, and its text."""
    figures = {
        "mesh": layout_figures.mesh_figure(sm.ProcessMesh.parse("dp=2,tp=3")),
        "tiles": explain((4, 6), "dp=2,tp=3", "S0,S1", dtype="int64"),
        "uneven": explain((5, 6), "dp=4", "S0"),
        "split_factor": explain((4, 12), "tp=2", "S1/3"),
        "all_gather": explain((8, 8), "tp=4", "S0", "R"),
        "all_to_all": explain((8, 8), "tp=4", "S0", "S1"),
        "reduce_scatter": explain((8, 8), "tp=4", "P", "S0"),
        "gradient": gradients(),
        "sequence": explain((2, 8, 16), "mp=4", "P", "S1"),
        "three_axes": explain((4, 6, 8), "dp=2,tp=3", "S0,S1"),
        "zero": zero(),
        "routing": routing(),
        "pipeline": pipeline(),
        "deadlock": deadlock(),
        "contiguous": ring_attention(np.arange(12).reshape(3, 4)),
        "zigzag": ring_attention([[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]),
        "error_map": error_map(),
    }
    return {f"{name}.svg": svg.document(f, name.replace("_", " ")) for name, f in figures.items()}


if __name__ == "__main__":
    for name, picture in pictures().items():
        (FOLDER / name).write_text(picture, encoding="utf-8")
